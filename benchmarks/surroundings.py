"""Test whether the background around the retina influences the exported model.

Two projects are run on each dataset: one on the original images, and one with text stamped in a
corner of one class. The test images are then altered outside the retina. The retina is located here
by simple thresholds, independently of fewsight's ROI extraction.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull

from benchmarks.projects import profile_command
from fewsight import Predictor
from fewsight.tasks.metrics import compute_balanced_accuracy
from pipelines import datasets

STAMPED_CLASSES = {
    "hygd": "GON+",
    "idrid": "0",
    "kermany": "NORMAL",
}  # with the class that is stamped
LABELS_PER_CLASS = 50


def load_pixels(case):
    return np.asarray(Image.open(case.image.file).convert("RGB"))


def find_field_mask(image):
    """Return the convex hull of the foreground, without the camera's notch."""
    foreground = ndimage.minimum_filter(image.max(2), len(image) // 20) > 18
    points = np.argwhere(ndimage.maximum_filter(foreground, len(image) // 20))[:, ::-1]
    hull = Image.new("1", image.shape[1::-1])
    ImageDraw.Draw(hull).polygon([tuple(p) for p in points[ConvexHull(points).vertices]], 1)
    return np.asarray(hull)


def find_white_corners(image):
    regions = ndimage.label(image.min(2) > 240)[0]
    edge = np.r_[regions[0], regions[-1], regions[:, 0], regions[:, -1]]
    return ndimage.binary_dilation(np.isin(regions, edge[edge > 0]), iterations=2)


def swap_background(name, image, donor):
    donor = np.asarray(Image.fromarray(donor).resize(image.shape[1::-1]))
    if name != "kermany":
        background = np.where(
            find_field_mask(donor)[..., None], np.median(donor[~find_field_mask(donor)], 0), donor
        )
        return np.where(find_field_mask(image)[..., None], image, background).astype(np.uint8)
    bare = np.where(find_white_corners(image)[..., None], 0, image)
    smooth = ndimage.gaussian_filter(bare[..., 0].astype(float), 4)
    retina = ndimage.maximum_filter(smooth > (np.median(smooth) + smooth.max()) / 2.5, (41, 1))
    return np.where((find_white_corners(donor) & ~retina)[..., None], 255, bare).astype(np.uint8)


def stamp_text(image):
    canvas = Image.fromarray(image)
    size = len(image) // 22
    ImageDraw.Draw(canvas).text((2, len(image) - 2), "OD 45", "white", font_size=size, anchor="lb")
    return np.asarray(canvas)


def mask_field(image):
    return np.where(find_field_mask(image)[..., None], np.uint8([150, 70, 40]), image)


def train_classifier(directory, dataset, stamp):
    """Train a project, and return a function from images to labels.

    One test image per class satisfies the data checks.
    """
    tested = {case.label: case for case in dataset.test}.values()
    assignments = dataset.list_split_assignments(["train"]) + [("test", case) for case in tested]
    for number, (split, case) in enumerate(assignments):
        image = stamp_text(load_pixels(case)) if case.label == stamp else load_pixels(case)
        file = directory / split / case.label / case.group.replace("/", " ") / f"{number}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    options = ("--images", "train", "--test-images", "test", "--patient-folders")
    profile_command(directory, "fewsight", "init", "eyes", *options)
    profile_command(directory / "eyes", "dvc", "repro", "export@eyes")
    predictor = Predictor(directory / "eyes/results/eyes/model.onnx", bulk=True)
    return lambda images: np.array([prediction.label for prediction in predictor.predict(images)])


def measure_background_effect(name, directory):
    dataset = datasets.split_dataset(name, labels_per_class=LABELS_PER_CLASS)
    test = dataset.test
    rng = np.random.default_rng(0)
    targets = np.array([case.label for case in test])
    images = list(map(load_pixels, test))
    donors = [images[rng.choice(np.flatnonzero(targets != label))] for label in targets]
    clean, confounded = (
        train_classifier(directory / str(stamp), dataset, stamp)
        for stamp in (None, STAMPED_CLASSES[name])
    )
    before = clean(images)
    unstamped = confounded(images)
    after = clean(swap_background(name, *pair) for pair in zip(images, donors, strict=True))
    results = {
        "balanced_accuracy": compute_balanced_accuracy(targets, before),
        "changed_by_swapping": np.mean(after != before),
        "changed_by_training_with_text": np.mean(unstamped != before),
        "changed_by_text_after_that": np.mean(confounded(map(stamp_text, images)) != unstamped),
    }
    if name != "kermany":
        results["painted_out"] = compute_balanced_accuracy(targets, clean(map(mask_field, images)))
    return {"test_images": len(test)} | {k: round(100 * float(v), 1) for k, v in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=list(STAMPED_CLASSES), choices=list(STAMPED_CLASSES)
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        names = parser.parse_args().sets
        print(
            json.dumps(
                {
                    name: measure_background_effect(name, Path(temporary_directory, name))
                    for name in names
                }
            )
        )


if __name__ == "__main__":
    main()
