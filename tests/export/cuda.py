"""Inspection of the CUDA provider's node placement and graph capture checks, without a GPU.

The installed provider assigns nodes from its kernel registry before it uses a device, so a stub
driver is enough, and the session's log records the result.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import onnxruntime

PROVIDER_LIBRARY = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
CAN_INSPECT_PLACEMENT = PROVIDER_LIBRARY.exists() and all(map(shutil.which, ("cc", "nm")))
NO_CAPTURE = "no graph capture"
_SUCCEEDING_CUDA_CALLS = (
    "cudaSetDevice cudaDeviceSynchronize cudaGetDeviceProperties cudaMemGetInfo "
    "cudaStreamCreateWithFlags"
)
_OPEN_SESSION_SCRIPT = """
import ctypes, sys, onnxruntime as ort
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ort.preload_dlls()
ort.set_default_logger_severity(0)
options = ort.SessionOptions()
options.log_severity_level = 0
providers = [("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]
ort.InferenceSession(sys.argv[2], options, providers, enable_fallback=0)
"""


def find_cpu_fallbacks(model):
    """Return the operators with no CUDA kernel, and the tensors that are copied to or from the CPU.

    Arithmetic on shapes stays on the CPU by design, and needs no such copy. The result includes
    `NO_CAPTURE` if ONNX Runtime refuses to capture the model as a CUDA graph.
    """
    command = [
        sys.executable,
        "-c",
        _OPEN_SESSION_SCRIPT,
        Path(_build_stub_driver().name, "libcuda.so.1"),
        model,
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    verdict = re.search(r"This session (will|cannot) use the graph capture", log)
    assert verdict, log[-2000:]
    missing_operators = re.findall(r"CUDA kernel not found in registries for Op type: (\w+)", log)
    copied_tensors = re.findall(r"Add Memcpy(?:ToHost before|FromHost after) (\S+)", log)
    refusals = [NO_CAPTURE] if verdict[1] == "cannot" else []
    return sorted({*missing_operators, *copied_tensors, *refusals})


@cache
def _build_stub_driver():
    directory = tempfile.TemporaryDirectory()
    imports = subprocess.check_output(["nm", "-Du", PROVIDER_LIBRARY], text=True)
    source = [
        f"int {name}(void) {{ return 100; }}" for name in re.findall(r" (cu[A-Z]\w+)", imports)
    ]
    source += [f"int {name}(void) {{ return 0; }}" for name in _SUCCEEDING_CUDA_CALLS.split()]
    command = "cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 -xc -"
    subprocess.run(
        command.split(), input="\n".join(source), text=True, cwd=directory.name, check=True
    )
    return directory
