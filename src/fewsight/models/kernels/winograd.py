"""Winograd's minimal filtering along an image's rows (Lavin and Gray 2016).

A filter of three taps takes 18 multiplications for six neighbouring outputs. In a basis of eight
values it takes one for each. The changes of basis are plain matrix products, so autograd
differentiates them, and keeps one transformed copy for all the convolutions of a second-order step.
"""

import math
from functools import cache

import torch
from torch import Tensor

INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # infinity is the implicit last point
BASIS_SIZE = len(INTERPOLATION_POINTS) + 1
TILE_SIZE = BASIS_SIZE - 2


def transform_input(x: Tensor) -> Tensor:
    """Map (batch, channels, rows, columns) to (batch, BASIS_SIZE * channels, 1, rows * tiles)."""
    batch, channels, _, columns = x.shape
    transformed = _multiply_rows(_build_transforms(columns, x.dtype)[0], x, channels)
    return transformed.view(batch, 1, -1, BASIS_SIZE * channels).permute(0, 3, 1, 2)


def transform_filters(weight: Tensor) -> Tensor:
    """Map (outputs, inputs, 3, 3) to (BASIS_SIZE * outputs, inputs, 1, 3), one tap per row."""
    groups = torch.einsum("bk,oirk->bori", _build_vandermonde(3).to(weight.dtype), weight)
    return groups.flatten(0, 1)[:, None].permute(0, 3, 1, 2)


def transform_output(z: Tensor, rows: int, columns: int) -> Tensor:
    """Map (batch, BASIS_SIZE * channels, 1, rows * tiles) to (batch, channels, rows, columns)."""
    transformed = _multiply_rows(
        _build_transforms(columns, z.dtype)[1], z, z.shape[1] // BASIS_SIZE
    )
    return transformed.view(len(z), rows, columns, -1).permute(0, 3, 1, 2)


def _multiply_rows(matrix: Tensor, x: Tensor, channels: int) -> Tensor:
    """Multiply each row by `matrix`. In channels-last memory, this copies nothing."""
    rows = x.permute(0, 2, 3, 1).reshape(-1, matrix.shape[1], channels)
    return torch.bmm(matrix.expand(len(rows), -1, -1), rows)


@cache
def _build_transforms(columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the input transform, which zero-pads each row, and the output transform."""
    tiles = math.ceil(columns / TILE_SIZE)
    windows = (
        torch.eye(tiles * TILE_SIZE + 2, dtype=torch.float64).unfold(0, BASIS_SIZE, TILE_SIZE).mT
    )
    input_transform = (_build_vandermonde(BASIS_SIZE).inverse().T @ windows).flatten(0, 1)[
        :, 1 : columns + 1
    ]
    output_transform = torch.block_diag(*[_build_vandermonde(TILE_SIZE).T] * tiles)[:columns]
    return input_transform.to(dtype).contiguous(), output_transform.to(dtype).contiguous()


@cache
def _build_vandermonde(count: int) -> Tensor:
    finite = torch.linalg.vander(torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64), N=count)
    return torch.cat([finite, torch.eye(count)[-1:]])
