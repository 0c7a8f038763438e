"""The preprocessed form of an image that a model takes."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from PIL import Image

from fewsight.imaging.preprocessing import preprocess_image
from fewsight.imaging.quality import ImageQuality, inspect_image
from fewsight.inference.frames import FrameOrigin
from fewsight.inference.metadata import ModelMetadata


@dataclass(frozen=True)
class ModelInput:
    """A preprocessed image and its quality checks. The full-size image is not retained."""

    name: str
    pixels: np.ndarray  # uint8 (size, size, 3)
    quality: ImageQuality = field(default_factory=ImageQuality)
    origin: FrameOrigin = field(default_factory=FrameOrigin)

    @classmethod
    def from_image(
        cls,
        name: str,
        image: Image.Image,
        metadata: ModelMetadata,
        origin: FrameOrigin | None = None,
    ) -> Self:
        """Inspect `image` and preprocess it as `metadata` specifies."""
        origin = origin or FrameOrigin()
        quality = inspect_image(image, origin.is_bscan)
        return cls(name, preprocess_image(image, metadata.preprocessing), quality, origin)
