"""Readers for the file formats that Pillow opens, and for in-memory images."""

import re
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fewsight.imaging.multiframe import MultiFrameImage, check_image_limits, read_byte_range

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")
# The header of a binary PGM or PPM file. The group is its maximum sample value.
_PPM_HEADER = re.compile(rb"P[56](?:(?:\s|#.*\n)+\d+){2}(?:\s|#.*\n)+(\d+)\s")


def open_pillow_image(stream: BinaryIO) -> MultiFrameImage:
    """Open a file in one of `FORMATS`, or in HEIF."""
    header = stream.read(4096)
    formats = list(FORMATS)
    if header[4:8] == b"ftyp" and header[8:11] != b"avi":
        from pillow_heif import register_heif_opener

        register_heif_opener()
        formats.append("HEIF")
    image = Image.open(stream, formats=formats)
    file_format = "JPEG" if image.format == "MPO" else str(image.format)
    check_image_limits(image.size)
    if decoded := _decode_high_bit_depth(image, header, stream):
        values, bit_depth = decoded
        return MultiFrameImage(
            format=file_format,
            size=image.size,
            read_frame=lambda _: values,
            bit_depth=bit_depth,
            orientation=image.getexif().get(ExifTags.Base.Orientation, 1),
        )

    # The additional images in a camera's file are previews and depth maps.
    frame_count = 1 if file_format in ("JPEG", "HEIF") else getattr(image, "n_frames", 1)

    def read_frame(index: int) -> np.ndarray | Image.Image:
        image.seek(index)
        check_image_limits(image.size)
        return _load_oriented(image.copy() if frame_count > 1 else image)

    return MultiFrameImage(
        format=file_format, frame_count=frame_count, size=image.size, read_frame=read_frame
    )


def open_in_memory_image(image: np.ndarray | Image.Image) -> MultiFrameImage:
    """Wrap a Pillow image or an array.

    Args:
        image: An array has shape (height, width) or (height, width, channels), with an optional
            leading frame axis.
    """
    if isinstance(image, Image.Image):
        return MultiFrameImage(
            format="array", size=image.size, read_frame=lambda _: _load_oriented(image.copy())
        )
    frames = image if is_multiframe_array(image) else np.atleast_1d(image)[None]
    size = (*frames.shape, 1)[2:0:-1]
    return MultiFrameImage(
        format="array", frame_count=len(frames), size=size, read_frame=frames.__getitem__
    )


def is_multiframe_array(image: object) -> bool:
    """Return whether `image` is an array of several frames, and not one channels-last image."""
    return (
        isinstance(image, np.ndarray) and image.ndim > 2 and (image.ndim > 3 or image.shape[2] > 4)
    )


def _load_oriented(image: Image.Image) -> np.ndarray | Image.Image:
    """Apply the EXIF orientation in place. Integer and float modes are returned as arrays."""
    image.load()  # Pillow applies a TIFF's orientation while loading
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image) if image.mode.startswith(("I", "F")) else image


def _decode_high_bit_depth(
    image: Any, header: bytes, stream: BinaryIO
) -> tuple[np.ndarray, int | None] | None:
    """Return the values and declared bit depth of a file that Pillow could truncate to 8 bits.

    The result is None for any other file.
    """
    if image.format == "PPM" and (match := _PPM_HEADER.match(header)) and int(match[1]) > 255:
        shape = image.height, image.width, len(image.getbands())
        content = read_byte_range(stream, match.end(), 2 * np.prod(shape))
        bit_depth = int(match[1]).bit_length()
        return np.frombuffer(content, ">u2").reshape(shape), bit_depth if bit_depth < 16 else None
    if image.format != "JPEG2000" and not (image.format == "PNG" and header[24] == 16):
        return None
    import imagecodecs

    stream.seek(0)
    if image.format == "JPEG2000":
        return imagecodecs.jpeg2k_decode(stream.read()), None
    # The sBIT chunk gives the number of significant bits, and precedes the pixel data.
    prefix, chunk_type, chunk_data = header.partition(b"sBIT")
    has_sbit_chunk = chunk_type and chunk_data and b"IDAT" not in prefix
    bit_depth = chunk_data[0] if has_sbit_chunk and chunk_data[0] < 16 else 0
    return imagecodecs.png_decode(stream.read()), bit_depth or None
