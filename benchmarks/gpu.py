"""On a CUDA GPU, time the exported model against eager PyTorch, and load-test `fewsight serve`.

`float16` is the plain session, and `float16_graphs` replays CUDA graphs. `ratio` compares the
latter with eager float16, at the batch size where it gains less. The exit status is 1 if the two
sessions disagree, or if any request fails or gets a wrong answer.

The scans are synthetic. Every timing starts and ends with the data in host memory.
"""

import argparse
import asyncio
import copy
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import serving
from benchmarks.decoding import measure_predict_throughput
from benchmarks.inference import measure_throughput
from fewsight import Dataset, FewsightError, Predictor
from fewsight.cpu_limits import count_usable_cpus
from fewsight.data import phantoms
from fewsight.export.graph import build_inference_graph
from pipelines.running import fit_in_temporary_directory

CLIENT_COUNT = 32
TOLERANCE = 0.02  # of float16 probabilities and OOD scores, between devices or batch sizes


def build_eager_runner(module, dtype):
    module = copy.deepcopy(module).cuda()
    module.ensemble.backbone.set_matmul_dtype(dtype)
    constants = [tensor.cuda() for tensor in module.constants]

    @torch.inference_mode()
    def run_batch(batch):
        return [output.cpu() for output in module(torch.from_numpy(batch).cuda(), *constants)[:5]]

    return run_batch


def measure_gap(first_runner, second_runner, images, batch_sizes):
    """Return the largest difference in probability, over batches of each of `batch_sizes`."""
    differences = [
        first_runner(batch)["probabilities"] - second_runner(batch)["probabilities"]
        for size in batch_sizes
        for batch in np.split(images, range(size, len(images), size))
    ]
    return float(np.abs(np.concatenate(differences)).max())


def select_distinct_uploads(model_path, uploads):
    """Return uploads and their CPU results, so far apart that no answer can match two of them."""
    signatures = serving.compute_signatures(Predictor(model_path, "cpu"), uploads)
    indices = []
    for index, signature in enumerate(signatures):
        if (np.abs(signatures[indices] - signature).max(axis=1) > 2 * TOLERANCE).all():
            indices.append(index)
    return [uploads[index] for index in indices], signatures[indices]


def run_benchmark(directory, seconds):
    results = {"gpu": torch.cuda.get_device_name(), "cpus": count_usable_cpus(), "gap_to_cpu": {}}
    runners = {}
    phantoms.write_set(directory / "oct", "oct", 0, 32, 1)
    dataset = Dataset.read(directory / "oct" / "images", patient_pattern=r"-(p\d+)-")
    cases = dataset.labelled[:: max(1, len(dataset.labelled) // 64)][:64]
    started = time.perf_counter()
    with fit_in_temporary_directory(dataset) as (ensemble, _):
        results |= {"images": len(dataset.labelled), "fit_s": time.perf_counter() - started}
        images = ensemble.recipe.architecture.load_pixels(cases).numpy()
        for precision in ("float32", "float16", "int8"):
            ensemble.export_onnx(directory / precision, precision, precision)
            runners[precision] = Predictor(directory / precision, "cuda").run_graph
            cpu_runner = Predictor(directory / precision, "cpu").run_graph
            gap = measure_gap(runners[precision], cpu_runner, images, [32])
            results["gap_to_cpu"][precision] = gap
        module = build_inference_graph(
            ensemble.build_metadata("vote"), ensemble.recipe, ensemble.members, dataset.labelled
        )
    model_path = directory / "float16"
    devices = ["cuda"]
    try:
        runners["float16_graphs"] = Predictor(model_path, "cuda-graphs").run_graph
    except FewsightError as error:  # the plain session's figures are still of use
        results["graphs_error"] = str(error)
    else:
        devices.append("cuda-graphs")
        results["gap_graphs_to_plain"] = measure_gap(
            runners["float16_graphs"], runners["float16"], images, [1, 3, 9, 20, 32]
        )
    runners["eager_float32"] = build_eager_runner(module, torch.float32)
    runners["eager_float16"] = build_eager_runner(module, torch.float16)
    for batch_size, repeat_count in ((1, 1), (32, 16)):
        rates = measure_throughput(runners, np.concatenate([images] * repeat_count), batch_size)
        results[f"batch_{batch_size}"] = rates | {
            "plain_ratio": rates["float16"] / rates["eager_float16"],
            "ratio": rates.get("float16_graphs", 0) / rates["eager_float16"],
        }
    results["ratio"] = min(results["batch_1"]["ratio"], results["batch_32"]["ratio"])
    print(json.dumps(results), file=sys.stderr)  # kept even if a server fails to start

    scans = (Image.open(case.image.file).resize((512, 496)) for case in cases)
    uploads, expected = select_distinct_uploads(
        model_path, [serving.encode_image(scan, "JPEG") for scan in scans]
    )
    results |= {"distinct_uploads": len(uploads), "predict": {}, "serve": {}}
    for device in devices:
        predictor = Predictor(model_path, device, bulk=True)
        results["predict"][device] = measure_predict_throughput(predictor, uploads, 4000)
        with serving.run_server(model_path, CLIENT_COUNT, device) as port:
            results["serve"][device] = asyncio.run(
                serving.run_load_test(port, uploads, expected, CLIENT_COUNT, seconds, TOLERANCE)
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of each load test")
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = run_benchmark(Path(temporary_directory), seconds)
    print(json.dumps(results))
    error_count = sum(test["failures"] + test["mixed_up"] for test in results["serve"].values())
    return 0 if not error_count and results.get("gap_graphs_to_plain", np.inf) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
