"""Conversion of a decoded image to a model input, shared by training and inference."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

Modality = Literal["fundus", "bscan", "whole"]
MODALITY_DESCRIPTIONS: dict[str, str] = {
    "fundus": "fundus images, cropped to the camera's circular field of view",
    "bscan": "OCT B-scans, cropped to the retina and flattened",
    "whole": "images with no circular field of view or retinal band, not cropped",
}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Preprocessing parameters, stored in the model metadata."""

    size: int = 224  # the input's width and height, in pixels


def preprocess_image(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Resize an image to a square model input, without preserving its aspect ratio.

    Args:
        image: An 8-bit image in mode L or RGB.
        preprocessing: Gives the output `size`.

    Returns:
        A uint8 array of shape (size, size, 3).
    """
    resized = image.resize((preprocessing.size, preprocessing.size), Image.Resampling.BICUBIC)
    return np.asarray(resized.convert("RGB"))
