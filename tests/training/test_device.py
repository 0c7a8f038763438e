"""`compute.device` on a machine whose GPU is visible but cannot run kernels."""

from types import SimpleNamespace

import onnxruntime as ort
import pytest
import torch

from fewsight.config.recipes import ComputeParams
from fewsight.errors import FewsightError
from fewsight.inference import session
from fewsight.training import hardware
from fewsight.training.cuda_probe import find_cuda_error
from tests.toy_model import write_toy_model

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def unsupported_torch_gpu(monkeypatch):
    create_ones = torch.ones

    def create_ones_on_cpu_only(*shape, device=None):
        if device == "cuda":
            raise RuntimeError(f"{NO_KERNEL}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING")
        return create_ones(*shape, device=device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_on_cpu_only)
    hardware._warn_once.cache_clear()


@pytest.fixture
def unsupported_runtime_gpu(monkeypatch):
    """A CUDA session opens, and every `run` on it fails."""
    open_real_session = ort.InferenceSession

    def fail_run(*_):
        raise session.runtime.Fail(NO_KERNEL)

    def open_session(model, options, providers, **keywords):
        if providers == [session.CPU_PROVIDER]:
            return open_real_session(model, options, providers, **keywords)
        return SimpleNamespace(
            get_providers=lambda: [session.CUDA_PROVIDER],
            run=fail_run,
            disable_fallback=lambda: None,
        )

    driver = SimpleNamespace(cuInit=lambda _: 0)
    monkeypatch.setattr(session, "ctypes", SimpleNamespace(CDLL=lambda _: driver))
    monkeypatch.setattr(
        ort, "get_available_providers", lambda: [session.CUDA_PROVIDER, session.CPU_PROVIDER]
    )
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort, "InferenceSession", open_session)
    session._find_cuda_error.cache_clear()
    yield
    session._find_cuda_error.cache_clear()


def test_probes_pass_on_working_device():
    assert find_cuda_error("cpu") is None
    assert session.find_provider_error(session.CPU_PROVIDER) is None


def test_auto_trains_on_cpu_and_warns_once(unsupported_torch_gpu, capsys):
    for _ in range(2):
        assert hardware.Hardware.from_params(ComputeParams(device="auto")).device.type == "cpu"
    assert capsys.readouterr().err.count(NO_KERNEL) == 1


def test_cuda_stops_training_with_cause(unsupported_torch_gpu):
    with pytest.raises(FewsightError, match=f'compute.device is "cuda".*{NO_KERNEL}'):
        hardware.Hardware.from_params(ComputeParams(device="cuda"))


def test_auto_predicts_on_cpu_and_cuda_stops(unsupported_runtime_gpu, tmp_path):
    model_path = write_toy_model(tmp_path / "toy.onnx")
    assert session.open_session(model_path, "auto").get_providers() == [session.CPU_PROVIDER]
    with pytest.raises(FewsightError, match=NO_KERNEL):
        session.open_session(model_path, "cuda")
