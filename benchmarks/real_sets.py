"""Run `fewsight init` and `dvc repro` on each real dataset, with all of its labels.

Reports accuracy, calibration, and the rate at which other images are flagged as
out-of-distribution.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.projects import build_init_options, profile_command, read_csv_rows
from fewsight import Predictor
from fewsight.files import read_json
from pipelines import datasets

MODALITY = {"kermany": "oct", "octdl": "oct", "acrima": "fundus", "hygd": "fundus"}
OOD_IMAGE_COUNT = 100  # per dataset of the other modality


def generate_screenshots():
    """Yield synthetic pages of text, light and dark, and uniform noise."""
    rng = np.random.default_rng(0)
    for background, foreground in [("white", "black"), ("#202428", "#d0d0d0")] * 5:
        page = Image.new("RGB", (800, 600), background)
        for top in range(20, 580, int(rng.integers(18, 50))):
            ImageDraw.Draw(page).text((20, top), str(rng.random(6)), foreground, font_size=16)
        yield np.asarray(page)
    yield from rng.integers(256, size=(2, 300, 300), dtype=np.uint8)


def benchmark_dataset(name, directory):
    project = directory / name
    timings = {}
    if not project.exists():
        timings["init"] = profile_command(
            directory, "fewsight", "init", name, *build_init_options(name)
        )
    timings["repro"] = profile_command(project, "dvc", "repro")
    results = project / "results" / name
    predictor = Predictor(results / "model.onnx", bulk=True)

    def measure_ood_rate(images):
        return float(np.mean([prediction.unfamiliar for prediction in predictor.predict(images)]))

    test_flags = [row["unfamiliar"] == "True" for row in read_csv_rows(results / "predictions.csv")]
    ood_rates = {
        "own test images": float(np.mean(test_flags)),
        "screenshots": measure_ood_rate(generate_screenshots()),
    }
    for other in (other for other in MODALITY if MODALITY[other] != MODALITY[name]):
        cases = datasets.load_dataset(other).train
        ood_rates[other] = measure_ood_rate(
            [case.image.file for case in cases[:: len(cases) // OOD_IMAGE_COUNT]][:OOD_IMAGE_COUNT]
        )
    if name == "kermany":
        scans = [case for case in datasets.load_dataset("octdl").train if case.label == "no"]
        _, unseen = datasets.split_in_half(scans)  # the first half is used for tuning
        normal = predictor.predict(case.image.file for case in unseen)
        ood_rates["octdl normal"] = float(np.mean([prediction.unfamiliar for prediction in normal]))
        ood_rates["octdl normal, called NORMAL"] = float(
            np.mean([p.label == "NORMAL" for p in normal])
        )
    return timings | {"metrics": read_json(results / "metrics.json"), "flagged": ood_rates}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory in which the projects are kept")
    parser.add_argument("--sets", nargs="+", default=list(MODALITY), choices=list(MODALITY))
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    print(
        json.dumps({name: benchmark_dataset(name, arguments.directory) for name in arguments.sets})
    )


if __name__ == "__main__":
    main()
