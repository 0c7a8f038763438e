"""Time `predict` and `serve` in front of a mock GPU that runs 6,000 images per second.

`serial` decodes as the CPU provider does, and `parallel` as the CUDA provider does. The scans are
those of `benchmarks.serving`. With `--simulate-cpus N`, they are 16 px wide, and a sleep replaces
the time that Pillow spends outside the GIL. That shows the limit that Python's own work sets, on a
machine with fewer cores. No figure here is a measurement of a GPU.
"""

import argparse
import asyncio
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from benchmarks import serving
from fewsight.batch.csv_output import write_prediction_csv
from fewsight.cpu_limits import count_usable_cpus
from fewsight.inference import inputs, session
from fewsight.inference import predictor as predictor_module
from fewsight.inference.metadata import INPUT_NAME
from tests.toy_model import MEMBERS, write_toy_model

MOCK_IMAGES_PER_SECOND = 6000
SIMULATED_DECODE_SECONDS = 0.005
CLIENT_COUNT = 32


def run_mock_session(output_names, feed):
    """Return outputs that depend on each image's central pixel, without holding the GIL."""
    images = feed[INPUT_NAME]
    time.sleep(len(images) / MOCK_IMAGES_PER_SECOND)
    brightness = images[:, 112, 112, 0] / np.float32(255)
    labels = (brightness > 0.5).astype(np.int64)
    outputs = {
        "label": labels,
        "probabilities": np.stack([1 - brightness, brightness], axis=1),
        "votes": MEMBERS * np.eye(2, dtype=np.int64)[labels],
        "heatmap": np.zeros((len(images), 16, 16), np.float32),
        "unfamiliarity": brightness,
    }
    return [outputs[name] for name in output_names]


def install_mocks(decoder_count, is_simulated):
    def open_mock_session(model_path, *_):
        return SimpleNamespace(
            get_modelmeta=session.open_session(model_path, "cpu").get_modelmeta,
            get_providers=lambda: [session.CUDA_PROVIDER],
            run=run_mock_session,
        )

    def simulate_preprocessing(image, preprocessing):
        time.sleep(SIMULATED_DECODE_SECONDS)
        return np.full((preprocessing.size, preprocessing.size, 3), image.getpixel((8, 8)), "u1")

    predictor_module.open_session = open_mock_session
    predictor_module.count_usable_cpus = lambda: decoder_count
    if is_simulated:
        inputs.preprocess_image = simulate_preprocessing


def measure_predict_throughput(predictor, uploads, file_count):
    """Return the images per second from JPEG files on disk to CSV rows."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(file_count):
            Path(directory, f"{index}.jpeg").write_bytes(uploads[index % len(uploads)])
        started = time.perf_counter()
        write_prediction_csv(predictor, [Path(directory)], io.StringIO())
        return file_count / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate-cpus", type=int, metavar="N")
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=10, help="of each load test")
    arguments = parser.parse_args()
    is_simulated = bool(arguments.simulate_cpus)
    cpu_count = arguments.simulate_cpus or count_usable_cpus()
    source, uploads = serving.sample_uploads()
    if is_simulated:
        scans = (Image.open(io.BytesIO(upload)).convert("L").resize((16, 16)) for upload in uploads)
        uploads = [serving.encode_image(scan, "JPEG") for scan in scans]
    results = {"images": source, "cpus": cpu_count, "simulated": is_simulated}
    error_count = 0
    with tempfile.TemporaryDirectory() as directory:
        model_path = write_toy_model(Path(directory, "toy.onnx"))
        for name, decoder_count in (("serial", 1), ("parallel", cpu_count)):
            install_mocks(decoder_count, is_simulated)
            predictor = predictor_module.Predictor(model_path, bulk=True)
            predict_rate = measure_predict_throughput(predictor, uploads, arguments.files)
            expected = serving.compute_signatures(predictor, uploads)
            script = (
                "import benchmarks.decoding, fewsight.cli;"
                f"benchmarks.decoding.install_mocks({decoder_count}, {is_simulated});"
                "fewsight.cli.launch()"
            )
            with serving.run_server(model_path, CLIENT_COUNT, launcher=["-c", script]) as port:
                load_test = asyncio.run(
                    serving.run_load_test(port, uploads, expected, CLIENT_COUNT, arguments.seconds)
                )
            error_count += load_test["failures"] + load_test["mixed_up"]
            results[name] = {"predict_images_per_second": predict_rate, "serve": load_test}
    print(json.dumps(results))
    return 1 if error_count else 0


if __name__ == "__main__":
    sys.exit(main())
