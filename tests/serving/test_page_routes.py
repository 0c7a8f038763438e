import base64
import io
import json

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from fewsight import Predictor
from fewsight.serving.app import create_app
from tests import exports
from tests.dicom_series import write_series
from tests.images import create_bscan_image, encode_test_image


@pytest.fixture(scope="module")
def client(toy_model_path):
    with TestClient(create_app(Predictor(toy_model_path)), base_url="http://127.0.0.1") as client:
        yield client


def post_frames(client, content, index=0, reading="{}"):
    return client.post("/frames", params={"index": index, "reading": reading}, content=content)


def decode_frame(response):
    return Image.open(io.BytesIO(base64.b64decode(response.json()["image"].partition(",")[2])))


def test_frame_is_cropped_as_the_model_saw_it(client):
    scan = create_bscan_image(0).resize((448, 224))
    content = encode_test_image(exports.render_scan_with_localiser(scan), "PNG")
    assert decode_frame(post_frames(client, content)).size == (224 + 448, 264)
    cropped = decode_frame(post_frames(client, content, reading='{"cut_out": true}'))
    assert cropped.size == pytest.approx((448, 224), abs=4)


def test_large_photograph_keeps_its_resolution_and_loses_its_comment(client):
    Image.new("RGB", (2000, 1100), "red").save(buffer := io.BytesIO(), "JPEG", comment="A name")
    frame = decode_frame(post_frames(client, buffer.getvalue()))
    assert (frame.size, frame.info.get("comment")) == ((2000, 1100), None)


def test_cards_response_has_the_request_id_of_its_log_line(start_server, encode_png, tmp_path):
    client = start_server(log_path=tmp_path / "log.jsonl")
    response = client.post("/cards", files={"files": ("a.png", encode_png(9, 200))})
    logged_id = json.loads((tmp_path / "log.jsonl").read_text())["request_id"]
    assert response.headers["x-request-id"] == logged_id


def test_invalid_page_requests_name_their_cause(client, encode_png):
    content = encode_png(9, 200)
    assert "cannot be read" in post_frames(client, b"text").json()["error"]
    assert post_frames(client, content, index=-1).status_code == 422
    assert post_frames(client, content, index=[0] * 65).status_code == 422
    assert "`reading` is invalid" in post_frames(client, content, reading="[]").json()["detail"]
    assert "body is invalid" in client.post("/skip-reasons", json=[1]).json()["detail"]


def test_cards_for_another_model_version_are_not_computed(client, encode_png):
    response = client.post("/cards?model_id=replaced", files={"f": encode_png(9, 200)})
    assert [*map(json.loads, response.text.splitlines())] == [
        {"model": client.get("/model").json()["id"]}
    ]


def test_predict_keeps_the_upload_order_and_quoted_names_of_a_series(client, tmp_path):
    first, second = (path.read_bytes() for path in write_series(tmp_path, 2, lesion_numbers=[2]))
    body = client.post("/predict", files=[("f", ('"b"', second)), ("f", ("a", first))]).json()
    assert [(entry["path"], entry["label"]) for entry in body["predictions"]] == [
        ('"b"', "bottom"),
        ("a", "top"),
    ]
    assert body["volumes"] == {'"b"': "top in frame 1 of 2; bottom in frame 2 of 2"}
