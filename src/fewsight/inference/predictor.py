"""`Predictor`, which runs an exported ONNX model on files and arrays."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fewsight.cpu_limits import count_usable_cpus
from fewsight.errors import FewsightError
from fewsight.files import compute_file_digest
from fewsight.imaging.multiframe import NotAnImageError
from fewsight.inference.cases import CaseAccumulator, run_frame
from fewsight.inference.checksum import CHECKSUM_KEY, verify_checksum
from fewsight.inference.cuda_graphs import PADDED_BATCH_SIZES, CudaGraphSession
from fewsight.inference.frames import SourceImage, SourceImages, read_group
from fewsight.inference.inputs import ModelInput
from fewsight.inference.metadata import INPUT_NAME, METADATA_KEY, OUTPUT_NAMES, ModelMetadata
from fewsight.inference.prefetch import prefetch_cases
from fewsight.inference.results import FramePrediction, GraphOutputs, Prediction
from fewsight.inference.session import CUDA_GRAPHS_DEVICE, CUDA_PROVIDER, MODEL_ERRORS, open_session
from fewsight.inference.sources import InputGroup, InputSource, group_inputs, iter_input_items
from fewsight.inference.volumes import grade_frames

logger = logging.getLogger(__name__)

MAX_WORKERS = 4
MAX_CPU_BATCH_SIZE = 4
MAX_CPU_BATCH_PIXELS = 896**2  # a larger batch overflows a CPU's cache
MAX_DECODERS = 16  # each holds one full-size image
ErrorHandler = Callable[[FewsightError], None]


@dataclass
class _PendingCase:
    """An image, volume or case whose frames are being decoded or are in the model."""

    name: str
    is_complete: bool = False  # whether every frame was decoded


@dataclass(frozen=True)
class _QueuedFrame:
    case: _PendingCase
    image: ModelInput
    is_last: bool  # of its case


class Predictor:
    """Runs a model.onnx, or a `models:/` URI of the project in the working directory."""

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        *,
        bulk: bool = False,
        patient_pattern: str | None = None,
        patient_folders: bool = False,
    ) -> None:
        """Load a model.

        Args:
            model: A file or a `models:/` URI.
            device: "auto", "cpu", "cuda", or "cuda-graphs" to replay captured CUDA graphs.
            bulk: Give each CPU its own batch: more images per second, but each takes longer.
            patient_pattern: For a model of eyes or patients, a regular expression whose first
                group is the patient in each path.
            patient_folders: For such a model, whether each directory is one patient.
        """
        model_path = resolve_model_path(model)
        worker_count = min(MAX_WORKERS, count_usable_cpus()) if bulk else 1
        self._session = self._open_session(model_path, device, worker_count)
        onnx_metadata = self._session.get_modelmeta().custom_metadata_map
        if CHECKSUM_KEY in onnx_metadata:
            verify_checksum(model_path)
        metadata = _parse_metadata(onnx_metadata, model_path)
        grouping = metadata.grouping.override_patients(patient_pattern, patient_folders)
        # A file from before format 4 stores no id.
        self.model_id = metadata.model_id or compute_file_digest(model_path)
        self.metadata = replace(metadata, grouping=grouping, model_id=self.model_id)
        self.provider: str = self._session.get_providers()[0]
        is_cuda = self.provider == CUDA_PROVIDER
        cpu_batch_size = MAX_CPU_BATCH_PIXELS // metadata.preprocessing.size**2
        self.batch_size = 32 if is_cuda else min(max(cpu_batch_size, 1), MAX_CPU_BATCH_SIZE)
        self.worker_count = 1 if is_cuda else worker_count  # batches that run concurrently
        # On a CPU, the model needs the cores, and one decoder keeps up with it.
        self.decoder_count = min(MAX_DECODERS, count_usable_cpus()) if is_cuda else 1
        if CHECKSUM_KEY not in onnx_metadata and not self._is_graph_consistent():
            raise FewsightError(
                f"{model_path} has fewsight metadata, but its graph does not match the metadata. "
                "Give the model.onnx in a study's results directory."
            )
        if device == CUDA_GRAPHS_DEVICE:
            image_size = metadata.preprocessing.size
            if grouping.is_pooled:  # padding would be pooled with the frame
                self._session.capture_graphs(image_size, [*OUTPUT_NAMES, "pool"], [1])
            else:
                self._session.capture_graphs(image_size, OUTPUT_NAMES, PADDED_BATCH_SIZES)

    def describe_model(self) -> str:
        """Return one log line with the study's name and the execution provider."""
        synthetic = ", trained on synthetic images," if self.metadata.synthetic else ""
        return (
            f'Model "{self.metadata.study}"{synthetic} runs on {self.provider}. Research use only.'
        )

    def predict(self, paths_or_arrays: InputSource | Iterable[InputSource]) -> list[Prediction]:
        """Classify files, directories, arrays and PIL images.

        Args:
            paths_or_arrays: One input or several. An array is greyscale, or RGB with channels last,
                and may have a leading frame axis.

        Returns:
            One prediction per frame in input order, or one per case from a case model.

        Raises:
            FewsightError: If an input cannot be read, or the inputs' patients are ambiguous.
        """
        grouping = self.metadata.grouping
        groups = group_inputs(
            iter_input_items(paths_or_arrays, grouping.is_pooled), grouping, self.metadata.classes
        )
        predictions = list(self.predict_groups(groups))
        if not grouping.is_pooled:  # grouping reorders the files of a DICOM series
            predictions.sort(key=lambda prediction: prediction.origin.input_index)
        return predictions

    def predict_groups(
        self, groups: Iterable[InputGroup], on_error: ErrorHandler | None = None
    ) -> Iterator[Prediction]:
        """Decode `groups` and stream their predictions, as `predict_cases` does."""
        return self.predict_cases(
            ((group.name, read_group(group, self.metadata.reading)) for group in groups), on_error
        )

    def predict_cases(
        self, cases: Iterable[tuple[str, SourceImages]], on_error: ErrorHandler | None = None
    ) -> Iterator[Prediction]:
        """Stream predictions, decoding a little ahead of the model.

        Args:
            cases: Each case's name and images. A per-image model treats them as one volume if
                they are frames of a file or series, and otherwise predicts each on its own.
                On a GPU, the images of several cases are iterated at once, on other threads.
            on_error: Receives the error of each unreadable case, after which prediction continues.
                If None, the error is raised.
        """
        outputs = self._run_frames(self._queue_frames(cases, on_error))
        if self.metadata.grouping.is_pooled:
            return self._collect_cases(outputs)
        return self._collect_images(outputs)

    def predict_batch(self, batch: Sequence[ModelInput]) -> list[FramePrediction]:
        """Return each frame's own prediction, for `volumes.grade_frames`."""
        return [
            FramePrediction.from_output(image, self.metadata, output)
            for image, output in zip(batch, self._run_batch(batch), strict=True)
        ]

    def run_graph(self, batch: np.ndarray) -> GraphOutputs:
        """Return the graph's outputs for a uint8 (batch, size, size, 3) array, without pooling."""
        chunk_size = 1 if self.metadata.grouping.is_pooled else self.batch_size
        chunks = np.split(batch, range(chunk_size, len(batch), chunk_size))
        outputs = (self._session.run(list(OUTPUT_NAMES), {INPUT_NAME: chunk}) for chunk in chunks)
        return dict(zip(OUTPUT_NAMES, map(np.concatenate, zip(*outputs, strict=True)), strict=True))

    def _open_session(self, model_path: Path, device: str, worker_count: int) -> Any:
        if device == CUDA_GRAPHS_DEVICE:
            return CudaGraphSession(model_path)
        return open_session(model_path, device, worker_count)

    def _is_graph_consistent(self) -> bool:
        """Return whether the graph's outputs match the metadata, for a file with no checksum."""
        image_size = self.metadata.preprocessing.size
        class_count = len(self.metadata.classes)
        try:
            outputs = self.run_graph(np.full((1, image_size, image_size, 3), 128, np.uint8))
        except (*MODEL_ERRORS, ValueError):
            return False
        probabilities = outputs["probabilities"]
        label = outputs["label"]
        expected_shapes = {
            "probabilities": (1, class_count),
            "votes": (1, class_count),
            "label": (1, class_count) if self.metadata.findings else (1,),
            "unfamiliarity": (1,),
        }
        return (
            all(outputs[name].shape == shape for name, shape in expected_shapes.items())
            and outputs["heatmap"].ndim == label.ndim + 2
            and bool(np.isin(label, range(max(class_count, 2))).all())
            and bool(((probabilities >= 0) & (probabilities <= 1)).all())
        )

    def _queue_frames(
        self, cases: Iterable[tuple[str, SourceImages]], on_error: ErrorHandler | None
    ) -> Iterator[_QueuedFrame]:
        """Yield each frame after the next is decoded, which shows whether it is the last."""
        lazy_cases = ((name, self._preprocess_images(images)) for name, images in cases)
        for name, images in prefetch_cases(lazy_cases, self.decoder_count):
            case = _PendingCase(name)
            previous = None
            with handle_read_errors(on_error):
                for image in images:
                    if previous:
                        yield _QueuedFrame(case, previous, is_last=False)
                    previous = image
                case.is_complete = True
            if previous:
                yield _QueuedFrame(case, previous, is_last=True)

    def _preprocess_images(self, images: SourceImages) -> Iterator[ModelInput]:
        for entry in images:
            source = SourceImage(*entry)
            yield ModelInput.from_image(source.name, source.image, self.metadata, source.origin)

    def _run_frames(
        self, frames: Iterator[_QueuedFrame]
    ) -> Iterator[tuple[_QueuedFrame, GraphOutputs]]:
        """Run batches concurrently. At most one batch waits for a worker, which bounds memory."""
        in_flight: deque[tuple[Sequence[_QueuedFrame], Future[list[GraphOutputs]]]] = deque()
        with ThreadPoolExecutor(self.worker_count) as pool:
            for batch in batched(frames, self.batch_size, strict=False):
                images = [frame.image for frame in batch]
                in_flight.append((batch, pool.submit(self._run_batch, images)))
                if len(in_flight) > self.worker_count:
                    oldest, outputs = in_flight.popleft()
                    yield from zip(oldest, outputs.result(), strict=True)
            for oldest, outputs in in_flight:
                yield from zip(oldest, outputs.result(), strict=True)

    def _run_batch(self, batch: Sequence[ModelInput]) -> list[GraphOutputs]:
        if self.metadata.grouping.is_pooled:
            return [run_frame(self._session, image) for image in batch]
        outputs = self.run_graph(np.stack([image.pixels for image in batch]))
        return [
            {name: rows[index] for name, rows in outputs.items()} for index in range(len(batch))
        ]

    def _collect_images(
        self, outputs: Iterator[tuple[_QueuedFrame, GraphOutputs]]
    ) -> Iterator[Prediction]:
        frames = []
        for queued, output in outputs:
            frames.append(FramePrediction.from_output(queued.image, self.metadata, output))
            is_in_volume = queued.image.origin.volume_position.frame_count > 1
            if queued.is_last or not is_in_volume:
                is_complete = queued.case.is_complete or not is_in_volume
                yield from grade_frames(queued.case.name, frames, self.metadata, is_complete)
                frames = []

    def _collect_cases(
        self, outputs: Iterator[tuple[_QueuedFrame, GraphOutputs]]
    ) -> Iterator[Prediction]:
        accumulator = None
        for queued, output in outputs:
            accumulator = accumulator or CaseAccumulator(
                self._session, self.metadata, queued.case.name
            )
            accumulator.add_frame(queued.image, output)
            if queued.is_last:
                if queued.case.is_complete:  # a result from some images could miss the lesion
                    yield accumulator.predict()
                accumulator = None


@contextmanager
def handle_read_errors(on_error: ErrorHandler | None) -> Iterator[None]:
    """Log a file that is not an image, and pass any other `FewsightError` to `on_error` if set."""
    try:
        yield
    except NotAnImageError as error:
        logger.info("ignored: %s", error)
    except FewsightError as error:
        if not on_error:
            raise
        on_error(error)


def import_registry(uri: str) -> ModuleType:
    """Return the registry module, or in a light install raise `FewsightError` for `uri`."""
    try:
        from fewsight.tracking import registry
    except ModuleNotFoundError as error:
        raise FewsightError(
            f"{uri}: a registry URI needs the full install ({error.name} is missing). "
            "Give the path of a model.onnx instead."
        ) from error
    return registry


def resolve_model_path(model: str | Path) -> Path:
    """Return the local path of `model`, downloading it first if it is a `models:/` URI."""
    if str(model).startswith("models:/"):
        return import_registry(str(model)).download_model(str(model))
    if not Path(model).is_file():
        raise FewsightError(
            f"{model} is not a file. Give the model.onnx in a study's results directory."
        )
    return Path(model)


def _parse_metadata(onnx_metadata: dict[str, str], model_path: Path) -> ModelMetadata:
    try:
        return ModelMetadata.from_json(onnx_metadata[METADATA_KEY])
    except (KeyError, TypeError, ValueError) as error:
        raise FewsightError(
            f"{model_path} is an ONNX file but not a fewsight model: its metadata does not give "
            "the classes and preprocessing. Give the model.onnx in a study's results directory."
        ) from error
