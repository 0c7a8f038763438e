"""Synthetic OCT datasets for ordinal, multilabel and volume-level tasks."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from fewsight.data.phantoms.lesions import LESIONS
from fewsight.data.phantoms.oct import TARGET_SCANNER, render_bscan
from fewsight.data.phantoms.retina import sample_healthy_retina

SEVERITY_BY_GRADE = {"0": 0.0, "1": 0.3, "2": 0.65, "3": 1.0}  # of the oedema
FINDINGS = ("DME", "DRUSEN")
DEFAULT_FRAME_COUNT = 8
POSITIVE_FRAME_COUNT = 2


class _RenderedPatient(NamedTuple):
    class_directory: str
    frames: list[np.ndarray]
    sheet_cells: list[str]


class _TaskSet(NamedTuple):
    stratum_count: int
    default_patients_per_stratum: int
    render_patient: Callable[..., _RenderedPatient]


def _render_frame(rng: Generator, **severities: float) -> np.ndarray:
    retina = sample_healthy_retina(rng)
    positions = rng.permutation([-0.3, 0.3])
    for position, (lesion, severity) in zip(positions, severities.items(), strict=False):
        if severity:
            LESIONS[lesion](retina, rng, position, severity, 0.5)
    retina.smooth_inner_retina()
    return render_bscan(retina, TARGET_SCANNER, rng)[0]


def _render_ordinal_patient(rng: Generator, stratum_index: int) -> _RenderedPatient:
    grade, severity = [*SEVERITY_BY_GRADE.items()][stratum_index]
    return _RenderedPatient(grade, [_render_frame(rng, DME=severity * rng.uniform(0.85, 1))], [])


def _render_multilabel_patient(rng: Generator, stratum_index: int) -> _RenderedPatient:
    """Render the findings in the bits of `stratum_index`. One cell in ten is left empty."""
    targets = {name: stratum_index >> bit & 1 for bit, name in enumerate(FINDINGS)}
    cells = [str(target) for target in targets.values()]
    if rng.random() < 0.2:
        cells[rng.integers(len(cells))] = ""
    severities = {name: target * rng.uniform(0.6, 1) for name, target in targets.items()}
    return _RenderedPatient("", [_render_frame(rng, **severities)], cells)


def _render_volume_patient(
    rng: Generator, stratum_index: int, frames: int = DEFAULT_FRAME_COUNT
) -> _RenderedPatient:
    start = rng.integers(frames - POSITIVE_FRAME_COUNT + 1)
    images = []
    for index in range(frames):
        severity = rng.uniform(0.7, 1)  # sampled for negative frames too, to fix the random stream
        is_positive = stratum_index and start <= index < start + POSITIVE_FRAME_COUNT
        images.append(_render_frame(rng, DME=severity if is_positive else 0))
    return _RenderedPatient(("NORMAL", "DME")[stratum_index], images, [])


TASK_SETS = {
    "grades": _TaskSet(len(SEVERITY_BY_GRADE), 15, _render_ordinal_patient),
    "findings": _TaskSet(2 ** len(FINDINGS), 15, _render_multilabel_patient),
    "volumes": _TaskSet(2, 12, _render_volume_patient),
}


def write_patients(
    image_directory: Path, name: str, seed: int, patients_per_stratum: int | None, **options: int
) -> Iterator[list[str]]:
    """Write one TIFF file per patient, and yield its row of the label sheet.

    Args:
        image_directory: The output directory.
        name: A key of `TASK_SETS`.
        seed: The random seed.
        patients_per_stratum: If None, the dataset's default.
        **options: Passed to the dataset's renderer.
    """
    stratum_count, default_count, render_patient = TASK_SETS[name]
    for index in range(stratum_count * (patients_per_stratum or default_count)):
        rng = np.random.default_rng([seed, index])
        patient = render_patient(rng, index % stratum_count, **options)
        first_frame, *other_frames = map(Image.fromarray, patient.frames)
        path = image_directory / patient.class_directory / f"scan-p{index + 1:04d}-1.tif"
        path.parent.mkdir(exist_ok=True)
        first_frame.save(path, save_all=True, append_images=other_frames)
        yield [path.name, *patient.sheet_cells]
