import pytest

from tests.toy_model import write_toy_model


@pytest.fixture(scope="session")
def toy_model_path(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("toy") / "model.onnx", ["top", "bottom"])
