from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from fewsight.export.blocks import build_float_block
from fewsight.export.quantization import build_quantized_block, record_activation_ranges
from fewsight.export.subgraph import SubgraphBuilder
from fewsight.models.backbone import TransformerBlock

EMBED_DIM = 128  # two heads
TOKEN_COUNT = 17
LAYER_SHAPES = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}


@pytest.fixture(scope="module")
def block():
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    vectors = ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias", "ls1.gamma", "ls2.gamma")
    weights = {name: draw(EMBED_DIM) for name in vectors}
    for name, (outputs, inputs) in LAYER_SHAPES.items():
        weight = draw(outputs * EMBED_DIM, inputs * EMBED_DIM)
        weights[f"{name}.weight"] = weight / weight.shape[1] ** 0.5
        weights[f"{name}.bias"] = draw(outputs * EMBED_DIM)
    return TransformerBlock(weights, "").requires_grad_(False)


@pytest.fixture(scope="module")
def tokens():
    return torch.randn(24, TOKEN_COUNT, EMBED_DIM, generator=torch.Generator().manual_seed(1))


def open_block_session(block, tokens, precision, optimized_path=""):
    with record_activation_ranges(block) as ranges:
        block(tokens[:20])
    build_block = {
        "float32": build_float_block,
        "float16": partial(build_float_block, dtype=np.float16),
        "int8": partial(build_quantized_block, ranges=ranges),
    }[precision]
    shape = f"float[batch, {TOKEN_COUNT}, {EMBED_DIM}]"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>'
        f"block ({shape} x) => ({shape} y) {{}}"
    )
    model.graph.output[0].name = build_block(SubgraphBuilder(model.graph, "block"), block, "x")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(optimized_path)
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("float16", 2e-3), ("int8", 0.04)]
)
def test_block_matches_pytorch_whatever_the_batch(block, tokens, precision, tolerance):
    session = open_block_session(block, tokens, precision)
    unseen = tokens[20:].numpy()
    [output] = session.run(None, {"x": unseen})
    expected = block(tokens[20:]).numpy()
    assert np.linalg.norm(output - expected) < tolerance * np.linalg.norm(expected - unseen)
    np.testing.assert_allclose(session.run(None, {"x": unseen[2:3]})[0], output[2:3], atol=1e-5)


def test_cpu_provider_fuses_quantized_products_into_integer_kernels(block, tokens, tmp_path):
    open_block_session(block, tokens, "int8", tmp_path / "optimized.onnx")
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert counts["QLinearConv"] == 1
    assert counts["MatMulIntegerToFloat"] == 3 + 2  # the other layers, and each head's scores
    assert counts["MatMul"] == counts["Transpose"] == 2  # each head's values and keys
