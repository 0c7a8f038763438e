"""Batch prediction of files and directories to CSV, continuing past unreadable files."""

import logging
import os
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from fewsight.console import track_progress
from fewsight.errors import FewsightError
from fewsight.files import get_excel_bom, write_rows
from fewsight.imaging.preprocessing import preprocess_image
from fewsight.inference.frames import SourceImage, read_frame, read_group
from fewsight.inference.grading import UNGRADABLE, format_exclusions
from fewsight.inference.overlay import OverlayWriter, draw_overlay
from fewsight.inference.predictor import Predictor, handle_read_errors
from fewsight.inference.results import Prediction, get_csv_columns
from fewsight.inference.sources import InputGroup, InputItem, group_inputs, list_input_files

logger = logging.getLogger(__name__)

REFERENCE_IMAGE_COUNT = 16
REFERENCE_TOLERANCE = 0.05  # in probability; the same as export allows for quantization


@dataclass(eq=False)
class _GroupRows:
    group: InputGroup
    rows: list[list[object]] = field(default_factory=list)
    is_complete: bool = False  # whether every frame was decoded
    expected_count: int = 0  # predictions so far; only the group's decoder writes it
    received_count: int = 0


def write_prediction_csv(
    predictor: Predictor,
    paths: Sequence[Path],
    output: TextIO | Path,
    heatmap_directory: Path | None = None,
    reference_predictor: Predictor | None = None,
) -> None:
    """Write the rows of each image, volume or case as soon as they are ready.

    Args:
        predictor: The model.
        paths: Image files and directories.
        output: A stream, or a file that is resumed if an earlier call wrote it.
        heatmap_directory: If given, overlays are saved there and listed in a `heatmap` column.
        reference_predictor: The same model on another device, to compare on the first images.

    Raises:
        FewsightError: If the file `output` cannot be resumed. Also after the last row, if any path
            could not be read.
    """
    logger.info(predictor.describe_model())
    job = _BatchJob(predictor, paths, heatmap_directory)
    if reference_predictor:
        _log_provider_agreement(predictor, reference_predictor, job.items)
    if isinstance(output, Path):
        job.write_file(output)
    else:
        job.write_stream(output)
    job.log_summary()
    if job.failure_count:
        raise FewsightError(f"{job.failure_count:,} of the paths could not be read; see above.")


class _BatchJob:
    """The inputs and counters of one run."""

    def __init__(
        self, predictor: Predictor, paths: Sequence[Path], heatmap_directory: Path | None
    ) -> None:
        self._predictor = predictor
        self._metadata = metadata = predictor.metadata
        self._heatmap_directory = heatmap_directory
        self._header = get_csv_columns(metadata)
        if heatmap_directory:
            self._header.append("heatmap")
        self._row_counts: Counter[str] = Counter()
        self._messages: list[str] = []
        self.failure_count = 0
        self.items: list[InputItem] = []
        for path in paths:
            try:
                self.items += list_input_files(path)
            except (FewsightError, OSError) as error:
                self._record_failure(error)
        self._groups = list(group_inputs(self.items, metadata.grouping, metadata.classes))

    def write_stream(self, stream: TextIO) -> None:
        """Predict every group, and write the CSV to `stream`."""
        if _is_empty_file(stream):  # Excel may open a file, but a pipe's reader expects no BOM
            stream.write(get_excel_bom([*self._header, *(item.name for item in self.items)]))
        write_rows(stream, [self._header])
        # On a terminal, the rows show the progress.
        groups = self._groups if stream.isatty() else track_progress(self._groups, "Predicting")
        for result in self._predict_rows(groups):
            write_rows(stream, result.rows)
        stream.flush()

    def write_file(self, path: Path) -> None:
        """Predict the groups that the CSV at `path` lacks, and add their rows."""
        from fewsight.batch.resumable_csv import open_resumable_csv  # filelock is slow to import

        with open_resumable_csv(
            path, self._header, self._groups, self._metadata.model_id, self._heatmap_directory
        ) as output:
            for row in output.iter_reused_rows():
                self._count_row(row["label"] == UNGRADABLE, row["unfamiliar"] == "True")
            if reused_count := self._row_counts.total():
                logger.info("Resuming %s. Rows already written: %s.", path, f"{reused_count:,}")
            for result in self._predict_rows(track_progress(output.pending_groups, "Predicting")):
                output.append_rows(result.group, result.rows, result.is_complete)

    def log_summary(self) -> None:
        """Log each volume's result and each exclusion, and then the totals."""
        for message in self._messages:
            logger.info(message)
        grouping = self._metadata.grouping
        plural_noun = f"{grouping.case_noun}s"
        summary = f"{plural_noun.capitalize()} predicted: {self._row_counts.total():,}"
        if grouping.is_pooled:
            summary += f", from {len(self.items):,} files"
        summary += "."
        if self._heatmap_directory:
            summary += f" Heat maps are in {self._heatmap_directory}."
        logger.info(summary)
        if ungradable_count := self._row_counts["ungradable"]:
            logger.info("Ungradable %s: %s.", plural_noun, f"{ungradable_count:,}")
        if ood_count := self._row_counts["ood"]:
            logger.warning(
                "Out-of-distribution %s: %s. Do not rely on their labels.",
                plural_noun,
                f"{ood_count:,}",
            )

    def _record_failure(self, error: Exception) -> None:
        self.failure_count += 1
        logger.warning("skipped: %s", error)

    def _count_row(self, is_ungradable: bool, is_ood: bool) -> None:
        self._row_counts["ungradable" if is_ungradable else "ood" if is_ood else "usable"] += 1

    def _predict_rows(self, groups: Iterable[InputGroup]) -> Iterator[_GroupRows]:
        writer = OverlayWriter(self._heatmap_directory) if self._heatmap_directory else None
        for result, pairs in groupby(self._pair_with_groups(groups), lambda pair: pair[0]):
            predictions = [prediction for _, prediction in pairs]
            for prediction in predictions:
                cells = prediction.format_csv_cells()
                if writer:
                    cells.append(self._save_overlays(prediction, result, writer))
                result.rows.append(cells)
                self._count_row(bool(prediction.ungradable), prediction.unfamiliar)
            if volume := predictions[0].volume:
                self._messages.append(f"{volume.name}: {volume.summary}.")
            else:
                self._messages += _describe_exclusions(predictions[0])
            yield result

    def _pair_with_groups(
        self, groups: Iterable[InputGroup]
    ) -> Iterator[tuple[_GroupRows, Prediction]]:
        """Rely on one prediction per decoded frame or, from a case model, per complete case."""
        is_pooled = self._metadata.grouping.is_pooled
        pending: deque[_GroupRows] = deque()  # in input order; decoding may be in any order

        def read_and_count(result: _GroupRows) -> Iterator[SourceImage]:
            for image in read_group(result.group, self._metadata.reading):
                if not is_pooled:
                    result.expected_count += 1
                yield image
            result.is_complete = True
            if is_pooled:
                result.expected_count = 1

        def iter_cases() -> Iterator[tuple[str, Iterator[SourceImage]]]:
            for group in groups:
                pending.append(result := _GroupRows(group))
                yield group.name, read_and_count(result)

        for prediction in self._predictor.predict_cases(iter_cases(), self._record_failure):
            while pending[0].received_count == pending[0].expected_count:
                pending.popleft()
            pending[0].received_count += 1
            yield pending[0], prediction

    def _save_overlays(
        self, prediction: Prediction, result: _GroupRows, writer: OverlayWriter
    ) -> str:
        """Return the `heatmap` cell. The image is decoded again, since a volume's are not kept."""
        if prediction.ungradable:  # no label, so no evidence to draw
            return ""
        group = result.group
        with handle_read_errors(self._record_failure):
            image = read_frame(group, prediction.origin, self._metadata.reading)
            relative_path = _get_relative_path(prediction.evidence or prediction.path, group.items)
            heatmaps = prediction.heatmaps or {"": prediction.heatmap}
            return ";".join(
                str(writer.save_overlay(draw_overlay(image, heatmap), relative_path, finding))
                for finding, heatmap in heatmaps.items()
            )
        result.is_complete = False
        return ""


def _describe_exclusions(prediction: Prediction) -> list[str]:
    """Return at most one line, for a case or a single image."""
    clauses = []
    if prediction.ungradable:
        clauses.append(f"ungradable: {prediction.ungradable}")
    if prediction.exclusions and list(prediction.left_out) != [prediction.path]:
        clauses.append(f"excluded: {format_exclusions(prediction.exclusions)}")
    return [f"{prediction.path}: {'; '.join(clauses)}."] if clauses else []


def _log_provider_agreement(
    predictor: Predictor, reference: Predictor, items: Sequence[InputItem]
) -> None:
    """Run both predictors on the first images of `items`, and log how far they differ."""

    def iter_pixels() -> Iterator[np.ndarray]:
        for item in items:
            with suppress(FewsightError):  # reported later, when the item is predicted
                for frame in item.read_frames(predictor.metadata.reading):
                    yield preprocess_image(frame.image, predictor.metadata.preprocessing)

    batch = list(islice(iter_pixels(), REFERENCE_IMAGE_COUNT))
    if not batch:
        logger.info("There is no image to check against %s.", reference.provider)
        return
    actual = predictor.run_graph(np.stack(batch))
    expected = reference.run_graph(np.stack(batch))
    max_difference = np.abs(actual["probabilities"] - expected["probabilities"]).max()
    match_count = (actual["label"] == expected["label"]).reshape(len(batch), -1).all(axis=1).sum()
    is_within_tolerance = max_difference <= REFERENCE_TOLERANCE
    verdict = "agrees" if is_within_tolerance else "DISAGREES"
    logger.log(
        logging.INFO if is_within_tolerance else logging.WARNING,
        f"{predictor.provider} {verdict} with {reference.provider}: {match_count} of the first "
        f"{len(batch)} labels are the same, and probabilities differ by up to "
        f"{max_difference:.4f}.",
    )


def _is_empty_file(stream: TextIO) -> bool:
    with suppress(OSError):
        status = os.fstat(stream.fileno())
        return stat.S_ISREG(status.st_mode) and not status.st_size
    return False


def _get_relative_path(frame_name: str, items: Sequence[InputItem]) -> Path:
    """Return `frame_name` relative to the input directory."""
    candidates = (item for item in items if frame_name.startswith(item.name))
    item = max(candidates, key=lambda candidate: len(candidate.name))
    return Path(item.relative_path + frame_name.removeprefix(item.name))
