"""The token head: a small classifier on the backbone's patch tokens."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from fewsight.models.kernels.linear import FrozenLinear, apply_linear

INITIAL_WEIGHT_SCALE = 0.2  # small, so that detectors are learned and not left random
WHITENING_EXPONENT = 0.25  # 0 only standardises the tokens, and 0.5 whitens them fully
WHITENING_TOKENS_PER_IMAGE = 96  # approximate
VARIANCE_FLOOR = 0.3  # added to each eigenvalue, so that noise is not amplified


class TokenHead(nn.Module):
    """Linear detectors on each token, pooled over their strongest activations.

    Lesions are small, so mean pooling would dilute them. The token grid is split into
    `pooling_grid_size` squared interleaved sub-grids, and each detector outputs the mean of its
    maxima on those. That approximates top-k mean pooling at the cost of max pooling.
    """

    def __init__(
        self,
        embed_dim: int = 384,
        num_classes: int = 2,
        hidden_dim: int = 64,
        pooling_grid_size: int = 2,
    ) -> None:
        """Create `hidden_dim` detectors over tokens of `embed_dim` features."""
        super().__init__()
        self.pooling_grid_size = pooling_grid_size
        self.mean = nn.Buffer(torch.zeros(embed_dim))
        self.whitening = nn.Buffer(torch.eye(embed_dim))
        self.detectors = nn.Linear(embed_dim, hidden_dim)
        self.classifier = nn.Linear(hidden_dim, num_classes)
        self.detectors.weight.data *= INITIAL_WEIGHT_SCALE
        for parameter in (self.detectors.bias, *self.classifier.parameters()):
            parameter.data.zero_()

    def fit_whitening(self, tokens: Tensor) -> None:
        """Fit a partial whitening to `tokens` (batch, positions, embed_dim).

        It attenuates the directions of highest variance, which seldom represent a lesion.
        """
        # An odd stride visits every column of the grid.
        stride = max(3, tokens.shape[1] // WHITENING_TOKENS_PER_IMAGE | 1)
        sample = tokens.flatten(0, 1)[::stride].float()
        std, mean = torch.std_mean(sample, dim=0)
        std = std.clamp_min(1e-3)
        scaled = (sample - mean) / std
        eigenvalues, eigenvectors = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        gains = (eigenvalues + VARIANCE_FLOOR) ** -WHITENING_EXPONENT
        gains /= (gains**2 * eigenvalues).mean().clamp_min(1e-6).sqrt()
        self.mean.copy_(mean)
        self.whitening.copy_((eigenvectors * gains) @ eigenvectors.T / std)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens (batch, positions, embed_dim) to logits (batch, classes)."""
        weight, bias = self._fold_whitening()
        # A GPU batches the tasks instead of using the sparse gradient.
        compute_maxima = _MaxActivations.apply if tokens.is_cpu else _MaxActivations.forward
        max_activations = compute_maxima(tokens, weight.to(tokens.dtype), self.pooling_grid_size)[0]
        return self._classify_activations(max_activations.to(bias.dtype) + bias[:, None])

    def forward_with_evidence(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (batch, classes) and per-position logits (batch, positions, classes)."""
        activations = F.linear(tokens, *self._fold_whitening())
        max_activations = _pool_subgrids(activations, self.pooling_grid_size).flatten(2)
        return self._classify_activations(max_activations), self.classifier(F.gelu(activations))

    def _fold_whitening(self) -> tuple[Tensor, Tensor]:
        # Transforming the weights equals transforming the tokens, which are far more numerous.
        weight = self.detectors.weight @ self.whitening
        return weight, self.detectors.bias - (weight * self.mean).sum(1)

    def _classify_activations(self, max_activations: Tensor) -> Tensor:
        """Map (batch, hidden_dim, sub-grids) to logits (batch, classes)."""
        return self.classifier(F.gelu(max_activations).mean(2))


@torch.no_grad()
def merge_heads(heads: Sequence[TokenHead]) -> TokenHead:
    """Return one head whose logits are those of `heads`, concatenated, from one matrix product.

    The heads must have the same `pooling_grid_size`.
    """
    merged = deepcopy(heads[0])  # a new head would draw from the global random generator
    merged.mean.zero_()
    nn.init.eye_(merged.whitening)
    weights, biases = zip(*(head._fold_whitening() for head in heads), strict=True)
    merged.detectors = FrozenLinear(torch.cat(weights), torch.cat(biases))
    merged.classifier = FrozenLinear(
        torch.block_diag(*(head.classifier.weight for head in heads)),
        torch.cat([head.classifier.bias for head in heads]),
    )
    return merged


class _MaxActivations(Function):
    """Each detector's maxima, with a sparse gradient that sums only the argmax tokens."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tokens: Tensor, weight: Tensor, pooling_grid_size: int) -> tuple[Tensor, Tensor]:
        max_activations, argmax_indices = _pool_subgrids(
            apply_linear(tokens, weight), pooling_grid_size, return_indices=True
        )
        return max_activations.flatten(2), argmax_indices.flatten(2)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[0], output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[None, Tensor, None]:
        tokens, argmax_indices = ctx.saved_tensors
        batch_offsets = tokens.shape[1] * torch.arange(len(tokens), device=tokens.device)
        rows, weights = (
            t.transpose(0, 1).flatten(1)
            for t in (argmax_indices + batch_offsets[:, None, None], gradient)
        )
        summed = F.embedding_bag(rows, tokens.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return None, summed, None


def _pool_subgrids(
    activations: Tensor, pooling_grid_size: int, return_indices: bool = False
) -> Any:
    positions = int(activations.shape[1])
    hidden_dim = int(activations.shape[2])
    grid_size = round(positions**0.5)
    grid = activations.reshape(-1, grid_size, grid_size, hidden_dim).permute(0, 3, 1, 2)
    pool: Any = F.max_pool2d
    return pool(
        grid,
        grid_size // pooling_grid_size,
        1,
        dilation=pooling_grid_size,
        return_indices=return_indices,
    )
