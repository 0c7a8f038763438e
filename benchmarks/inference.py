"""Time `Predictor` against float32 peers that run the same model, from the file to the result.

The peers are eager PyTorch, `torch.compile` on each transformer block, and a plain ONNX export in a
default ONNX Runtime session. They decode a batch with Pillow on every core. `ratio` compares
fewsight with the fastest peer, and only fewsight also checks each image's quality.

ONNX Runtime has no switch that disables VNNI, so such a processor needs a run of its own.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
import torch
import torch.nn.functional as F
from PIL import Image

from fewsight import Predictor
from fewsight.config.recipes import RecipeParams, TokensParams
from fewsight.cpu_limits import count_usable_cpus
from fewsight.dataset.case import interleave_classes
from fewsight.export.graph import build_inference_graph
from fewsight.inference.metadata import INPUT_NAME, OUTPUT_NAMES
from fewsight.models import backbone
from pipelines import datasets
from pipelines.running import fit_in_temporary_directory

PEERS = ("eager", "compiled", "plain_onnx")
IMAGE_SIZES = {"scans": 224, "photographs": 448}
# For each modality and batch size: the images per round, and the rounds after the warm-up.
SCHEDULES = {
    ("scans", 1): (8, 5),
    ("scans", 32): (32, 2),
    ("photographs", 1): (2, 3),
    ("photographs", 32): (32, 1),
}
SPIN_WAIT_SECONDS = 0.3  # after a run, a runtime's idle threads spin and would slow the next runner
ACCURACY_IMAGE_COUNTS = {"scans": 128, "photographs": 48}


class ImageOnlyGraph(torch.nn.Module):
    """An `InferenceGraph` that takes only images, and returns only `OUTPUT_NAMES`."""

    def __init__(self, graph):
        super().__init__()
        self.inference_graph = graph

    def forward(self, images):
        return self.inference_graph(images, *self.inference_graph.constants)[: len(OUTPUT_NAMES)]


def measure_throughput(runners, images, batch, round_count=5, clock=time.perf_counter):
    """Return median images per second. Runners are interleaved, so load affects them equally."""
    seconds = {name: [] for name in runners}
    for _ in range(round_count + 1):
        for name, run in runners.items():
            time.sleep(SPIN_WAIT_SECONDS)
            started = clock()
            for first in range(0, len(images), batch):
                run(images[first : first + batch])
            seconds[name].append(clock() - started)
    return {name: len(images) / statistics.median(times[1:]) for name, times in seconds.items()}


def build_eager_peer(module):
    return torch.inference_mode()(lambda images: module(torch.from_numpy(images)))


def build_compiled_peer(module):
    module = copy.deepcopy(module)
    for block in module.inference_graph.ensemble.backbone.blocks:
        block.compile(dynamic=False)  # the blocks share one compilation per input shape
    run_module = build_eager_peer(module)
    # The compiler chooses its own kernel for PyTorch's attention operator.
    attention = partial(F.scaled_dot_product_attention, scale=1)
    return patch.object(backbone, "apply_attention", attention)(run_module)


def build_onnx_peer(module, input_size, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.zeros(1, input_size, input_size, 3, dtype=torch.uint8),),
            path,
            dynamo=False,
            opset_version=20,
            input_names=[INPUT_NAME],
            dynamic_axes={INPUT_NAME: {0: "batch"}},
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads = count_usable_cpus()
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {INPUT_NAME: images})


def predict_files(run_model, input_size, pool, paths):
    """Return a peer's outputs for the image files at `paths`."""

    def decode_image(path):
        with Image.open(path) as image:
            resized = image.resize((input_size, input_size), Image.Resampling.BICUBIC)
        return np.asarray(resized.convert("RGB"))

    map_paths = pool.map if len(paths) > 1 else map
    return run_model(np.stack(list(map_paths(decode_image, paths))))


def compare_accuracy(predictor, run_float32, cases):
    """Return the accuracy and the agreement of `predictor` and the float32 peer on `cases`."""
    paths = [case.image.file for case in cases]
    classes = np.array(predictor.metadata.classes)
    targets = np.array([case.label for case in cases])
    predictions = predictor.predict(paths)
    labels = np.array([prediction.label for prediction in predictions])
    probabilities = np.array([[*prediction.probabilities.values()] for prediction in predictions])
    outputs = (run_float32([path])[:2] for path in paths)
    float32_indices, float32_probabilities = map(np.concatenate, zip(*outputs, strict=True))
    unbatched = [[*predictor.predict(path)[0].probabilities.values()] for path in paths[:4]]
    return {
        "images": len(cases),
        "accuracy": float(np.mean(labels == targets)),
        "float32_accuracy": float(np.mean(classes[float32_indices] == targets)),
        "label_agreement": float(np.mean(labels == classes[float32_indices])),
        "largest_probability_gap": float(np.abs(probabilities - float32_probabilities).max()),
        "largest_batch_effect": float(np.abs(probabilities[:4] - unbatched).max()),
    }


def create_split(modality):
    """Return a small training set, and the cases of the other development patients."""
    if modality == "scans":
        return datasets.create_tuning_split("kermany", labels_per_class=5)
    catalog = datasets.load_binary_dataset("idrid", ["2", "3", "4"], ["0", "1"])
    return datasets.create_tuning_split(catalog, labels_per_class=10)


def benchmark_modality(modality, arguments, directory, pool):
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    dataset, other_cases = create_split(modality)
    other_cases = interleave_classes(other_cases)
    model_path = directory / f"{modality}.onnx"
    recipe = RecipeParams(tokens=TokensParams(size=IMAGE_SIZES[modality]))
    with fit_in_temporary_directory(dataset, recipe) as (ensemble, _):
        started = clock()
        ensemble.export_onnx(model_path, modality)
        results = {"export_s": clock() - started}
        if arguments.one_member:
            deepest = max(ensemble.members, key=lambda member: member[1]["block"])
            replace(ensemble, members=[deepest]).export_onnx(directory / "one.onnx", modality)
        metadata = ensemble.build_metadata(modality)
        graph = build_inference_graph(metadata, ensemble.recipe, ensemble.members, dataset.labelled)
    module = ImageOnlyGraph(graph).eval()
    input_size = metadata.preprocessing.size
    peers = {
        "eager": build_eager_peer(module),
        "compiled": build_compiled_peer(module),
        "plain_onnx": build_onnx_peer(module, input_size, directory / "plain.onnx"),
    }
    peers = {name: partial(predict_files, run, input_size, pool) for name, run in peers.items()}

    for batch_size in arguments.batch_sizes:
        runners = {name: peers[name] for name in arguments.peers}
        runners["fewsight"] = Predictor(model_path, "cpu", bulk=batch_size > 1).predict
        if arguments.one_member:
            predictor = Predictor(directory / "one.onnx", "cpu", bulk=batch_size > 1)
            runners["one_member"] = predictor.predict
        image_count, round_count = SCHEDULES[modality, batch_size]
        paths = [case.image.file for case in other_cases[:image_count]]
        rates = measure_throughput(runners, paths, batch_size, round_count, clock)
        rates["ratio"] = rates["fewsight"] / max(rates[name] for name in arguments.peers)
        print(modality, batch_size, rates, file=sys.stderr)
        results[f"batch_{batch_size}"] = rates

    predictor = Predictor(model_path, "cpu", bulk=True)
    results["bits"] = predictor.metadata.provenance.get("bits", 32)
    accuracy_cases = other_cases[: arguments.accuracy_images or ACCURACY_IMAGE_COUNTS[modality]]
    return results | compare_accuracy(predictor, peers["plain_onnx"], accuracy_cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modalities", nargs="+", choices=IMAGE_SIZES, default=[*IMAGE_SIZES])
    parser.add_argument("--batch-sizes", nargs="+", type=int, choices=[1, 32], default=[1, 32])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--accuracy-images", type=int, help="the most images to score")
    parser.add_argument("--one-member", action="store_true", help="also time a one-member model")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="measure CPU time, for a busy machine; use it with OMP_NUM_THREADS=1",
    )
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        ThreadPoolExecutor(count_usable_cpus()) as pool,
    ):
        results = {
            modality: benchmark_modality(modality, arguments, Path(directory), pool)
            for modality in arguments.modalities
        }
    ratio = min(
        result[f"batch_{batch_size}"]["ratio"]
        for result in results.values()
        for batch_size in arguments.batch_sizes
    )
    print(json.dumps(results | {"cpus": count_usable_cpus(), "ratio": ratio}))


if __name__ == "__main__":
    main()
