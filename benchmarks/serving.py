"""Load-test `fewsight serve` on loopback, and compare it with a bare ONNX Runtime session.

    python -m benchmarks.serving MODEL [--clients 32] [--seconds 60]

Each client sends one JPEG at a time: Kermany scans under FEWSIGHT_TEST_DATA, else synthetic noise.
The bare session gets ready-made arrays at its best batch size, so it decodes nothing.
"""

import argparse
import asyncio
import io
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from fewsight.cpu_limits import count_usable_cpus
from fewsight.inference.frames import read_group
from fewsight.inference.inputs import ModelInput
from fewsight.inference.predictor import Predictor
from fewsight.inference.session import CPU_PROVIDER
from fewsight.inference.sources import InputGroup, InputItem, list_input_files

IMAGE_COUNT = 64
TOLERANCE = 1e-4
MAX_MEMORY_GROWTH = 0.05  # from the second quarter of the run to the last


def sample_uploads() -> tuple[str, list[bytes]]:
    if directory := os.environ.get("FEWSIGHT_TEST_DATA"):
        files = random.Random(0).sample(
            [item.content for item in list_input_files(Path(directory, "kermany"))], IMAGE_COUNT
        )
        return "kermany", [file.read_bytes() for file in files]
    coarse = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 31, 48), dtype=np.uint8)
    return "synthetic", [
        encode_image(Image.fromarray(c).resize((768, 496)), "JPEG") for c in coarse
    ]


def encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def encode_form(name: str, content: bytes) -> bytes:
    head = f'--edge\r\nContent-Disposition: form-data; name="files"; filename="{name}"\r\n\r\n'
    return head.encode() + content + b"\r\n--edge--\r\n"


def generate_malformed_forms(upload: bytes, count: int) -> Iterator[bytes]:
    """Generate truncated, corrupted and random files of every format, and corrupted forms."""
    from pydicom import examples

    rng = random.Random(0)
    small = Image.open(io.BytesIO(upload)).convert("RGB").resize((64, 48))
    image_formats = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM"]
    examples.mr.save_as(dicom := io.BytesIO())
    seeds = [
        *(encode_image(small, image_format) for image_format in image_formats),
        dicom.getvalue(),
    ]

    def corrupt_bytes(content: bytes, max_offset: int) -> bytes:
        corrupted = bytearray(content)
        for _ in range(rng.randint(1, 8)):
            corrupted[rng.randrange(min(max_offset, len(corrupted)))] = rng.randrange(256)
        return bytes(corrupted)

    corruptions: list[Callable[[bytes], bytes]] = [
        lambda seed: encode_form("cut", seed[: rng.randrange(len(seed))]),
        lambda seed: encode_form("header", corrupt_bytes(seed, 1500 if b"DICM" in seed else 160)),
        lambda seed: encode_form("noise", seed[: rng.randrange(16)] + rng.randbytes(999)),
        lambda seed: corrupt_bytes(encode_form("form", seed), 75),
        lambda seed: encode_form("cut form", seed)[: rng.randrange(len(seed))],
    ]
    return (rng.choice(corruptions)(rng.choice(seeds)) for _ in range(count))


def measure_session_throughput(model: Path, pixels: np.ndarray, seconds: float) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_usable_cpus()
    session = onnxruntime.InferenceSession(model, options, providers=[CPU_PROVIDER])
    rates = []
    for size in (1, 4, 8):
        session.run(None, {"image": pixels[:size]})
        start = time.perf_counter()
        image_count = 0
        while (elapsed := time.perf_counter() - start) < seconds / 3:
            session.run(None, {"image": pixels[:size]})
            image_count += size
        rates.append(image_count / elapsed)
    return max(rates)


@contextmanager
def run_server(
    model: Path, clients: int, device: str = "cpu", launcher: Sequence[str] = ("-m", "fewsight")
) -> Iterator[int]:
    command = [sys.executable, *launcher, "serve", str(model), "--port", "0"]
    command += ["--device", device, "--max-queue", str(max(128, clients))]
    environment = os.environ | {"FEWSIGHT_TOKEN": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if match := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                raise SystemExit("The server did not start.")
            Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield int(match[1])
        finally:
            server.terminate()


@asynccontextmanager
async def open_connection(port: int) -> AsyncIterator[Callable[..., Any]]:
    """Yield a minimal HTTP client. A full client library would take CPU from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send_request(request: str, body: bytes = b"") -> tuple[int, bytes]:
        writer.write(
            f"{request} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            "Content-Type: multipart/form-data; boundary=edge\r\n\r\n".encode()
            + body
        )
        async with asyncio.timeout(60):
            head = await reader.readuntil(b"\r\n\r\n")
            [length] = re.findall(rb"content-length: (\d+)", head)
            return int(head.split()[1]), await reader.readexactly(int(length))

    try:
        yield send_request
    finally:
        writer.close()


def get_signature(prediction: dict[str, Any]) -> list[float]:
    """Return the probabilities and the OOD score, which differs even where they saturate."""
    return [*prediction["probabilities"].values(), prediction["unfamiliarity"]]


def decode_uploads(predictor: Predictor, uploads: list[bytes]) -> list[tuple[str, Image.Image]]:
    groups = (InputGroup("sample", [InputItem("sample", upload)]) for upload in uploads)
    reading = predictor.metadata.reading
    return [image[:2] for group in groups for image in read_group(group, reading)]


def compute_signatures(predictor: Predictor, uploads: list[bytes]) -> np.ndarray:
    predictions = predictor.predict_cases([("", decode_uploads(predictor, uploads))])
    return np.array([get_signature(vars(prediction)) for prediction in predictions])


async def run_load_test(
    port: int,
    uploads: list[bytes],
    expected: np.ndarray,
    clients: int,
    seconds: float,
    tolerance: float = TOLERANCE,
) -> dict[str, Any]:
    responses: list[tuple[int, str, int, bytes]] = []
    megabytes: list[float] = []

    async def run_client(number: int) -> None:
        rng = random.Random(number)
        async with open_connection(port) as send_request:
            while time.perf_counter() - start < seconds:
                image = rng.randrange(len(uploads))
                name = f"{number}-{len(responses)}"
                status, body = await send_request(
                    "POST /predict", encode_form(name, uploads[image])
                )
                responses.append((image, name, status, body))

    async def watch_memory() -> None:
        for _ in range(20):
            await asyncio.sleep(seconds / 20)
            async with open_connection(port) as send_request:
                _, text = await send_request("GET /metrics")
            [resident] = re.findall(rb"\nprocess_resident_memory_bytes (\S+)", text)  # Linux
            megabytes.append(float(resident) / 1e6)

    async with open_connection(port) as send_request:
        await send_request("GET /health")
    start = time.perf_counter()
    await asyncio.gather(watch_memory(), *map(run_client, range(clients)))
    elapsed = time.perf_counter() - start
    async with open_connection(port) as send_request:
        _, metrics = await send_request("GET /metrics")
    batch_totals = dict(re.findall(rb"\nfewsight_batch_size_(sum|count) (\S+)", metrics))

    def matches_request(image: int, name: str, body: bytes) -> bool:
        [prediction] = json.loads(body)["predictions"]
        distances = np.abs(expected - get_signature(prediction)).max(axis=1)
        return prediction["path"] == name and distances[image] <= min(tolerance, distances.min())

    matches = [
        matches_request(image, name, body)
        for image, name, status, body in responses
        if status == 200
    ]
    return {
        "requests": len(responses),
        "failures": len(responses) - len(matches),
        "mixed_up": matches.count(False),
        "early_megabytes": round(max(megabytes[5:10])),
        "late_megabytes": round(max(megabytes[15:])),
        "mean_batch_size": float(batch_totals[b"sum"]) / max(1, float(batch_totals[b"count"])),
        "images_per_second": len(matches) / elapsed,
    }


async def send_malformed(port: int, forms: Iterator[bytes]) -> Counter[int]:
    statuses: Counter[int] = Counter()
    for body in forms:
        async with open_connection(port) as send_request:
            status, _ = await send_request("POST /predict", body)
        statuses[status] += 1
    return statuses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--malformed", type=int, default=1000)
    arguments = parser.parse_args()
    model = arguments.model
    clients = arguments.clients
    seconds = arguments.seconds

    source, uploads = sample_uploads()
    predictor = Predictor(model, "cpu")
    images = decode_uploads(predictor, uploads)
    expected = compute_signatures(predictor, uploads)
    pixels = np.stack([ModelInput.from_image(*pair, predictor.metadata).pixels for pair in images])

    before = measure_session_throughput(model, pixels, seconds / 4)
    with run_server(model, clients) as port:
        result = asyncio.run(run_load_test(port, uploads, expected, clients, seconds))
        bare = (
            before + measure_session_throughput(model, pixels, seconds / 4)
        ) / 2  # the mean cancels drift
        forms = generate_malformed_forms(uploads[0], arguments.malformed)
        statuses = asyncio.run(send_malformed(port, forms))

    result |= {
        "images": source,
        "cpus": count_usable_cpus(),
        "flat_memory": result["late_megabytes"]
        <= (1 + MAX_MEMORY_GROWTH) * result["early_megabytes"],
        "malformed_statuses": dict(sorted(statuses.items())),  # some remain valid images
        "server_errors": statuses[500],
        "bare_images_per_second": bare,
        "ratio": result["images_per_second"] / bare,
    }
    print(json.dumps(result))
    error_count = result["failures"] + result["mixed_up"] + result["server_errors"]
    return 1 if error_count or not result["flat_memory"] else 0


if __name__ == "__main__":
    sys.exit(main())
