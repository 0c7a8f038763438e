import io
from itertools import count
from threading import Barrier

import numpy as np
import pytest

from fewsight import FewsightError, Predictor
from fewsight.batch.csv_output import write_prediction_csv
from fewsight.inference import prefetch
from fewsight.inference.inputs import ModelInput
from fewsight.inference.prefetch import prefetch_cases
from tests.brightness_model import draw_frame, save_volume, write_brightness_model

PIXELS = np.zeros((2, 2, 3), np.uint8)


def test_cases_are_decoded_at_once_and_keep_their_order():
    barrier = Barrier(3, timeout=60)

    def decode_case(index):
        barrier.wait()
        yield ModelInput(f"frame {index}", PIXELS)

    cases = prefetch_cases(((str(index), decode_case(index)) for index in range(9)), 3)
    names = [(name, frame.name) for name, frames in cases for frame in frames]
    assert names == [(str(index), f"frame {index}") for index in range(9)]


def test_lookahead_is_bounded_in_cases_and_in_bytes(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_PREFETCH_BYTES", 5 * PIXELS.nbytes)
    frame_counters = []

    def iter_endless_cases():
        while True:
            frame_counters.append(counter := count())
            yield "", (ModelInput(str(index), PIXELS) for index in counter)

    cases = prefetch_cases(iter_endless_cases(), 2)
    _, frames = next(cases)
    assert [next(frames).name for _ in range(8)] == list("01234567")
    cases.close()
    assert len(frame_counters) == 5
    assert {next(counter) for counter in frame_counters[1:]} <= {0, 5}  # cancelled or full


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["image", "file"])
def test_parallel_decoding_writes_the_same_csv(unit, tmp_path):
    rng = np.random.default_rng(0)
    scans = tmp_path / "scans"
    for index in range(24):
        kinds = rng.choice(["healthy", "lesion", "blank"], rng.integers(1, 5))
        frames = [draw_frame(str(kind), index % 3) for kind in kinds]
        path = save_volume(scans / f"{index:02}.tif", frames)
        if index % 5 == 0:
            path.write_bytes(path.read_bytes()[:-20_000])  # within the last frame
    predictor = Predictor(write_brightness_model(tmp_path / "model.onnx", unit), "cpu")
    outputs = []
    for predictor.decoder_count in (1, 4):
        stream = io.StringIO()
        with pytest.raises(FewsightError, match="5 of the paths could not be read"):
            write_prediction_csv(predictor, [scans], stream)
        outputs.append(stream.getvalue())
    assert outputs[0] == outputs[1]
    assert outputs[0].count("\n") >= 20
