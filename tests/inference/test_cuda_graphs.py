"""Padding, binding and threading run on the CPU provider. The `needs_gpu` tests capture graphs."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from scipy.special import softmax

from fewsight import FewsightError, Predictor
from fewsight.inference import cuda_graphs, session
from fewsight.inference import predictor as predictor_module
from fewsight.inference.metadata import INPUT_NAME
from tests.brightness_model import compute_lesion_probability, draw_frame, write_brightness_model
from tests.tiny import wait_until
from tests.toy_model import GAIN, write_toy_model

SIZE = 28
CUDA_ERROR = session._find_cuda_error()
needs_gpu = pytest.mark.skipif(bool(CUDA_ERROR), reason=str(CUDA_ERROR))


class CpuGraphSession(cuda_graphs.CudaGraphSession):
    def __init__(self, model_path):
        super().__init__(model_path, "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def load_predictor(request, monkeypatch, tmp_path):
    """Return a function that loads a model file, by default the toy model, with "cuda-graphs"."""
    if request.param == "cpu":
        monkeypatch.setattr(predictor_module, "CudaGraphSession", CpuGraphSession)
    toy_path = write_toy_model(tmp_path / "toy.onnx", size=SIZE)

    def load_model(path=toy_path):
        predictor = Predictor(path, "cuda-graphs")
        assert predictor.provider.lower().startswith(request.param)
        predictor.batch_size = 32
        return predictor

    return load_model


@pytest.fixture
def runtime_calls(monkeypatch):
    """Record the method, thread and graph id of each call that can reach the device."""
    calls = []

    def record_method(name):
        method = getattr(ort.InferenceSession, name)

        def call_and_record(self, *arguments, **keywords):
            is_bound = name == "run_with_iobinding"
            graph_id = int(arguments[1].get_run_config_entry("gpu_graph_id")) if is_bound else None
            calls.append((name, threading.current_thread().name, graph_id))
            return method(self, *arguments, **keywords)

        monkeypatch.setattr(ort.InferenceSession, name, call_and_record)

    for name in ("__init__", "run", "run_with_iobinding"):
        record_method(name)
    return calls


def draw_images(count, seed):
    bands = np.random.default_rng(seed).integers(0, 256, (count, 2, 1, 3), np.uint8)
    return bands.repeat(SIZE // 2, 1).repeat(SIZE, 2)


def check_outputs(outputs, images):
    brightness = images.reshape(len(images), 2, -1).mean(2) / 255
    np.testing.assert_allclose(outputs["probabilities"], softmax(GAIN * brightness, 1), atol=1e-4)
    np.testing.assert_allclose(outputs["heatmap"][:, :, 0], brightness, atol=1e-4)
    assert {len(values) for values in outputs.values()} == {len(images)}


def test_batches_are_padded_to_the_next_captured_size(load_predictor, runtime_calls):
    predictor = load_predictor()
    runtime_calls.clear()
    batches = [draw_images(count, count) for count in (32, 1, 2, 4, 5, 17, 3, 33)]
    results = [predictor.run_graph(batch) for batch in batches]
    assert [graph_id for _, _, graph_id in runtime_calls] == [32, 1, 4, 4, 16, 32, 4, 32, 1]
    for outputs, batch in zip(results, batches, strict=True):
        check_outputs(outputs, batch)


def test_outputs_survive_reuse_of_the_buffers(load_predictor):
    graph_session = load_predictor()._session
    [first] = graph_session.run(["heatmap"], {INPUT_NAME: np.full((4, SIZE, SIZE, 3), 51, "u1")})
    graph_session.run(["heatmap"], {INPUT_NAME: draw_images(4, 0)})
    np.testing.assert_allclose(first, 0.2, atol=1e-4)


@pytest.mark.parametrize("images", [np.ones((1, 1, SIZE, 3), "u1"), np.ones((1, SIZE, SIZE, 3))])
def test_input_of_another_shape_or_dtype_is_rejected(load_predictor, images):
    with pytest.raises(session.MODEL_ERRORS):
        load_predictor().run_graph(images)


def test_models_load_run_and_unload_on_one_thread(load_predictor, runtime_calls):
    served = load_predictor()
    release_threads = []

    def run_client(seed):
        for count in np.random.default_rng(seed).integers(1, 33, 20):
            images = draw_images(count, (seed, count))
            check_outputs(served.run_graph(images), images)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(run_client, seed) for seed in range(4)]
        for _ in range(3):
            replaced = load_predictor()
            weakref.finalize(
                replaced._session._state._graph_session,
                lambda: release_threads.append(threading.current_thread().name),
            )
        for client in clients:
            client.result()
    del replaced
    gc.collect()
    wait_until(lambda: len(release_threads) == 3, timeout_seconds=60)
    assert {*release_threads, *(thread for _, thread, _ in runtime_calls)} == {"cuda-graphs"}


@pytest.mark.parametrize("batch_size", [1, 32])
def test_graph_that_ignores_its_input_fails_at_load(load_predictor, monkeypatch, batch_size):
    update_inplace = ort.OrtValue.update_inplace

    def update_with_stale_images(value, images):
        update_inplace(value, np.zeros_like(images) if len(images) == batch_size else images)

    monkeypatch.setattr(ort.OrtValue, "update_inplace", update_with_stale_images)
    with pytest.raises(FewsightError, match=r"(?s)Use --device cuda.*those of a plain run"):
        load_predictor()


@pytest.mark.slow
def test_case_model_replays_each_frame_and_pools_plainly(load_predictor, runtime_calls, tmp_path):
    predictor = load_predictor(write_brightness_model(tmp_path / "case.onnx", "file"))
    runtime_calls.clear()
    frames = [draw_frame(kind, seed) for seed, kind in enumerate(["healthy", "lesion", "healthy"])]
    [prediction] = predictor.predict(np.stack(frames))
    expected = compute_lesion_probability(frames)
    assert prediction.probabilities["lesion"] == pytest.approx(expected, abs=1e-4)
    assert [graph_id for _, _, graph_id in runtime_calls] == [1, 1, 1, None]


@pytest.mark.skipif(not CUDA_ERROR, reason="there is a GPU")
def test_cuda_graphs_require_a_gpu(toy_model_path):
    with pytest.raises(FewsightError, match="CUDA did not load"):
        Predictor(toy_model_path, "cuda-graphs")
