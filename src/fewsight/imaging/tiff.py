"""The TIFF reader, based on tifffile."""

import logging
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from tifffile import PHOTOMETRIC, TiffFile

from fewsight.imaging.multiframe import (
    MAX_FRAMES,
    MultiFrameImage,
    UnreadableImageError,
    check_image_limits,
    check_stream_length,
    parse_cached,
    read_byte_range,
)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs every non-standard tag
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}
_JPEG_COMPRESSIONS = (6, 7)  # tifffile decodes these to RGB


def open_tiff(stream: BinaryIO) -> MultiFrameImage:
    """Open a TIFF file. Each page is a frame, except for thumbnails and masks."""
    page_indices = parse_cached(stream, _index_frames)
    tiff = _parse_tiff(stream)

    def get_page(frame_index: int) -> Any:
        page_index, subpage_index = page_indices[frame_index]
        page: Any = tiff.pages[page_index]
        return page if subpage_index is None else page.pages[subpage_index]

    def read_frame(frame_index: int) -> np.ndarray | Image.Image:
        page = get_page(frame_index)
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        check_stream_length(stream, max(segment_ends))
        pixels = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):  # planar layout
            pixels = np.moveaxis(pixels, 0, -1)
        if page.photometric == PHOTOMETRIC.PALETTE:
            palette = page.colormap.T
            if palette.max() > 255:
                palette = palette >> 8
            return palette.astype(np.uint8)[pixels.astype(int)]
        if page.photometric in _PILLOW_MODES and not (
            page.compression in _JPEG_COMPRESSIONS and pixels.shape[2] == 3
        ):
            pixels = (pixels >> page.bitspersample - 8).astype(np.uint8)
            mode = _PILLOW_MODES[page.photometric]
            return Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
        return pixels

    first_page = get_page(0)
    bit_depth = _get_declared_bit_depth(first_page)
    return MultiFrameImage(
        format="TIFF",
        frame_count=len(page_indices),
        size=(first_page.imagewidth, first_page.imagelength),
        read_frame=read_frame,
        bit_depth=None if first_page.photometric == PHOTOMETRIC.PALETTE else bit_depth,
        is_inverted=first_page.photometric == PHOTOMETRIC.MINISWHITE,
        orientation=first_page.tags.valueof("Orientation", 1),
    )


def _get_declared_bit_depth(page: Any) -> int | None:
    stored_bits = int(np.max(page.bitspersample))
    significant_bits = int(np.max(page.tags.valueof("MaxSampleValue", 0))).bit_length()
    if 8 <= significant_bits < stored_bits:
        return significant_bits
    return stored_bits if stored_bits < 16 else None


def _parse_tiff(stream: BinaryIO) -> TiffFile:
    """Parse `stream` with vendor extensions disabled, so that each page is read as stored."""
    stream.seek(0)
    return TiffFile(stream, is_lsm=False, is_ndpi=False, is_scanimage=False)


def _index_frames(stream: BinaryIO) -> list[tuple[int, int | None]]:
    """Return each frame's page index and SubIFD index (None for the page itself)."""
    tiff = _parse_tiff(stream)
    pages: list[Any] = list(islice(tiff.pages, MAX_FRAMES + 1))
    check_image_limits(frame_count=len(pages))
    if any(read_byte_range(stream, tiff.pages.next_page_offset or 0, tiff.tiff.offsetsize)):
        raise UnreadableImageError(
            "it is truncated, and its last frames are missing. Copy it again"
        )
    sizes = {}
    for page_index, page in enumerate(pages):
        for subpage_index, subpage in [(None, page), *enumerate(islice(page.pages or (), 16))]:
            for width, height in (
                (subpage.imagewidth, subpage.imagelength),
                (subpage.tilewidth, subpage.tilelength),
            ):
                channel_groups = -(-subpage.samplesperpixel // 4)
                plane_count = max(subpage.imagedepth, subpage.tiledepth) * channel_groups
                check_image_limits((width * plane_count or 1, height or 1))
            if not subpage.is_mask and not (subpage.is_reduced and (len(pages) > 1 or page.pages)):
                sizes[page_index, subpage_index] = subpage.imagewidth, subpage.imagelength
    max_width, max_height = max(sizes.values(), key=lambda size: size[0] * size[1])
    # Exclude unmarked thumbnails: at most half the largest frame's width, at its aspect ratio.
    return [
        indices
        for indices, (width, height) in sizes.items()
        if 2 * width > max_width or abs(width * max_height / max_width - height) > 1
    ]
