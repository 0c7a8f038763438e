"""Token pruning, which lets a head train on a quarter of a large photograph's patch tokens.

A head max-pools linear detectors, and a linear function is largest at an outlying token. Most of a
photograph's tokens show similar healthy retina, lie near the image's mean, and are never a maximum.
"""

import math

import torch
from torch import Tensor

MIN_GRID_SIZE = 32  # 448 px; smaller grids have too little redundancy


def can_prune_tokens(grid_size: int, pooling_grid_size: int) -> bool:
    """Return whether the grid is large, and its pooling sub-grids can each be halved."""
    return grid_size >= MIN_GRID_SIZE and grid_size % (2 * pooling_grid_size) == 0


def prune_tokens(tokens: Tensor, pooling_grid_size: int) -> Tensor:
    """Keep the quarter of each pooling sub-grid that is farthest from the image's mean token.

    Args:
        tokens: Shape (batch, positions, embed_dim), where the positions form a square grid.
        pooling_grid_size: Stride of the interleaved sub-grids, as in `TokenHead`.

    Returns:
        Shape (batch, positions / 4, embed_dim): a square grid with the same sub-grids.
    """
    batch_size, position_count, embed_dim = tokens.shape
    stride = pooling_grid_size
    side = math.isqrt(position_count) // stride

    def group_by_subgrid(values: Tensor) -> Tensor:
        """Map (batch, positions) to (batch, stride, stride, side * side)."""
        return values.reshape(-1, side, stride, side, stride).permute(0, 2, 4, 1, 3).flatten(3)

    values = tokens.float()
    distances = (values - values.mean(1, keepdim=True)).norm(dim=2)
    ranking = group_by_subgrid(distances).argsort(dim=3, descending=True, stable=True)
    positions = torch.arange(position_count, device=tokens.device).expand(batch_size, -1)
    kept = group_by_subgrid(positions).gather(3, ranking[..., : side * side // 4])
    kept = kept.unflatten(3, (side // 2, side // 2)).permute(0, 3, 1, 4, 2).flatten(1)
    return tokens.gather(1, kept[..., None].expand(-1, -1, embed_dim))
