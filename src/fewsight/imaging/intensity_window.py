"""Intensity windows for high-bit-depth values that occupy a narrow range far from black.

Scaling such values by their bit depth would keep only a few grey levels: 12,000 to 13,020 is 16
levels of a 14-bit scale. The values alone decide, so a window is the same in every file format.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np

from fewsight.imaging.bit_depth import (
    MAX_OVERSHOOT,
    OUTLIER_FRACTION,
    BitDepthScale,
    check_finite,
    sample_frames,
)

# Limits on the grey levels that bit-depth scaling gives a range, and on its distance from black as
# a multiple of its span. A single file needs more evidence than a study, since it may just be dim.
MAX_STUDY_LEVELS = 64
MIN_STUDY_OFFSET_RATIO = 1
MAX_FILE_LEVELS = 32
MIN_FILE_OFFSET_RATIO = 3
START_STEPS = 32  # a window starts at a multiple of width / START_STEPS, so that it seldom moves
BLOCK_SIZE = 8  # pixels


@dataclass(frozen=True, kw_only=True)
class IntensityRange:
    """A file's values without padding and outliers, negated if its highest value is black."""

    low: float
    high: float
    peak: float  # the highest value to preserve, at least `high`
    is_narrow: bool  # by the study limits
    is_very_narrow: bool  # by the file limits


class Window(NamedTuple):
    """A mapping from [start, start + width) to 256 grey levels. `width` is a power of two."""

    start: float
    width: float

    def contains(self, intensity_range: IntensityRange) -> bool:
        """Return whether `intensity_range` fits in the window, with a tolerance at each end."""
        return (
            intensity_range.low >= self.start - self.width / 16
            and intensity_range.high < self.start + self.width * MAX_OVERSHOOT
        )

    def convert_to_uint8(self, values: np.ndarray, inverted: bool) -> np.ndarray:
        """Return uint8 of the same shape and polarity as `values`."""
        check_finite(values)
        intensities = -values.astype(float) if inverted else values.astype(float)
        levels = ((intensities - self.start) * (256 / self.width)).clip(0, 255).astype(np.uint8)
        return 255 - levels if inverted else levels


def measure_range(
    frames: Sequence[np.ndarray], scale: BitDepthScale, inverted: bool
) -> IntensityRange | None:
    """Return the range of a file's values, or None if they are all padding.

    Args:
        frames: A sample of its frames, each (height, width) or (height, width, channels).
        scale: The bit-depth scale of this file on its own.
        inverted: Whether its highest value is black.
    """
    samples = sample_frames(frames)
    values = np.concatenate([sample.ravel() for sample in samples])
    content = values[~_find_padding(values)].astype(float)
    if not content.size:
        return None
    if inverted:
        content = -content
    low, high, peak = map(
        float, np.quantile(content, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION, 0.9999])
    )
    levels_per_unit = 256 * scale.gain / 2**scale.bit_depth
    level_count = (high - low) * levels_per_unit
    black_level = low * levels_per_unit
    offset_levels = 256 * scale.offset / 2**scale.bit_depth
    black_level += 256 - offset_levels if inverted else offset_levels

    is_very_narrow = (
        level_count <= MAX_FILE_LEVELS and black_level >= MIN_FILE_OFFSET_RATIO * level_count
    )
    # An ordinary photograph also lies far above its black surround, so padding needs more evidence.
    has_padding = content.size < (1 - OUTLIER_FRACTION) * values.size
    is_narrow = is_very_narrow or (
        not has_padding
        and level_count <= MAX_STUDY_LEVELS
        and black_level >= MIN_STUDY_OFFSET_RATIO * level_count
    )
    # A window restores nothing in 8-bit data that was widened, and must not amplify a blank frame.
    is_narrow = (
        is_narrow
        and len(np.unique(content[(content >= low) & (content <= high)])) > 2 * (level_count + 1)
        and any(_has_structure(sample) for sample in samples)
    )
    return IntensityRange(
        low=low,
        high=high,
        peak=min(peak, 2 * high - low),
        is_narrow=is_narrow,
        is_very_narrow=is_narrow and is_very_narrow,
    )


def fit_study_window(ranges: Sequence[IntensityRange]) -> Window | None:
    """Return one window for a study's high-bit-depth files, or None unless most are narrow."""
    narrow_ranges = [item for item in ranges if item.is_narrow]
    if 2 * len(narrow_ranges) <= len(ranges):
        return None
    # Files at another offset would widen the window, and get their own instead.
    median_start = median_low(item.low for item in narrow_ranges)
    median_span = median_low(item.high - item.low for item in narrow_ranges)
    cluster = [item for item in narrow_ranges if abs(item.low - median_start) <= median_span]
    return _enclose_range(
        float(np.quantile([item.low for item in cluster], 0.1, method="lower")),
        float(np.quantile([item.peak for item in cluster], 0.9, method="higher")),
    )


def select_window(
    intensity_range: IntensityRange | None, study_window: Window | None
) -> Window | None:
    """Return the window for one file, or None if its bit depth scales it."""
    if intensity_range is None:
        return None
    if study_window and study_window.contains(intensity_range):
        return study_window
    if intensity_range.is_very_narrow or (study_window and intensity_range.is_narrow):
        return _enclose_range(intensity_range.low, intensity_range.peak)
    return None


def _enclose_range(low: float, high: float) -> Window:
    width = 2.0 ** math.floor(math.log2(high - low))
    while True:
        step = width / START_STEPS
        start = math.floor(low / step) * step
        if high < start + width:
            return Window(start, width)
        width *= 2


def _find_padding(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that exporters use for padding and overlays."""
    if values.dtype.kind not in "iu":
        return values == 0
    limits = np.iinfo(values.dtype)
    return (values == 0) | (values == limits.min) | (values == limits.max)


def _has_structure(sample: np.ndarray) -> bool:
    """Return whether block means keep over 1/8 of the variance. White noise keeps 1/64."""
    rows = sample.shape[0] // BLOCK_SIZE
    columns = sample.shape[1] // BLOCK_SIZE
    channel = sample[: rows * BLOCK_SIZE, : columns * BLOCK_SIZE, sample.shape[2] // 2]
    is_content = ~_find_padding(channel)
    if not is_content.any():
        return False
    # Padding and outliers would otherwise decide the variance.
    low, median, high = np.quantile(
        channel[is_content], [OUTLIER_FRACTION, 0.5, 1 - OUTLIER_FRACTION]
    )
    intensities = np.where(is_content, channel, median).clip(low, high).astype(float)
    block_means = intensities.reshape(rows, BLOCK_SIZE, columns, BLOCK_SIZE).mean(axis=(1, 3))
    return bool(block_means.var() > intensities.var() / 8)
