"""Conversion of pixel arrays of any dtype and bit depth to 8-bit images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fewsight.imaging.multiframe import UnreadableImageError

STANDARD_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
OUTLIER_FRACTION = 0.005  # ignored in each tail: hot pixels, burned-in text, specular reflections
MAX_OVERSHOOT = 1.25  # as a multiple of the full-scale value; caused by resampling or gain


@dataclass(frozen=True)
class BitDepthScale:
    """A linear mapping from the full range of a bit depth to 8 bits."""

    bit_depth: int = 8
    is_inferred: bool = False  # whether `bit_depth` comes from the values, not from the header
    offset: int = 0  # added to signed values that are centred on zero
    gain: int = 1  # 255 for values from 0 to 1

    def convert_to_uint8(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as a uint8 array of the same shape."""
        if values.dtype == np.uint8 and self.bit_depth == 8:
            return values
        check_finite(values)
        if values.dtype.kind in "bf":
            values = np.rint(values.astype(np.float32).clip(-1, 2**32) * self.gain)
        max_value = 2**self.bit_depth - 1
        values = (values.astype(np.int64) + self.offset).clip(0, max_value)
        if max_value > 255:
            # A shift inverts both common ways to widen 8 bits: a left shift and a full-scale gain.
            return (values >> self.bit_depth - 8).astype(np.uint8)
        return (values * 255 // max_value).astype(np.uint8)


def select_scale(
    frames: Sequence[np.ndarray], declared_bit_depth: int | None, study_bit_depth: int | None
) -> BitDepthScale:
    """Select the scale of one file.

    The bit depth is the first of these that fits the values: `declared_bit_depth`,
    `study_bit_depth`, and the smallest of `STANDARD_BIT_DEPTHS`.

    Args:
        frames: A sample of its frames, each (height, width) or (height, width, channels).
        declared_bit_depth: The bit depth in the file's header, if any.
        study_bit_depth: The result of `infer_study_bit_depth`, if any.

    Raises:
        UnreadableImageError: If the values are not finite, are floats centred on zero, or need
            more than 32 bits.
    """
    dtype = frames[0].dtype
    if dtype == np.uint8:
        return BitDepthScale(min(declared_bit_depth or 8, 8))
    values = np.concatenate([sample.ravel() for sample in sample_frames(frames)])
    check_finite(values)
    if dtype.kind in "iu" and dtype.itemsize > 1:  # overlays and padding use the extreme values
        values = np.append(values[(values < np.iinfo(dtype).max)], dtype.type(0))
    low, high = np.quantile(values.astype(float), [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    is_zero_centred = -low > high / 4
    if dtype.kind in "bf":
        if is_zero_centred:
            raise UnreadableImageError(
                "its values are negative. Give pixels from 0 to 1, or 0 to 255"
            )
        if high <= 2:
            return BitDepthScale(gain=255)
        high /= MAX_OVERSHOOT
    span = 2 * max(-low - 1, high) if is_zero_centred else high
    if span >= 2 ** STANDARD_BIT_DEPTHS[-1]:
        raise UnreadableImageError("its values need more than 32 bits")
    bit_depth = next(candidate for candidate in STANDARD_BIT_DEPTHS if 2**candidate > span)
    is_inferred = True
    if declared_bit_depth and span < 2**declared_bit_depth <= 2 ** STANDARD_BIT_DEPTHS[-1]:
        bit_depth = declared_bit_depth
        is_inferred = False
    elif study_bit_depth and 2**study_bit_depth / 16 <= span < 2**study_bit_depth * MAX_OVERSHOOT:
        bit_depth = study_bit_depth
    offset = 2 ** (bit_depth - 1) if is_zero_centred else 0
    return BitDepthScale(bit_depth, is_inferred, offset)


def sample_frames(frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a grid of each frame's pixels, as (rows, columns, 1 or 3), without alpha."""
    step = max(1, min(frames[0].shape[:2]) // 256)
    return [_get_colour_channels(frame)[::step, ::step] for frame in frames]


def infer_study_bit_depth(file_bit_depths: Sequence[int]) -> int | None:
    """Return a study's bit depth from its files' inferred bit depths, or None if there are none.

    The estimate for a dim scan is 2 bits too low, so the result is the mode plus 2 if more than a
    fifth of the files have that depth.
    """
    if not file_bit_depths:
        return None
    mode = max(sorted(set(file_bit_depths)), key=file_bit_depths.count)
    return mode + 2 if file_bit_depths.count(mode + 2) > len(file_bit_depths) / 5 else mode


def convert_array_to_image(
    values: np.ndarray, to_uint8: Callable[[np.ndarray], np.ndarray]
) -> Image.Image:
    """Convert an array to an 8-bit image in mode L or RGB.

    Args:
        values: Shape (height, width) or (height, width, channels). The last of 2 or 4 channels
            is alpha.
        to_uint8: Converts the colour channels to uint8.
    """
    pixels = to_uint8(_get_colour_channels(values))
    alpha = np.atleast_3d(values)[..., -1:]
    if values.ndim == 3 and values.shape[2] > pixels.shape[2]:
        # Alpha is scaled separately, since it may use more bits than the colour channels.
        pixels = np.dstack([pixels, (alpha / (alpha.max() or 1) * 255).astype(np.uint8)])
    return flatten_alpha(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Return `image` in mode L or RGB, composited on black, the background of retinal images."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode not in ("LA", "RGBA", "P", "PA") or not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    image = image.convert(mode + "A")
    alpha = image.getchannel("A")
    opaque_image = image.convert(mode)
    if alpha.getextrema() in ((255, 255), (0, 0)):  # some exporters leave an unused alpha at zero
        return opaque_image
    return Image.composite(opaque_image, Image.new(mode, image.size), alpha)


def check_finite(values: np.ndarray) -> None:
    """Raise `UnreadableImageError` unless `values` are all real and finite."""
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise UnreadableImageError("it holds values that are not finite numbers")


def _get_colour_channels(values: np.ndarray) -> np.ndarray:
    """Return a (height, width, 1 or 3) view of `values`, without alpha."""
    if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] > 4 or not values.size:
        raise UnreadableImageError(
            f"its shape is {values.shape}, not (height, width) with up to 4 channels after them"
        )
    values = np.atleast_3d(values)
    return values[..., : 1 if values.shape[2] < 3 else 3]
