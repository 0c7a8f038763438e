"""Measure the duplicate search's recall, and how its run time grows with the image count."""

import io
import json
import os
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fewsight.dataset.duplicates import find_duplicate_pairs
from fewsight.imaging.decoding import read_image
from fewsight.imaging.discovery import discover_images
from fewsight.imaging.quality import create_grey_thumbnail

COPY_SETTINGS = {"jpeg_30": (1, 30), "half_jpeg_75": (2, 75), "third_jpeg_90": (3, 90)}
SIZES = (1_000, 10_000)


def reencode_image(image: Image.Image, divisor: int, quality: int) -> Image.Image:
    stream = io.BytesIO()
    size = (image.width // divisor, image.height // divisor)
    image.resize(size, Image.Resampling.BILINEAR).save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def main() -> None:
    files = discover_images(Path(os.environ["FEWSIGHT_TEST_DATA"])).images
    originals = []
    detected_counts = dict.fromkeys(COPY_SETTINGS, 0)
    for index, file in enumerate(files):
        image = read_image(file)
        originals.append(create_grey_thumbnail(image))
        for name, settings in COPY_SETTINGS.items() if index % 10 == 0 else ():
            pair = np.stack(
                [originals[-1], create_grey_thumbnail(reencode_image(image, *settings))]
            )
            detected_counts[name] += len(list(find_duplicate_pairs(pair)))

    real = np.stack(originals)
    # Rotated and mirrored images simulate additional eyes.
    pool = np.concatenate([np.rot90(x, k, (1, 2)) for x in (real, real[:, ::-1]) for k in range(4)])
    seconds = {}
    for size in SIZES:
        start = time.perf_counter()
        list(find_duplicate_pairs(pool[:size]))
        seconds[min(size, len(pool))] = round(time.perf_counter() - start, 3)
    sampled = len(files[::10])
    recall = {name: round(count / sampled, 4) for name, count in detected_counts.items()}
    print(json.dumps({"sampled": sampled, "recall": recall, "seconds": seconds}))


if __name__ == "__main__":
    main()
