"""Time a default study of fundus photographs against one backbone pass over its images.

The study is a new project with no cached tokens and no MLflow store, and runs every stage of
`dvc repro`. The reference is timm's DINOv2-S, cut to the same eight blocks, in eager float32 on
images that are already decoded.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import timm
import torch

from benchmarks.projects import measure_seconds, profile_command
from fewsight.config.recipes import TokensParams
from fewsight.dataset.case import interleave_classes
from fewsight.files import read_json
from pipelines import datasets
from tests.tiny import set_params

IMAGE_SIZE = 448
MAX_REFERENCE_IMAGES = 60  # the time for more is extrapolated


def copy_photographs(name, count, directory):
    """Copy `count` development photographs, as evenly as possible into two class directories."""
    dataset = datasets.load_binary_dataset(name, ["2", "3", "4"], ["0", "1"])
    cases = interleave_classes(dataset.train)[:count]
    if len(cases) < count:
        raise SystemExit(f"--images is {count}, but {name} has only {len(cases)}.")
    for case in cases:
        (directory / case.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(case.image.file, directory / case.label)


@torch.inference_mode()
def measure_backbone_pass(image_count):
    """Return the seconds for timm's blocks on `image_count` images, one at a time."""
    params = TokensParams()
    model = timm.create_model(params.trunk, img_size=IMAGE_SIZE, depth=max(params.space.block))
    images = torch.randn(min(image_count, MAX_REFERENCE_IMAGES), 1, 3, IMAGE_SIZE, IMAGE_SIZE)
    model.eval().forward_features(images[0])
    seconds = measure_seconds(lambda: [model.forward_features(image) for image in images])
    return seconds * image_count / len(images)


def benchmark_study(directory, precision):
    """Return the time, peak memory and accuracy of a new project on `directory`/images."""
    init = ["fewsight", "init", precision, "--images", "images", "--one-per-patient"]
    profile_command(directory, *init)
    set_params(project := directory / precision, compute={"precision": precision})
    result = profile_command(project, "dvc", "repro", "--quiet")
    metrics = read_json(project / "results" / precision / "metrics.json")
    return result | {"metrics": metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--set", default="idrid", choices=["idrid", "deepdrid"])
    parser.add_argument("--precisions", nargs="+", default=["auto", "float32"])
    arguments = parser.parse_args()
    pass_seconds = measure_backbone_pass(arguments.images)
    results = {"backbone_pass_seconds": round(pass_seconds, 1)}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        copy_photographs(arguments.set, arguments.images, directory / "images")
        for precision in arguments.precisions:
            result = benchmark_study(directory, precision)
            results[precision] = result | {"ratio": round(result["seconds"] / pass_seconds, 2)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
