"""The backbone's transformer blocks in ONNX.

Each block is traced as one placeholder node, which is then expanded in the required precision. One
fast trace therefore serves every precision, and the nodes are those that ONNX Runtime runs fastest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from torch import Tensor, nn
from torch.autograd import Function

from fewsight.export.subgraph import CONTRIB_DOMAIN, SubgraphBuilder
from fewsight.models.backbone import HEAD_DIM, LAYER_NORM_EPSILON, TransformerBlock

PLACEHOLDER_DOMAIN = "fewsight"
# Appends a block's nodes. It maps the name of the input (batch, tokens, embed_dim) to the output's.
BlockBuilder = Callable[[SubgraphBuilder, TransformerBlock, str], str]


class _PlaceholderFunction(Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, module_name: str) -> Tensor:
        return tokens.clone()

    @staticmethod
    def symbolic(graph: Any, tokens: Any, module_name: str) -> Any:
        node = graph.op(f"{PLACEHOLDER_DOMAIN}::Block", tokens, module_name_s=module_name)
        return node.setType(tokens.type())


class BlockPlaceholder(nn.Module):
    """Stands in for a transformer block during a trace."""

    def __init__(self, module_name: str) -> None:
        """Store the block's qualified name, which the node carries."""
        super().__init__()
        self.module_name = module_name

    def forward(self, tokens: Tensor) -> Any:
        """Return a copy of `tokens`, which traces as one node."""
        return _PlaceholderFunction.apply(tokens, self.module_name)


def find_blocks(module: nn.Module) -> dict[str, TransformerBlock]:
    """Return the transformer blocks within `module`, by their qualified names."""
    return {
        name: block for name, block in module.named_modules() if isinstance(block, TransformerBlock)
    }


def expand_placeholders(
    traced: onnx.ModelProto, module: nn.Module, build_block: BlockBuilder
) -> onnx.ModelProto:
    """Return a copy of `traced` in which `build_block` has replaced each placeholder node.

    Args:
        traced: The result of `trace_module` for `module`.
        module: The source of the blocks' weights.
        build_block: Appends the nodes of one block.
    """
    blocks = find_blocks(module)
    if not blocks:
        return traced
    model = onnx.ModelProto()
    model.CopyFrom(traced)
    model.graph.ClearField("node")
    for node in traced.graph.node:
        if node.domain != PLACEHOLDER_DOMAIN:
            model.graph.node.append(node)
            continue
        name = node.attribute[0].s.decode()
        output = build_block(SubgraphBuilder(model.graph, name), blocks[name], node.input[0])
        model.graph.node.append(onnx.helper.make_node("Identity", [output], node.output, node.name))
    if any(node.domain == CONTRIB_DOMAIN for node in model.graph.node):
        model.opset_import.add(domain=CONTRIB_DOMAIN, version=1)
    return model


def build_float_block(
    builder: SubgraphBuilder,
    block: TransformerBlock,
    tokens: str,
    dtype: type[np.floating] = np.float32,
) -> str:
    """Append `block` with fused attention, as a `BlockBuilder`.

    `dtype` is that of the matrix products. The residual stream stays in float32.
    """

    def cast(tensor: str, target: type[np.floating]) -> str:
        if dtype == np.float32:
            return tensor
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(target))
        return builder.add_node("Cast", tensor, to=element_type)

    def normalize(tensor: str) -> str:
        gain = np.ones(block.embed_dim, np.float32)
        normalized = builder.add_node(
            "LayerNormalization", tensor, gain, epsilon=LAYER_NORM_EPSILON
        )
        return cast(normalized, dtype)

    def apply_layer(layer: nn.Linear, tensor: str) -> str:
        weight, bias = get_layer_arrays(layer)
        product = builder.add_node("MatMul", tensor, weight.astype(dtype))
        return builder.add_node("Add", product, bias.astype(dtype))

    attended = builder.add_node(
        "MultiHeadAttention",
        *builder.add_split(apply_layer(block.qkv, normalize(tokens)), axis=2, count=3),
        domain=CONTRIB_DOMAIN,
        num_heads=block.embed_dim // HEAD_DIM,
        scale=1.0,  # the weights of the queries include it
    )
    update = apply_layer(block.attention_projection, attended)
    tokens = builder.add_node("Add", tokens, cast(update, np.float32))
    hidden = builder.add_node("Gelu", apply_layer(block.fc1, normalize(tokens)))
    return builder.add_node("Add", tokens, cast(apply_layer(block.fc2, hidden), np.float32))


def get_layer_arrays(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight (inputs, outputs) and the bias (outputs,) of `layer`."""
    return layer.weight.numpy().T, layer.bias.numpy()
