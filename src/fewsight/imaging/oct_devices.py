"""Readers for Heidelberg and Topcon OCT exports. Localiser images are ignored.

eyepy reads E2E. Its .vol reader loads the whole file for each frame, and only from disk, and its
FDA reader does not run on NumPy 2.3. Those two formats are simple enough to index here.
"""

import io
import logging
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from fewsight.imaging.multiframe import (
    MultiFrameImage,
    NotAnImageError,
    Tags,
    UnreadableImageError,
    VolumeKey,
    check_image_limits,
    check_stream_length,
    parse_cached,
    read_byte_range,
)
from fewsight.text.eyes import parse_eye

_VOL_HEADER_BYTES = 2048
_E2E_BSCAN_IMAGE_TYPE = 35652097
_E2E_IMAGE_RECORD = 0x40000000
_E2E_PATIENT_RECORD = 9
_E2E_LATERALITY_RECORD = 11
_MAX_FDA_CHUNKS = 1000


def open_vol(stream: BinaryIO) -> MultiFrameImage:
    """Open a Heidelberg .vol file: a header, a localiser, and B-scans that each have a header."""
    header = read_byte_range(stream, 0, _VOL_HEADER_BYTES)
    width, frame_count, height = struct.unpack_from("<3I", header, 12)
    localiser_width, localiser_height = struct.unpack_from("<2I", header, 48)
    frames_offset = _VOL_HEADER_BYTES + localiser_width * localiser_height
    pixel_bytes = 4 * width * height
    check_image_limits((width, height), frame_count)
    (frame_header_bytes,) = struct.unpack("<I", read_byte_range(stream, frames_offset + 12, 4))
    frame_stride = frame_header_bytes + pixel_bytes
    check_stream_length(stream, frames_offset + frame_count * frame_stride)

    def read_frame(index: int) -> np.ndarray:
        offset = frames_offset + index * frame_stride + frame_header_bytes
        power = np.frombuffer(read_byte_range(stream, offset, pixel_bytes), "<f4")
        return _convert_to_display_scale(power.reshape(height, width), unscanned_threshold=1e30)

    (database_id,) = struct.unpack_from("<I", header, 136)
    tags = _create_tags(_decode_c_string(header[140:161]) or _format_heyex_id(database_id))
    return MultiFrameImage(
        format="VOL",
        frame_count=frame_count,
        size=(width, height),
        read_frame=read_frame,
        tags=replace(tags, eye=parse_eye(_decode_c_string(header[84:88]))),
    )


def open_xml(stream: BinaryIO) -> MultiFrameImage:
    """Open a Heidelberg XML export, whose frames are image files in the same directory."""
    directory = _get_stream_path(stream).parent
    names, _, tags = parse_cached(stream, _parse_xml_export)
    if not names:
        raise NotAnImageError("it lists no B-scan")
    if missing := [name for name in names if not (directory / name).is_file()]:
        raise UnreadableImageError(f"its B-scan {missing[0]} is not in the same directory")

    def read_frame(index: int) -> Image.Image:
        with Image.open(directory / names[index], formats=("TIFF", "PNG", "BMP", "JPEG")) as image:
            check_image_limits(image.size)
            return image.convert("L")

    return MultiFrameImage(
        format="XML", frame_count=len(names), size=(1, 1), read_frame=read_frame, tags=tags
    )


def list_export_images(export_path: Path) -> list[Path]:
    """Return the image files of an XML export of B-scans, including its localisers."""
    try:
        with export_path.open("rb") as stream:
            bscan_names, other_names, _ = parse_cached(stream, _parse_xml_export)
    except UnreadableImageError, ElementTree.ParseError:  # reported when the export is decoded
        return []
    if not bscan_names:
        return []
    return [export_path.with_name(name) for name in bscan_names + other_names]


def open_e2e(stream: BinaryIO) -> MultiFrameImage:
    """Open a Heidelberg E2E file, which must be on disk."""
    bscans, tags = parse_cached(stream, _parse_e2e)
    return MultiFrameImage(
        format="E2E", frame_count=len(bscans), size=(1, 1), read_frame=bscans.__getitem__, tags=tags
    )


def open_fda(stream: BinaryIO) -> MultiFrameImage:
    """Open a Topcon FDA file whose B-scans are JPEG 2000 images."""
    byte_ranges, size, tags = parse_cached(stream, _parse_fda)

    def read_frame(index: int) -> np.ndarray:
        content = read_byte_range(stream, *byte_ranges[index])
        image = Image.open(io.BytesIO(content), formats=["JPEG2000"])
        check_image_limits(image.size)
        return np.asarray(image)

    return MultiFrameImage(
        format="FDA", frame_count=len(byte_ranges), size=size, read_frame=read_frame, tags=tags
    )


def _parse_xml_export(stream: BinaryIO) -> tuple[list[str], list[str], Tags]:
    """Return the file names of the B-scans, those of the other images, and the tags."""
    root = ElementTree.fromstring(stream.read().decode("utf-8-sig", "replace"))
    bscan_names: list[str] = []
    other_names: list[str] = []
    volumes: list[VolumeKey] = []
    image_volumes = {
        image: _create_volume_key(series.findtext("Laterality") or "", study_index, series_index)
        for study_index, study in enumerate([*root.iter("Study")] or [root])
        for series_index, series in enumerate(study.iter("Series"))
        for image in series.iter("Image")
    }
    for image in root.iter("Image"):
        name = PureWindowsPath(image.findtext("ImageData/ExamURL") or "").name
        if name in ("", ".."):
            continue
        if image.findtext("ImageType/Type") == "OCT":
            bscan_names.append(name)
            volumes.append(image_volumes.get(image, VolumeKey(None, None)))
        else:
            other_names.append(name)
    tags = _get_only_patient([_read_xml_patient(patient) for patient in root.iter("Patient")])
    return bscan_names, other_names, tags.with_volumes(volumes)


def _read_xml_patient(patient: ElementTree.Element) -> Tags:
    date = [patient.findtext(f"Birthdate/Date/{unit}") or "" for unit in ("Year", "Month", "Day")]
    return _create_tags(
        patient.findtext("PatientID") or _format_heyex_id(patient.findtext("ID")),
        f"{patient.findtext('LastName', '')} {patient.findtext('FirstNames', '')}",
        _format_date([*map(int, date)]) if all(map(str.isdecimal, date)) else "",
    )


def _parse_e2e(stream: BinaryIO) -> tuple[list[np.ndarray], Tags]:
    """Return every B-scan as uint8 (height, width), and the tags."""
    path = _get_stream_path(stream)
    try:
        from eyepy.io import HeE2eReader
    except ModuleNotFoundError:
        raise UnreadableImageError("E2E files need eyepy: pip install eyepy") from None
    logging.getLogger("eyepy").setLevel(logging.CRITICAL)
    bscans: list[np.ndarray] = []
    volumes: list[VolumeKey] = []
    patients: list[Tags] = []
    with HeE2eReader(path) as reader:  # eyepy's `folders` are the file's records, by type
        for series in reader.series:
            image_records = [
                record
                for _, series_slice in sorted(series.slices.items())
                for record in series_slice.folders.get(_E2E_IMAGE_RECORD, ())
            ]
            check_image_limits(frame_count=len(bscans) + len(image_records) or 1)
            series_bscans = [
                _convert_to_display_scale(record.data.data, unscanned_threshold=1.99)
                for record in image_records
                if record.data.type == _E2E_BSCAN_IMAGE_TYPE
            ]
            eyes = [
                record.data.laterality.name
                for record in series.folders.get(_E2E_LATERALITY_RECORD, ())
                if series_bscans
            ]
            volume = _create_volume_key(" ".join(eyes), series.study.id, series.id)
            volumes += [volume] * len(series_bscans)
            bscans += series_bscans
        for patient in reader.patients:
            if records := patient.folders.get(_E2E_PATIENT_RECORD):
                record = records[0].data
                birth_date = f"E2E {record.birthdate}" if record.birthdate else ""
                name = f"{record.surname} {record.firstname}"
                patients.append(_create_tags(record.patient_id, name, birth_date))
            else:
                patients.append(_create_tags(""))
    if not bscans:
        raise UnreadableImageError(
            "no B-scan was found in it. It may be damaged, or hold photographs"
        )
    return bscans, _get_only_patient(patients).with_volumes(volumes)


def _parse_fda(stream: BinaryIO) -> tuple[list[tuple[int, int]], tuple[int, int], Tags]:
    """Return each frame's (offset, length) in bytes, the frames' (width, height), and the tags."""
    chunk_offsets = _index_fda_chunks(stream)
    if b"@IMG_JPEG" not in chunk_offsets:
        raise UnreadableImageError(
            "it holds no B-scans of a supported format. Export it as DICOM or image files"
        )
    offset = chunk_offsets[b"@IMG_JPEG"]
    width, height, frame_count = struct.unpack("<9x3I4x", read_byte_range(stream, offset, 25))
    check_image_limits((width, height), frame_count)
    offset += 25
    byte_ranges = []
    for _ in range(frame_count):
        (length,) = struct.unpack("<I", read_byte_range(stream, offset, 4))
        byte_ranges.append((offset + 4, length))
        offset += 4 + length
    laterality = ""
    if capture_offset := chunk_offsets.get(b"@CAPTURE_INFO_02"):
        laterality = {0: "R", 1: "L"}.get(read_byte_range(stream, capture_offset, 1)[0], "")
    tags = replace(_read_fda_patient(stream, chunk_offsets), eye=parse_eye(laterality))
    return byte_ranges, (width, height), tags


def _index_fda_chunks(stream: BinaryIO) -> dict[bytes, int]:
    """Return the offset of each chunk's data, by name. An empty name ends the chunk sequence."""
    chunk_offsets = {}
    offset = 15  # the length of the file header
    for _ in range(_MAX_FDA_CHUNKS):
        if not (name_length := read_byte_range(stream, offset, 1)[0]):
            break
        chunk_header = read_byte_range(stream, offset + 1, name_length + 4)
        name, length = struct.unpack(f"<{name_length}sI", chunk_header)
        chunk_offsets[name] = offset + name_length + 5
        offset = chunk_offsets[name] + length
    return chunk_offsets


def _read_fda_patient(stream: BinaryIO, chunk_offsets: dict[bytes, int]) -> Tags:
    if offset := chunk_offsets.get(b"@PATIENT_INFO_02"):
        patient_id, given_name, surname, *date = struct.unpack(
            "<32s32s32s9x3H", read_byte_range(stream, offset, 111)
        )
        birth_date = _format_date(date) if all(date) else ""
        name = f"{_decode_c_string(surname)} {_decode_c_string(given_name)}"
        return _create_tags(_decode_c_string(patient_id), name, birth_date)
    if b"@PATIENT_INFO_03" in chunk_offsets:
        reason = "newer Topcon software scrambles the patient record (@PATIENT_INFO_03)"
    else:
        reason = "the Topcon file has no patient record (@PATIENT_INFO_02)"
    return Tags(missing_patient_reason=reason, is_bscan=True)


def _convert_to_display_scale(power: np.ndarray, unscanned_threshold: float) -> np.ndarray:
    """Convert linear power to uint8 on the logarithmic scale of Heidelberg's viewer.

    Args:
        power: Shape (height, width). If at least half of the values exceed 1, another program
            has already converted them, and they are only rounded.
        unscanned_threshold: Values from this one upwards mark unscanned pixels, and become black.
    """
    check_image_limits(power.shape)
    power = np.where((power > 0) & (power < unscanned_threshold), power, 0)
    if (power > 1).mean() < 0.5:
        power = (np.log(power + 2.44e-4) + 8.3) / 8.285 * 255
    return np.rint(power.clip(0, 255)).astype(np.uint8)


def _create_tags(patient_id: str, name: str = "", birth_date: str = "") -> Tags:
    return Tags(
        patient=patient_id.strip() or None,
        name=name.strip() or None,
        birth_date=birth_date or None,
        is_bscan=True,
    )


def _get_only_patient(patients: Sequence[Tags]) -> Tags:
    if len(patients) > 1:
        raise UnreadableImageError("it holds several patients. Export each one separately")
    return patients[0] if patients else _create_tags("")


def _create_volume_key(laterality: str, study_id: int, series_id: int) -> VolumeKey:
    """Series of unknown laterality may show different eyes, so each is a separate volume."""
    eye = parse_eye(laterality)
    return VolumeKey(eye, str(study_id) if eye else f"{study_id} {series_id}")


def _format_date(year_month_day: Sequence[int]) -> str:
    return "{:04}{:02}{:02}".format(*year_month_day)


def _format_heyex_id(database_id: int | str | None) -> str:
    """Format the HEYEX database's internal id, the fallback if no patient id was entered."""
    return f"HEYEX {database_id}" if database_id else ""


def _decode_c_string(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode("latin-1")


def _get_stream_path(stream: BinaryIO) -> Path:
    if not hasattr(stream, "name"):
        raise UnreadableImageError("this format is read only from disk. Use `fewsight predict`")
    return Path(stream.name)
