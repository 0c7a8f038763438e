"""Unscaled dot-product attention, by the fastest kernel for the device and dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsight.models.kernels.linear import apply_linear, can_use_onednn


def apply_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return softmax(queries @ keys.T) @ values. All have the shape (batch, heads, tokens, dim)."""
    # The fused kernel is slower in CPU bfloat16, and traces to a less efficient graph.
    if torch.jit.is_tracing() or (queries.is_cpu and queries.dtype == torch.bfloat16):
        return (queries @ keys.transpose(2, 3)).softmax(3) @ values
    if not can_use_onednn(queries):
        return F.scaled_dot_product_attention(queries, keys, values, scale=1)
    heads = zip(*(t.flatten(0, 1).contiguous() for t in (queries, keys, values.mT)), strict=True)
    attended = [apply_linear(apply_linear(q, k).softmax(1), v) for q, k, v in heads]
    return torch.stack(attended).unflatten(0, queries.shape[:2])
