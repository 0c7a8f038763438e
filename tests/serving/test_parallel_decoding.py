"""The server with a GPU's batch size and decoder count, on the CPU provider."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from scipy.special import expit

from fewsight import Predictor
from fewsight.serving.batcher import DynamicBatcher
from tests.toy_model import GAIN

IMAGE_COUNT = 33


@pytest.mark.slow
@pytest.mark.parametrize("request_count", [1, IMAGE_COUNT])
def test_next_batch_fills_while_the_model_runs(
    request_count, serve_models, toy_model_path, encode_png, monkeypatch
):
    predictor = Predictor(toy_model_path, "cpu")
    predictor.batch_size = 32
    predictor.decoder_count = 3
    run_graph = predictor.run_graph
    submit_image = DynamicBatcher.submit_image
    futures = []
    batch_sizes = []
    all_submitted = Event()

    def submit_and_count(batcher, image):
        futures.append(future := submit_image(batcher, image))
        if len(futures) >= IMAGE_COUNT:
            all_submitted.set()
        return future

    def run_when_all_submitted(batch):
        assert all_submitted.wait(30)
        batch_sizes.append(len(batch))
        return run_graph(batch)

    monkeypatch.setattr(DynamicBatcher, "submit_image", submit_and_count)
    predictor.run_graph = run_when_all_submitted
    files = [("files", (f"{n}.png", encode_png(100 + n, 90))) for n in range(IMAGE_COUNT)]
    uploads = [files] if request_count == 1 else [[file] for file in files]
    with serve_models(predictor) as client, ThreadPoolExecutor(request_count) as pool:
        responses = list(pool.map(lambda upload: client.post("/predict", files=upload), uploads))
        assert len(batch_sizes) == 2
        damaged = client.post("/predict", files=[*files, ("files", ("bad.png", b"\x89PNG"))])
    assert damaged.status_code == 400
    assert "bad.png" in damaged.text
    predictions = [row for response in responses for row in response.json()["predictions"]]
    assert [(row["path"], row["probabilities"]["top"]) for row in predictions] == [
        (f"{n}.png", pytest.approx(expit(GAIN * (10 + n) / 255), abs=1e-4))
        for n in range(IMAGE_COUNT)
    ]
