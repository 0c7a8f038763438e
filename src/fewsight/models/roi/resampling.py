"""Resizing as small matrix products, which PyTorch and ONNX Runtime both run fast."""

import math

import torch
from torch import Tensor

from fewsight.models.roi.geometry import compute_cell_centres

TILE_SIZE = 14  # output rows per matrix product
BICUBIC_RADIUS = 2


def compute_sample_coordinates(span: Tensor, count: int) -> Tensor:
    """Return the centres (batch, count) of equal cells within `span` (batch, 2)."""
    return span[:, :1] + span[:, 1:] * compute_cell_centres(count, span)


def resample_rows(pixels: Tensor, span: Tensor, size: int) -> Tensor:
    """Resample the rows within `span` with an antialiased bicubic filter.

    The resampling matrix is banded, so each tile of output rows reads only a window of input rows.

    Args:
        pixels: uint8 or float32, shape (batch, planes, rows, columns).
        span: The start and a length of at most 1, as fractions of the height. Shape (batch, 2), or
            (1, 2) for all images.
        size: The number of output rows.

    Returns:
        float32, shape (batch, planes, size, columns).
    """
    plane_count, row_count, column_count = map(int, pixels.shape[1:])
    tile_count = math.ceil(size / TILE_SIZE)
    radius = BICUBIC_RADIUS * max(1, row_count / size)  # in input rows, for the longest span
    window_size = min(row_count, math.ceil((TILE_SIZE - 1) * row_count / size + 2 * radius))

    output_rows = torch.arange(tile_count * TILE_SIZE, device=span.device).reshape(-1, TILE_SIZE, 1)
    start, length = span.reshape(-1, 2, 1, 1, 1).split(1, 1)
    coordinates = start + length * ((output_rows + 0.5) / size)
    first_rows = (coordinates[..., :1, :] * row_count + (0.5 - radius)).floor()
    rows = first_rows.clamp(0, row_count - window_size) + torch.arange(window_size).to(span)
    offsets = coordinates - (rows + 0.5) / row_count  # (batch, 1, tiles, TILE_SIZE, window_size)
    x = (offsets.abs() * (size / length).clamp_max(row_count)).clamp_max(BICUBIC_RADIUS)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = weights / weights.sum(4, keepdim=True).clamp_min(0.5)

    # Gathering whole rows is many times faster than gathering elements.
    planes = pixels.reshape(-1, row_count * column_count)[:, 0]
    plane_indices = torch.ones_like(planes, dtype=torch.int64).cumsum(0) - 1
    indices = rows.long() + row_count * plane_indices.reshape(-1, plane_count, 1, 1, 1)
    windows = pixels.reshape(-1, column_count).index_select(0, indices.flatten())
    windows = windows.float().reshape(-1, plane_count, tile_count, window_size, column_count)
    resampled = (weights @ windows).reshape(-1, plane_count, tile_count * TILE_SIZE, column_count)
    return resampled[:, :, :size] if size % TILE_SIZE else resampled


def average_cells(pixels: Tensor, cell_count: int) -> Tensor:
    """Return the means (batch, channels, cell_count, cell_count) of square cells.

    Args:
        pixels: float32, shape (batch, size, size, channels), where `cell_count` divides `size`.
        cell_count: The number of cells along each side.
    """
    size, channel_count = map(int, pixels.shape[2:])
    cell_size = size // cell_count
    strips = pixels.reshape(-1, cell_size, size * channel_count)
    row_sums = torch.ones(1, 1, cell_size).to(pixels) @ strips
    averaging = (torch.eye(channel_count).repeat(1, cell_size) / cell_size**2).to(pixels)
    cells = row_sums.reshape(-1, cell_count**2, cell_size * channel_count)
    return (averaging @ cells.transpose(1, 2)).reshape(-1, channel_count, cell_count, cell_count)


def average_neighbours(grey: Tensor) -> Tensor:
    """Return the 3 × 3 means of (batch, 1, cells, cells), with zeros beyond its edges."""
    ones = torch.ones(int(grey.shape[2]), int(grey.shape[2]), device=grey.device)
    band = ones.triu(-1).tril(1) / 3
    return band @ grey @ band
