"""Kernels of Conv4's fast path, with gradients that are also fast to differentiate.

Tensors are (batch, channels, rows, columns) in channels-last memory, which the CPU's convolution
kernels read without reordering. Every operation can be differentiated twice.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fewsight.models.kernels import winograd

INPUT, WEIGHT, OUTPUT = range(3)
CHANNELS_LAST = torch.channels_last
NON_CHANNEL_AXES = (0, 2, 3)
WINOGRAD_WIDTHS = range(14, 129)  # where it saves more than its changes of basis cost
MAX_CHUNK_ELEMENTS = 2**20  # of the first block's unpooled output; fits the CPU cache


class ConvolutionLayout(NamedTuple):
    """The keyword arguments that `F.conv2d` and its derivatives share."""

    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


DEFAULT_LAYOUT = ConvolutionLayout((1, 1), (1, 1), 1)


def convolve_3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` with `weight` (outputs, inputs, 3, 3), padding to keep the spatial size."""
    _, _, rows, columns = x.shape
    weight = weight.contiguous(memory_format=CHANNELS_LAST)
    if columns not in WINOGRAD_WIDTHS:
        return _Convolution.apply(OUTPUT, DEFAULT_LAYOUT, x, weight, None)
    x = winograd.transform_input(x)
    weight = winograd.transform_filters(weight)
    tiles_per_row = x.shape[3] // rows  # a dilated row filter is faster than a column filter
    layout = ConvolutionLayout((0, tiles_per_row), (1, tiles_per_row), winograd.BASIS_SIZE)
    return winograd.transform_output(
        _Convolution.apply(OUTPUT, layout, x, weight, None), rows, columns
    )


def pool_with_moments(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 2 by 2 max pooling of `z`, and the per-channel mean and variance of `z`."""
    return _PoolWithMoments.apply(z)


def convolve_pool_rectify(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return relu(max_pool(conv(images))) without storing the whole batch's convolution."""
    return _FirstBlock.apply(images, weight, bias, None, None)


class _Convolution(Function):
    """Computes the derivative for one of input, weight and output gradient from the other two.

    sum(conv(input, weight) * output) is linear in each of the three. So every derivative of any
    order is one of three tuned kernels, where torch's own double backward uses slower ones.
    """

    @staticmethod
    def forward(ctx: Any, output_slot: int, layout: ConvolutionLayout, *operands: Any) -> Tensor:
        ctx.output_slot = output_slot
        ctx.layout = layout
        ctx.save_for_backward(*operands)
        operands = tuple(
            t if t is None else t.contiguous(memory_format=CHANNELS_LAST) for t in operands
        )
        x, weight, output = operands
        if output_slot == OUTPUT:
            return F.conv2d(x, weight, **layout._asdict())
        if output_slot == WEIGHT:
            return _compute_weight_gradient(x, output, layout)
        return F.conv_transpose2d(output, weight, **layout._asdict())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands[ctx.output_slot] = gradient
        return (
            None,
            None,
            *(
                _Convolution.apply(slot, ctx.layout, *operands[:slot], None, *operands[slot + 1 :])
                if needed
                else None
                for slot, needed in enumerate(ctx.needs_input_grad[2:])
            ),
        )


class _PoolWithMoments(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pooled, argmax_indices = F.max_pool2d(z, 2, return_indices=True)
        mean, variance = torch.batch_norm_update_stats(z, None, None, 0.0)
        ctx.save_for_backward(z, mean, argmax_indices.int())
        return pooled, mean, variance

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        z, mean, argmax_indices = ctx.saved_tensors
        count = z.numel() // len(mean)
        slope = 2 * grad_variance / count
        return _PoolWithMomentsAdjoint.apply(
            z, slope, grad_mean / count - slope * mean, grad_pooled, argmax_indices
        )


class _PoolWithMomentsAdjoint(Function):
    """Computes slope * z + offset per channel, plus `pooled` scattered to `argmax_indices`."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, slope: Tensor, offset: Tensor, pooled: Tensor, argmax_indices: Tensor
    ) -> Tensor:
        ctx.save_for_backward(z, slope, argmax_indices)
        result = torch.addcmul(offset[:, None, None], z, slope[:, None, None])
        _flatten_positions(result).scatter_add_(
            1, _flatten_positions(argmax_indices).long(), _flatten_positions(pooled)
        )
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        z, slope, argmax_indices = ctx.saved_tensors
        # With mean 0 and deviation 1, this kernel gives sum(gradient * z) and sum(gradient).
        zero = torch.zeros_like(slope)
        one = torch.ones_like(slope)
        output_mask = [False, True, True]
        _, grad_slope, grad_offset = torch.ops.aten.native_batch_norm_backward(
            gradient, z, None, None, None, zero, one, True, 0.0, output_mask
        )
        return (
            gradient * slope[:, None, None],
            grad_slope,
            grad_offset,
            _gather_positions(gradient, argmax_indices),
            None,
        )


class _FirstBlock(Function):
    """Convolution, pooling and ReLU: linear in the weights, given the argmax and ReLU mask.

    Called with `argmax_indices` and `active`, it is that linear map: the derivative of its adjoint.
    """

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, argmax_indices: Any, active: Any
    ) -> Tensor:
        batch, _, rows, columns = images.shape
        shape = (batch, rows // 2, columns // 2, len(weight))
        output = images.new_empty(shape).permute(0, 3, 1, 2)
        positions = (
            torch.empty_like(output, dtype=torch.int32)
            if argmax_indices is None
            else argmax_indices
        )
        weight = weight.to(memory_format=CHANNELS_LAST)
        for chunk in _split_into_chunks(images, len(weight)):
            z = F.conv2d(images[chunk], weight, bias, padding=1)
            if argmax_indices is None:
                pooled, positions[chunk] = F.max_pool2d(z, 2, return_indices=True)
                torch.clamp_min(pooled, 0, out=output[chunk])
            else:
                output[chunk] = _mask_inactive(
                    _gather_positions(z, positions[chunk]), active[chunk]
                )
        ctx.save_for_backward(images, positions, output if active is None else active)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, argmax_indices, active = ctx.saved_tensors
        return (
            None,
            *_FirstBlockAdjoint.apply(gradient, images, argmax_indices, active.detach()),
            None,
            None,
        )


class _FirstBlockAdjoint(Function):
    @staticmethod
    def forward(
        ctx: Any, gradient: Tensor, images: Tensor, argmax_indices: Tensor, active: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(images, argmax_indices, active)
        grad_weight = []
        grad_bias = []
        for chunk in _split_into_chunks(images, gradient.shape[1]):
            active_gradient = _mask_inactive(gradient[chunk], active[chunk])
            dense = F.max_unpool2d(
                active_gradient, argmax_indices[chunk].long(), [2, 2], output_size=images.shape[2:]
            )
            grad_weight.append(_compute_weight_gradient(images[chunk], dense))
            grad_bias.append(active_gradient.sum(NON_CHANNEL_AXES))
        return torch.stack(grad_weight).sum(0), torch.stack(grad_bias).sum(0)

    @staticmethod
    def backward(ctx: Any, weight: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
        images, argmax_indices, active = ctx.saved_tensors
        return _FirstBlock.apply(images, weight, bias, argmax_indices, active), None, None, None


def _compute_weight_gradient(
    x: Tensor, output: Tensor, layout: ConvolutionLayout = DEFAULT_LAYOUT
) -> Tensor:
    padding, dilation, groups = layout
    weight_template = x.new_empty(output.shape[1], 2 * padding[0] + 1, 3, x.shape[1] // groups)
    return torch.ops.aten.convolution_backward(
        output, x, weight_template.permute(0, 3, 1, 2), None, [1, 1], padding, dilation,
        False, [0, 0], groups, [False, True, False],
    )[1]  # fmt: skip


def _split_into_chunks(images: Tensor, filters: int) -> list[slice]:
    size = max(1, MAX_CHUNK_ELEMENTS // (filters * images[0, 0].numel()))
    return [slice(start, start + size) for start in range(0, len(images), size)]


def _flatten_positions(x: Tensor) -> Tensor:
    """Return a view of shape (batch, positions, channels)."""
    return x.flatten(2).transpose(1, 2)


def _gather_positions(z: Tensor, argmax_indices: Tensor) -> Tensor:
    gathered = _flatten_positions(z).gather(1, _flatten_positions(argmax_indices).long())
    return gathered.transpose(1, 2).unflatten(2, argmax_indices.shape[2:])


def _mask_inactive(x: Tensor, active: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(x, active, 0)
