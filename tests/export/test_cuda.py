import onnx
import pytest

from tests.export.cuda import CAN_INSPECT_PLACEMENT, NO_CAPTURE, find_cpu_fallbacks


@pytest.mark.slow
@pytest.mark.skipif(not CAN_INSPECT_PLACEMENT, reason="needs onnxruntime-gpu and a C compiler")
@pytest.mark.parametrize(("operator", "falls_back"), [("Det", True), ("Softmax", False)])
def test_operator_without_cuda_kernel_is_reported(operator, falls_back, tmp_path):
    text = f"""<ir_version: 9, opset_import: ["": 20]>
    graph (float[N, 3, 3] x) => (float y)
    {{ a = Exp(x) b = {operator}(a) y = ReduceSum<keepdims=0>(b) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    expected = ["Det", "a", "b", NO_CAPTURE] if falls_back else []
    assert find_cpu_fallbacks(tmp_path / "model.onnx") == expected
