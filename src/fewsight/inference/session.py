"""ONNX Runtime sessions, on CUDA only if a probe graph runs there."""

import ctypes
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from fewsight.cpu_limits import count_usable_cpus
from fewsight.errors import FewsightError

logger = logging.getLogger(__name__)

CUDA_GRAPHS_DEVICE = "cuda-graphs"
DEVICES = ("auto", "cpu", "cuda", CUDA_GRAPHS_DEVICE)
CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
MODEL_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.InvalidProtobuf,
    runtime.NoModel,
    runtime.NoSuchFile,
    runtime.NotImplemented,
    runtime.RuntimeException,
)
# One operator from each of cuDNN, cuBLAS and ONNX Runtime's own kernels.
_PROBE_GRAPH = """<ir_version: 9, opset_import: ["": 17]>
probe (float[1, 1, 4, 4] image, float[1, 1, 3, 3] kernel) => (float[1, 1, 2, 2] output) {
    features = Conv(image, kernel)
    product = MatMul(features, features)
    output = Sqrt(product)
}"""


def open_session(
    model: Path | bytes,
    device: str = "auto",
    worker_count: int = 1,
    *,
    captures_graphs: bool = False,
) -> ort.InferenceSession:
    """Open a session. Its `get_providers()[0]` is the execution provider in use.

    Args:
        model: An ONNX file or its content.
        device: "auto", "cpu" or "cuda". Here, "cuda-graphs" is the same as "cuda".
        worker_count: The number of threads that will call the session at once. They share the CPUs.
        captures_graphs: Whether runs on CUDA are captured and replayed; see `cuda_graphs`.

    Raises:
        FewsightError: If `model` cannot be loaded, or `device` is unknown or unavailable.
    """
    if device not in DEVICES:
        raise FewsightError(f'Unknown device "{device}". Choose from {", ".join(DEVICES)}.')
    cpu_reason = "the CPU was chosen" if device == "cpu" else _find_cuda_error()
    requires_cuda = device.startswith("cuda")
    if cpu_reason and requires_cuda:
        raise _build_cuda_error(cpu_reason)
    # TF32 keeps 10 bits of mantissa, enough to move probabilities away from the CPU's.
    cuda_options = {"use_tf32": "0", "enable_cuda_graph": str(int(captures_graphs))}
    providers = [CPU_PROVIDER] if cpu_reason else [(CUDA_PROVIDER, cuda_options), CPU_PROVIDER]
    # ONNX Runtime prints warnings to standard output, which carries the prediction CSV.
    with redirect_stdout(sys.stderr):
        try:
            session = ort.InferenceSession(
                model, _build_session_options(worker_count), providers=providers
            )
        except MODEL_ERRORS as error:
            name = model if isinstance(model, Path) else "The model"
            raise FewsightError(
                f"{name} is not an ONNX file that ONNX Runtime can load. "
                f"Give the model.onnx in a study's results directory.\n{error}"
            ) from error
    session.disable_fallback()  # otherwise a failed run would silently fall back to the CPU
    if requires_cuda and session.get_providers()[0] != CUDA_PROVIDER:
        raise _build_cuda_error(f"ONNX Runtime could not initialize {CUDA_PROVIDER} for this model")
    return session


def _build_session_options(worker_count: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = max(
        1, count_usable_cpus() - worker_count + 1
    )  # includes the caller
    options.log_severity_level = 3
    # Between runs the cores are needed for decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def find_provider_error(provider: str) -> str | None:
    """Return why `provider` cannot run a small graph, or None if it can.

    A session also opens on a GPU that ONNX Runtime has no kernels for, and fails only in `run`.
    """
    from onnx.parser import parse_model  # slow to import

    model = parse_model(_PROBE_GRAPH).SerializeToString()
    inputs = {
        "image": np.ones((1, 1, 4, 4), np.float32),
        "kernel": np.ones((1, 1, 3, 3), np.float32),
    }
    try:
        session = ort.InferenceSession(
            model, _build_session_options(1), [provider], enable_fallback=0
        )
        if session.get_providers()[0] != provider:
            return f"ONNX Runtime could not load the libraries of {provider}"
        session.run(None, inputs)
    except (*MODEL_ERRORS, runtime.EPFail, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        return f"ONNX Runtime {ort.__version__} cannot run a kernel on {provider} ({reason})"
    return None


@cache
def _find_cuda_error() -> str | None:
    """Return why CUDA is unavailable, or None if it works.

    The driver is queried first, because loading the CUDA libraries is slow and logs errors on a
    machine with no GPU.
    """
    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this install has onnxruntime, not onnxruntime-gpu"
    try:
        driver = _load_driver()
    except OSError:
        return "there is no NVIDIA driver"
    if driver.cuInit(0):
        return "the NVIDIA driver finds no GPU"
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()
        provider_error = find_provider_error(CUDA_PROVIDER)
    if provider_error:
        logger.warning("the GPU is not used for inference: %s.", provider_error)
    return provider_error


@contextmanager
def pin_host_memory(array: np.ndarray) -> Iterator[None]:
    """Page-lock the contiguous `array`, so that the GPU copies from it directly.

    The calling thread must have opened a CUDA session, which gives it a CUDA context. ONNX
    Runtime's built-in CUDA provider does not expose its own pinned allocator to Python.
    """
    driver = _load_driver()
    address = ctypes.c_void_p(array.ctypes.data)
    if status := driver.cuMemHostRegister_v2(address, ctypes.c_size_t(array.nbytes), 0):
        raise FewsightError(f"Pinning {array.nbytes:,} bytes failed with CUDA error {status}.")
    try:
        yield
    finally:
        driver.cuMemHostUnregister(address)


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _build_cuda_error(reason: str) -> FewsightError:
    return FewsightError(
        f'CUDA did not load: {reason}. Fix that, or set --device or compute.device to "cpu".'
    )
