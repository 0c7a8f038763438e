"""A session that replays CUDA graphs: one launch per batch, in place of a thousand.

Every CUDA call of every such session runs on one thread, for two reasons. ONNX Runtime keeps a
captured graph per thread. It also captures in CUDA's global mode, in which an allocation or a
synchronization on any other thread fails, as when a server loads one model while it runs another.
"""

import math
import mmap
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread

import numpy as np
import onnxruntime as ort

from fewsight.errors import FewsightError
from fewsight.inference.metadata import INPUT_NAME
from fewsight.inference.session import MODEL_ERRORS, open_session, pin_host_memory

# Captured in this order, so that no buffer has to grow after a graph has recorded its address.
PADDED_BATCH_SIZES = (32, 16, 4, 1)
TOLERANCE = 0.02  # absolute and relative, between a replay and a plain run of the same batch
# The other outputs depend on an argmax, so rounding may change a few of their values.
CONTINUOUS_OUTPUT_NAMES = ("probabilities", "unfamiliarity")
MIN_MATCHING_PROPORTION = 0.9

# `SimpleQueue.put` is reentrant, so a finalizer may call it. `Executor.submit` could deadlock.
_tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
_start_lock = Lock()


class CudaGraphSession:
    """A thread-safe replacement for an `InferenceSession`. Until `capture_graphs`, runs are plain.

    Args:
        model_path: An ONNX file.
        device: "cuda", or "cpu" to pad and bind in the same way with no graph or pinned memory.
    """

    def __init__(self, model_path: Path, device: str = "cuda") -> None:
        self._state = state = _DeviceState(model_path, device)
        weakref.finalize(self, _tasks.put, state.release).atexit = False
        _call_on_device_thread(state.open_plain_session)

    def get_modelmeta(self) -> ort.ModelMetadata:
        """Return the file's metadata."""
        return self._state.plain_session.get_modelmeta()

    def get_providers(self) -> Sequence[str]:
        """Return the execution providers, with the one in use first."""
        return self._state.plain_session.get_providers()

    def capture_graphs(
        self, image_size: int, output_names: Sequence[str], batch_sizes: Sequence[int]
    ) -> None:
        """Capture one graph per batch size, and compare each with a plain run.

        Args:
            image_size: The input's height and width.
            output_names: The outputs to bind. If batches are padded, each has a leading batch axis.
            batch_sizes: In descending order. A smaller batch is padded to the next of these.

        Raises:
            FewsightError: If a graph cannot be captured, or differs from the plain run.
        """
        state = self._state
        try:
            # Separate tasks, so that other models' batches can run between them.
            _call_on_device_thread(
                lambda: state.open_graph_session((batch_sizes[0], image_size, image_size, 3))
            )
            for batch_size in batch_sizes:
                _call_on_device_thread(partial(state.capture_graph, batch_size, output_names))
            _call_on_device_thread(state.verify_graphs)
        except (FewsightError, *MODEL_ERRORS, RuntimeError) as error:
            raise FewsightError(
                f"{state.model_path} cannot run with CUDA graphs. Use --device cuda.\n"
                f"{error.__cause__ or error}"
            ) from error

    def run(self, output_names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Return new arrays with the outputs for `feed`. A run that no graph covers is plain."""
        return _call_on_device_thread(lambda: self._state.run(output_names, feed))


@dataclass(frozen=True)
class _CapturedGraph:
    """The device buffers of one batch size. A replay uses the addresses seen at capture."""

    images: ort.OrtValue
    output_names: Sequence[str]
    binding: ort.IOBinding  # owns the output buffers
    run_options: ort.RunOptions


class _DeviceState:
    """The objects that hold device memory. Only the device thread calls its methods."""

    plain_session: ort.InferenceSession
    _graph_session: ort.InferenceSession
    _host_images: np.ndarray  # pinned, uint8 (largest batch, size, size, 3)

    def __init__(self, model_path: Path, device: str) -> None:
        self.model_path = model_path
        self._device = device
        self._graphs: dict[int, _CapturedGraph] = {}  # by batch size
        self._cleanup = ExitStack()

    def open_plain_session(self) -> None:
        self.plain_session = open_session(self.model_path, self._device)

    def open_graph_session(self, max_shape: tuple[int, ...]) -> None:
        self._graph_session = open_session(self.model_path, self._device, captures_graphs=True)
        pages = mmap.mmap(-1, math.prod(max_shape))  # whole pages, since pages are what is pinned
        self._host_images = np.frombuffer(pages, np.uint8).reshape(max_shape)
        if self._device == "cuda":
            self._cleanup.enter_context(pin_host_memory(self._host_images))

    def capture_graph(self, batch_size: int, output_names: Sequence[str]) -> None:
        batch = self._host_images[:batch_size]
        binding = self._graph_session.io_binding()
        images = self._allocate_like(batch)
        binding.bind_ortvalue_input(INPUT_NAME, images)
        examples = self.plain_session.run(list(output_names), {INPUT_NAME: batch})
        for name, example in zip(output_names, examples, strict=True):
            binding.bind_ortvalue_output(name, self._allocate_like(example))
        run_options = ort.RunOptions()
        run_options.add_run_config_entry("gpu_graph_id", str(batch_size))
        self._graphs[batch_size] = _CapturedGraph(images, output_names, binding, run_options)
        self._replay_graph(batch_size)  # ONNX Runtime warms up and captures within the first run

    def verify_graphs(self) -> None:
        """Replay the graphs on new images after the last capture, as they share their memory."""
        rng = np.random.default_rng(0)
        is_close: dict[str, list[np.ndarray]] = defaultdict(list)
        for batch_size, graph in 2 * [*self._graphs.items()]:
            batch = self._host_images[:batch_size]
            batch[:] = rng.integers(0, 256, (batch_size, batch.shape[1], 1, 3), np.uint8)
            batch >>= rng.integers(0, 3, (batch_size, 1, 1, 3), np.uint8)  # a different colour each
            actual = self._replay_graph(batch_size)
            expected = self.plain_session.run(list(graph.output_names), {INPUT_NAME: batch})
            for name, values in zip(graph.output_names, expected, strict=True):
                is_close[name].append(np.isclose(actual[name], values, TOLERANCE, TOLERANCE))
        for name, results in is_close.items():
            proportion = np.concatenate(results, axis=None).mean()
            if proportion < (1 if name in CONTINUOUS_OUTPUT_NAMES else MIN_MATCHING_PROPORTION):
                raise FewsightError(
                    f'Only {proportion:.1%} of the values of "{name}" are within {TOLERANCE} of '
                    "those of a plain run."
                )

    def run(self, output_names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        images = feed[INPUT_NAME]
        image_count = len(images)
        batch_size = min((size for size in self._graphs if size >= image_count), default=0)
        if not (
            batch_size
            and len(feed) == 1
            and set(output_names) <= set(self._graphs[batch_size].output_names)
            # Assignment would broadcast or cast an input that the plain session rejects.
            and (images.dtype, images.shape[1:]) == (np.uint8, self._host_images.shape[1:])
        ):
            return list(self.plain_session.run(list(output_names), feed))
        self._host_images[:image_count] = images  # earlier images remain as the padding
        outputs = self._replay_graph(batch_size)
        row_count = image_count if image_count < batch_size else None
        return [outputs[name][:row_count] for name in output_names]

    def release(self) -> None:
        self._cleanup.close()
        vars(self).clear()

    def _allocate_like(self, array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, self._device)

    def _replay_graph(self, batch_size: int) -> dict[str, np.ndarray]:
        graph = self._graphs[batch_size]
        graph.images.update_inplace(self._host_images[:batch_size])
        self._graph_session.run_with_iobinding(graph.binding, graph.run_options)
        return dict(zip(graph.output_names, graph.binding.copy_outputs_to_cpu(), strict=True))


def _run_tasks() -> None:
    while True:
        _tasks.get()()


_device_thread = Thread(target=_run_tasks, name="cuda-graphs", daemon=True)


def _call_on_device_thread[T](function: Callable[[], T]) -> T:
    future: Future[T] = Future()

    def run_task() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # their locals can hold device memory
            future.set_exception(error)

    with _start_lock:
        if not _device_thread.is_alive():
            _device_thread.start()
    _tasks.put(run_task)
    return future.result()
