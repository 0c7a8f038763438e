"""Decoding of every file, which keeps only a few kilobytes of metadata per image."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from fewsight.console import track_progress
from fewsight.cpu_limits import count_usable_cpus
from fewsight.dataset.image_summary import ImageSummary
from fewsight.imaging import quality
from fewsight.imaging.bit_depth import infer_study_bit_depth
from fewsight.imaging.decoding import (
    Conversion,
    DecodeOptions,
    Frame,
    collapse_grey_channels,
    compute_pixel_digest,
    format_frame_name,
    read_frames,
)
from fewsight.imaging.intensity_window import fit_study_window, select_window
from fewsight.imaging.multiframe import Tags, UnreadableImageError
from fewsight.imaging.quality import View
from fewsight.ingestion.listing import check_image_count
from fewsight.text.names import pluralize


@dataclass(frozen=True, kw_only=True)
class FrameMetadata:
    """What ingestion keeps of one decoded frame."""

    suffix: str  # such as "#3" for a frame of a multi-frame file; otherwise empty
    frame: int
    tags: Tags
    decode_options: DecodeOptions
    quality_defect: str | None
    view: View | None
    digest: str
    image_summary: ImageSummary
    conversion: Conversion = field(default_factory=Conversion)


ScanResult = list[FrameMetadata] | UnreadableImageError


def scan_files(
    files: Sequence[tuple[Path, str]],
    is_primary: Sequence[bool],
    crop_panels: bool,
    decode_options: DecodeOptions | None = None,
) -> list[ScanResult]:
    """Return each file's frame metadata, or the error that decoding it raised.

    Every `FrameMetadata.decode_options` holds the same options, apart from `cut_out`.

    Args:
        files: Each file's path and display name.
        is_primary: For each file, whether the decode options are fitted to it.
        crop_panels: Whether to crop the B-scan panel from an image with a localiser.
        decode_options: A model's stored options, which replace fitted ones and `crop_panels`.
    """
    if decode_options:
        return _scan_in_parallel(files, decode_options)
    initial_options = DecodeOptions(cut_out=crop_panels, remove_offset=True)
    results = _scan_in_parallel(files, initial_options)
    conversions = {
        index: scans[0].conversion for index, scans in enumerate(results) if isinstance(scans, list)
    }
    primary = [conversion for index, conversion in conversions.items() if is_primary[index]]
    depth = infer_study_bit_depth(
        [item.inferred_bit_depth for item in primary if item.inferred_bit_depth]
    )
    window = fit_study_window([item.intensity_range for item in primary if item.intensity_range])
    if depth is None and window is None:
        return results
    options = replace(initial_options, depth=depth, window=window)
    stale_indices = [index for index, item in conversions.items() if _is_stale(item, options)]
    rescanned = _scan_in_parallel([files[index] for index in stale_indices], options)
    for index, scans in zip(stale_indices, rescanned, strict=True):
        results[index] = scans
    return [_record_options(scans, options) for scans in results]


def describe_decoding(scans: Sequence[FrameMetadata]) -> list[str]:
    """Return a sentence for each decode option that took effect."""
    lines = []
    if cropped_count := sum(scan.decode_options.cut_out for scan in scans):
        lines.append(
            f"The B-scan is cropped from {pluralize(cropped_count, 'image')} with a localiser."
        )
    conversions = [scan.conversion for scan in scans]
    depths = {
        item.inferred_bit_depth
        for item in conversions
        if item.inferred_bit_depth and not item.window
    }
    if depths:
        bits = " or ".join(map(str, sorted(depths)))
        lines.append(f"High-bit-depth files that declare no depth are read as {bits} bits.")
    if windows := Counter(item.window for item in conversions if item.window):
        [(window, image_count)] = windows.most_common(1)
        start = window.start
        end = window.start + window.width
        line = f"Intensity window: {start:,g} to {end:,g} for {pluralize(image_count, 'image')}"
        if other_count := windows.total() - image_count:
            line += f", and another range for {other_count:,} more"
        lines.append(f"{line}.")
    return lines


def _is_stale(conversion: Conversion, options: DecodeOptions) -> bool:
    """Return whether `options` could give other pixels than a file's own `conversion` did."""
    if select_window(conversion.intensity_range, options.window) != conversion.window:
        return True
    if conversion.window or options.depth is None:
        return False
    return conversion.inferred_bit_depth not in (None, options.depth)


def _record_options(scans: ScanResult, options: DecodeOptions) -> ScanResult:
    if not isinstance(scans, list):
        return scans
    return [
        replace(scan, decode_options=replace(options, cut_out=scan.decode_options.cut_out))
        for scan in scans
    ]


def _scan_in_parallel(
    files: Sequence[tuple[Path, str]], decode_options: DecodeOptions
) -> list[ScanResult]:
    """Scan `files` on a thread pool. The decoders release the GIL."""
    results = []
    image_count = 0
    scan_file = partial(_scan_file, decode_options)
    pool = ThreadPoolExecutor(min(8, count_usable_cpus()))
    try:
        for result in track_progress(pool.map(scan_file, files), "Reading images", len(files)):
            results.append(result)
            image_count += len(result) if isinstance(result, list) else 0
            check_image_count(image_count)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _scan_file(decode_options: DecodeOptions, path_and_name: tuple[Path, str]) -> ScanResult:
    try:
        return [
            scan_frame(frame)
            for frame in read_frames(*path_and_name, decode_options=decode_options)
        ]
    except UnreadableImageError as error:
        return type(error)(str(error))  # without the traceback, which holds the pixels


def scan_frame(frame: Frame) -> FrameMetadata:
    """Compute the digest, quality checks and summary of a decoded `frame`."""
    image = collapse_grey_channels(frame.image)
    histogram = quality.compute_histogram(image)
    thumbnail = quality.create_grey_thumbnail(image)
    mean_colour = np.broadcast_to(histogram @ np.arange(256) / histogram[0].sum(), 3)
    return FrameMetadata(
        suffix=format_frame_name("", frame),
        frame=frame.index,
        tags=frame.tags,
        decode_options=frame.decode_options,
        quality_defect=quality.detect_quality_defect(histogram, thumbnail),
        view=quality.classify_view(thumbnail),
        digest=compute_pixel_digest(image),
        image_summary=ImageSummary(thumbnail, (*image.size, *mean_colour), frame.format),
        conversion=frame.conversion,
    )
