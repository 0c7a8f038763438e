"""Time training from 256 Kermany images to an exported model, against a fine-tuning search.

fewsight starts with no cached tokens and no MLflow store. It runs twice: as a new project, through
DVC up to the export stage, and as `fewsight.fit`. The latter and the peer run in this process, so
their imports are not counted. All weights are already downloaded. The peer's trials have equal
cost, so fewer can be run and scaled to 15.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.projects import PATIENT_PATTERN
from fewsight import Dataset, Predictor, fit
from fewsight.config.recipes import ComputeParams
from fewsight.tasks.metrics import compute_balanced_accuracy
from fewsight.training.hardware import Hardware
from pipelines import datasets
from tests.tiny import set_params


def copy_images(dataset, directory):
    # One test image per class satisfies the data checks; the rest are scored outside the timing.
    minimal_test = list({case.label: case for case in dataset.test}.values())
    for split, cases in (("images", dataset.labelled), ("test", minimal_test)):
        for case in cases:
            (directory / split / case.label).mkdir(parents=True, exist_ok=True)
            shutil.copy(case.image.file, directory / split / case.label)


def build_params(precision):
    return {"compute": {"precision": precision}, "export": {"precision": "int8"}}


def score_model(dataset, model, started):
    seconds = time.perf_counter() - started
    predictions = Predictor(model, bulk=True).predict(case.image.file for case in dataset.test)
    predicted = [dataset.classes.index(prediction.label) for prediction in predictions]
    accuracy = compute_balanced_accuracy(dataset.encode_labels(dataset.test), predicted)
    return {"seconds": seconds, "balanced_accuracy": accuracy}


def benchmark_dvc(dataset, directory, precision):
    init = ["fewsight", "init", precision, "--images", "images", "--test-images", "test"]
    subprocess.run([*init, "--patient-pattern", PATIENT_PATTERN], cwd=directory, check=True)
    set_params(project := directory / precision, **build_params(precision))
    started = time.perf_counter()
    subprocess.run(["dvc", "repro", "--quiet", f"export@{precision}"], cwd=project, check=True)
    return score_model(dataset, project / "results" / precision / "model.onnx", started)


def benchmark_fit(dataset, directory, precision):
    started = time.perf_counter()
    data = Dataset.read(directory / "images", patient_pattern=PATIENT_PATTERN)
    model = fit(data, **build_params(precision), folder=directory / f"fit {precision}")
    model.save(directory / "fit.onnx")
    return score_model(dataset, directory / "fit.onnx", started)


def benchmark_peer(dataset, directory, trials, bfloat16):
    started = time.perf_counter()
    test = dataset.test
    model = peers.search_hyperparameters(
        dataset.labelled, dataset.encode_labels(dataset.labelled), trials, bfloat16
    )
    searched = time.perf_counter()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), directory / "peer.onnx", dynamo=False)
    seconds = (searched - started) * 15 / trials + time.perf_counter() - searched
    predicted = peers.compute_outputs(model, peers.decode_images(test), bfloat16).argmax(1)
    accuracy = compute_balanced_accuracy(dataset.encode_labels(test), predicted)
    return {"seconds": seconds, "trials_run": trials, "balanced_accuracy": accuracy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer-trials", type=int, default=15, help="with fewer, the peer's time is scaled to 15"
    )
    trials = parser.parse_args().peer_trials
    dataset = datasets.split_dataset("kermany", labels_per_class=64)
    results = {}
    has_native_bfloat16 = Hardware.from_params(ComputeParams()).dtype == torch.bfloat16
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_images(dataset, directory := Path(temporary_directory))
        # Emulated bfloat16 would take the peer hours, and inflate the ratio.
        for precision in ("float32", "bfloat16") if has_native_bfloat16 else ("float32",):
            peer = benchmark_peer(dataset, directory, trials, precision == "bfloat16")
            results[precision] = {"peer": peer}
            for name, run in (("dvc repro", benchmark_dvc), ("fit", benchmark_fit)):
                result = run(dataset, directory, precision)
                results[precision][name] = result | {"ratio": peer["seconds"] / result["seconds"]}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
