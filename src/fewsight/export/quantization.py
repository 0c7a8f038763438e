"""Static 8-bit quantization of the backbone's blocks, which CPUs run several times faster.

Activation ranges are fixed at export, so an image's result does not depend on its batch. A few
channels have far larger ranges than the rest. As in SmoothQuant (Xiao et al. 2023), most of that
difference is migrated from the activations into the weights.

The nodes are float operators between quantize and dequantize pairs, which any provider can run.
ONNX Runtime's CPU provider fuses each such group into one integer kernel.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from fewsight.export.blocks import find_blocks, get_layer_arrays
from fewsight.export.subgraph import SubgraphBuilder
from fewsight.models.backbone import HEAD_DIM, LAYER_NORM_EPSILON, TransformerBlock

MIGRATION_STRENGTH = 0.75  # SmoothQuant's alpha
RANGE_HEADROOM = 1.2  # multiplies the range observed on the calibration images
GELU_MINIMUM = -0.17
GELU_ZERO_POINT = 16
# Constant input channels, relative to the zero point, through which a product adds its own bias.
# CUDA cannot dequantize an int32 bias, and a separate addition runs on one thread.
BIAS_INPUTS = np.array([127] * 15 + [1])


@dataclass(frozen=True)
class ActivationRange:
    """Statistics of a tensor on the calibration images, each of shape (channels,)."""

    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray

    def compute_radius(self, centre: np.ndarray | float) -> np.ndarray:
        """Return each channel's largest distance from `centre`."""
        radius: np.ndarray = np.maximum(self.maximum - centre, centre - self.minimum)
        return radius + 1e-6

    @property
    def midpoint(self) -> np.ndarray:
        """The centre of each channel's range."""
        return (self.maximum + self.minimum) / 2


@dataclass
class LayerRanges:
    """The ranges of the blocks' tensors, by the layer that reads or writes them."""

    inputs: dict[nn.Module, ActivationRange] = field(default_factory=dict)
    outputs: dict[nn.Module, ActivationRange] = field(default_factory=dict)  # only of `qkv`
    token_count: int = 0  # per image


@dataclass(frozen=True)
class Encoding:
    """A uint8 encoding: value = (code - zero_point) * step + centre, with arrays (channels,)."""

    step: np.ndarray
    centre: np.ndarray
    zero_point: int = 128


@contextmanager
def record_activation_ranges(module: nn.Module) -> Iterator[LayerRanges]:
    """Yield the ranges in the transformer blocks of `module`, which one forward pass fills."""
    ranges = LayerRanges()

    def measure_range(tensor: Tensor) -> ActivationRange:
        rows = tensor.flatten(0, 1)
        return ActivationRange(rows.amin(0).numpy(), rows.amax(0).numpy(), rows.mean(0).numpy())

    def record_input(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        ranges.inputs[layer] = measure_range(inputs[0])

    def record_output(layer: nn.Module, _: object, output: Tensor) -> None:
        ranges.outputs[layer] = measure_range(output)
        ranges.token_count = output.shape[1]

    with ExitStack() as hooks:
        for block in find_blocks(module).values():
            hooks.enter_context(block.qkv.register_forward_hook(record_output))
            for layer in block.children():
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
        yield ranges


def build_quantized_block(
    builder: SubgraphBuilder, block: TransformerBlock, tokens: str, ranges: LayerRanges
) -> str:
    """Append `block` with 8-bit matrix products, as a `BlockBuilder`.

    `ranges` is the result of `record_activation_ranges`. The residual stream, the layer norms, the
    attention weights and GELU stay in float32.
    """
    return _QuantizedBlockBuilder(builder, block, ranges).add_block(tokens)


class _QuantizedBlockBuilder:
    """Each method appends nodes, and takes and returns tensor names. `codes` are uint8 tensors."""

    def __init__(
        self, builder: SubgraphBuilder, block: TransformerBlock, ranges: LayerRanges
    ) -> None:
        self._builder = builder
        self._add_node = builder.add_node
        self._block = block
        self._ranges = ranges
        self._token_count = ranges.token_count

    def add_block(self, tokens: str) -> str:
        block = self._block
        batch_shape = self._add_node("Shape", tokens, end=2)
        self._bias_codes = self._add_node(
            "Expand",
            (128 + BIAS_INPUTS).astype(np.uint8),
            self._add_node("Concat", batch_shape, np.array([len(BIAS_INPUTS)]), axis=0),
        )
        qkv_encoding, score_steps = _select_qkv_encoding(self._ranges.outputs[block.qkv])
        attended = self._add_attention(self._add_qkv(tokens, qkv_encoding), score_steps)

        value_step = np.split(qkv_encoding.step, 3)[2]
        value_centre = np.split(qkv_encoding.centre, 3)[2]
        encoding = _select_input_encoding(
            self._ranges.inputs[block.attention_projection],
            get_layer_arrays(block.attention_projection)[0],
            value_centre,
        )
        codes = self._quantize(self._add_node("Mul", attended, value_step / encoding.step))
        update = self._add_linear(block.attention_projection, codes, encoding)
        tokens = self._add_node("Add", tokens, update)

        hidden = self._add_linear(block.fc1, *self._add_layer_norm(tokens, block.fc1))
        encoding = _select_gelu_encoding(self._ranges.inputs[block.fc2])
        hidden = self._add_node("Mul", self._add_node("Gelu", hidden), 1 / encoding.step)
        update = self._add_linear(block.fc2, self._quantize(hidden, encoding.zero_point), encoding)
        return self._add_node("Add", tokens, update)

    def _add_layer_norm(self, tokens: str, layer: nn.Linear) -> tuple[str, Encoding]:
        """Return the input of `layer`. The norm's affine parameters are free to encode it."""
        input_range = self._ranges.inputs[layer]
        weight, _ = get_layer_arrays(layer)
        encoding = _select_input_encoding(input_range, weight, input_range.midpoint)
        normalized = self._add_node(
            "LayerNormalization",
            tokens,
            1 / encoding.step,
            -encoding.centre / encoding.step,
            epsilon=LAYER_NORM_EPSILON,
        )
        return self._quantize(normalized), encoding

    def _add_linear(self, layer: nn.Linear, codes: str, encoding: Encoding) -> str:
        """Return the float32 output of `layer`."""
        weight, bias = get_layer_arrays(layer)
        mean = self._ranges.inputs[layer].mean
        # Copying the codes is cheaper than a separate addition only if the output is wider.
        has_bias_rows = layer.out_features > layer.in_features
        if has_bias_rows:
            quantized, scale = _quantize_with_bias_rows(weight, bias, encoding, mean)
            codes = self._add_node("Concat", codes, self._bias_codes, axis=2)
        else:
            quantized, scale, bias = _quantize_weight(weight, bias, encoding, mean)
        product = self._add_node(
            "MatMul",
            self._dequantize(codes, encoding.zero_point),
            self._dequantize_weight(quantized, scale, axis=1),
        )
        return product if has_bias_rows else self._add_node("Add", product, bias)

    def _add_qkv(self, tokens: str, output_encoding: Encoding) -> str:
        """Return the codes of the queries, keys and values: (batch, tokens, 3 * embed_dim).

        The product is a 1 × 1 convolution, whose integer kernel also quantizes the output. ONNX
        Runtime cancels the transpositions around it.
        """
        layer = self._block.qkv
        codes, encoding = self._add_layer_norm(tokens, layer)
        weight, bias = get_layer_arrays(layer)
        quantized, scale = _quantize_with_bias_rows(
            weight / output_encoding.step,
            (bias - output_encoding.centre) / output_encoding.step,
            encoding,
            self._ranges.inputs[layer].mean,
        )
        codes = self._add_node("Concat", codes, self._bias_codes, axis=2)
        codes = self._builder.add_reshape(codes, -1, self._token_count, 1, len(quantized))
        product = self._add_node(
            "Conv",
            self._dequantize(self._add_node("Transpose", codes, perm=[0, 3, 1, 2])),
            self._dequantize_weight(quantized.T[:, :, None, None], scale, axis=0),
        )
        codes = self._add_node("Transpose", self._quantize(product), perm=[0, 2, 3, 1])
        return self._builder.add_reshape(codes, -1, self._token_count, layer.out_features)

    def _add_attention(self, qkv: str, score_steps: np.ndarray) -> str:
        """Return float32 (batch, tokens, embed_dim), in steps of the values' encoding."""
        head_count = len(score_steps)
        parts = self._builder.add_split(qkv, axis=2, count=3 * head_count)
        heads = [
            self._add_attention_head(parts[head::head_count], score_step)
            for head, score_step in enumerate(score_steps)
        ]
        return self._add_node("Concat", *heads, axis=2)

    def _add_attention_head(self, qkv: list[str], score_step: float) -> str:
        """Apply one head. A head at a time keeps the attention weights in cache."""
        queries, keys, values = qkv
        keys = self._add_node("Transpose", keys, perm=[0, 2, 1])
        scores = self._add_node(
            "MatMul", self._dequantize(queries, step=score_step), self._dequantize(keys)
        )
        # The weights stay in float32: in 8 bits, most of a diffuse row would round to zero.
        return self._add_node("MatMul", self._add_node("Softmax", scores), self._dequantize(values))

    def _quantize(self, tensor: str, zero_point: int = 128) -> str:
        return self._add_node(
            "QuantizeLinear", tensor, np.array(1, np.float32), np.array(zero_point, np.uint8)
        )

    def _dequantize(self, codes: str, zero_point: int = 128, step: float = 1) -> str:
        return self._add_node(
            "DequantizeLinear", codes, np.array(step, np.float32), np.array(zero_point, np.uint8)
        )

    def _dequantize_weight(self, quantized: np.ndarray, scale: np.ndarray, axis: int) -> str:
        zero_points = np.zeros(len(scale), np.int8)
        return self._add_node("DequantizeLinear", quantized, scale, zero_points, axis=axis)


def _select_input_encoding(
    input_range: ActivationRange, weight: np.ndarray, centre: np.ndarray
) -> Encoding:
    """Return the encoding around `centre` (inputs,) of an input to `weight` (inputs, outputs)."""
    radius = input_range.compute_radius(centre)
    weight_radius = np.abs(weight).max(1) + 1e-6
    step = radius**MIGRATION_STRENGTH / weight_radius ** (1 - MIGRATION_STRENGTH)
    return Encoding(step * (RANGE_HEADROOM * (radius / step).max() / 127), centre)


def _select_gelu_encoding(output_range: ActivationRange) -> Encoding:
    """Return an encoding of GELU's output, with no centre that would take a pass to subtract."""
    step = np.maximum(
        RANGE_HEADROOM * output_range.maximum / (255 - GELU_ZERO_POINT),
        -GELU_MINIMUM / GELU_ZERO_POINT,
    )
    return Encoding(step, np.zeros_like(step), GELU_ZERO_POINT)


def _select_qkv_encoding(qkv_range: ActivationRange) -> tuple[Encoding, np.ndarray]:
    """Return the encoding of the queries, keys and values, and each head's step of the scores.

    A constant can be subtracted from the keys, since the softmax ignores it, and from the values,
    since the weights sum to 1. Within a head, a query's step times its key's is one constant.
    """
    centre = np.concatenate(
        [
            np.zeros(len(qkv_range.mean) // 3, np.float32),
            np.split(qkv_range.midpoint, 3)[1],
            np.split(qkv_range.mean, 3)[2],
        ]
    )
    steps = RANGE_HEADROOM * qkv_range.compute_radius(centre) / 127
    query_steps, key_steps, value_steps = steps.reshape(3, -1, HEAD_DIM)
    score_steps = (query_steps * key_steps).max(1)
    widening = np.sqrt(score_steps[:, None] / (query_steps * key_steps))
    step = np.concatenate([query_steps * widening, key_steps * widening, value_steps]).ravel()
    return Encoding(step, centre), score_steps


def _quantize_weight(
    weight: np.ndarray,
    bias: np.ndarray,
    encoding: Encoding,
    input_mean: np.ndarray,
    min_scale: np.ndarray | float = 1e-20,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an int8 weight for encoded inputs, its scales, and a bias that keeps the mean output.

    Args:
        weight: Shape (inputs, outputs).
        bias: Shape (outputs,).
        encoding: That of the inputs.
        input_mean: The mean input before encoding, shape (inputs,).
        min_scale: A lower bound on each output's scale.
    """
    scaled = weight * encoding.step[:, None]
    # Without VNNI, x86 adds the products of adjacent inputs in 16 bits: 255 × 128 just fits.
    peak = np.maximum(np.abs(scaled).max(0), np.abs(scaled[::2] + scaled[1::2]).max(0))
    scale = np.maximum(peak / 127, min_scale)
    quantized = np.rint(scaled / scale)
    quantized_mean = (input_mean - encoding.centre) / encoding.step @ quantized * scale
    return quantized.astype(np.int8), scale, bias + input_mean @ weight - quantized_mean


def _quantize_with_bias_rows(
    weight: np.ndarray, bias: np.ndarray, encoding: Encoding, input_mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and scales of `_quantize_weight`, with the bias as rows for BIAS_INPUTS."""
    limit = 64  # so that adjacent rows fit 16 bits too
    # Half of the rows' capacity is kept for the correction of the mean.
    min_scale = np.abs(bias + encoding.centre @ weight) / (limit * BIAS_INPUTS.sum() / 2) + 1e-20
    quantized, scale, bias = _quantize_weight(
        weight, bias, encoding, input_mean, min_scale.astype(np.float32)
    )
    remainder = bias / scale
    rows = []
    for bias_input in BIAS_INPUTS:
        rows.append(np.rint(remainder / bias_input).clip(-limit, limit))
        remainder = remainder - rows[-1] * bias_input
    return np.concatenate([quantized, np.array(rows, np.int8)]), scale
