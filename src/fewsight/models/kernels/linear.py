"""Gradient-free linear layers, through oneDNN where PyTorch has it.

PyTorch sends float32 matrix products to MKL, which leaves AVX-512 unused on AMD processors and is
then less than half as fast. These are the operators that PyTorch's own compiler substitutes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ONEDNN = torch.ops.mkldnn


class FrozenLinear(nn.Linear):
    """A linear layer with fixed weights, optionally followed by GELU."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        """Wrap `weight` (outputs, inputs) and `bias` (outputs,)."""
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = nn.Parameter(bias)
        self.gelu = gelu
        self._packed = None

    def reset_parameters(self) -> None:
        """Skip the random initialisation, which imports SymPy on the meta device."""

    def prepack_weights(self, row_count: int) -> None:
        """Reorder the weights for inputs of about `row_count` rows. This prevents tracing."""
        if _supports_onednn(self.weight):
            self._packed = _ONEDNN._reorder_linear_weight(self.weight, row_count)

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., inputs) to (..., outputs)."""
        if self._packed is not None:
            activation = "gelu" if self.gelu else "none"
            return _ONEDNN._linear_pointwise(x, self._packed, self.bias, activation, [], "none")
        return F.gelu(super().forward(x)) if self.gelu else super().forward(x)


def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.linear(x, weight)`, through oneDNN if no gradient or trace is needed."""
    if can_use_onednn(weight):
        return _ONEDNN._linear_pointwise(x, weight, None, "none", [], "none")
    return F.linear(x, weight)


def can_use_onednn(operand: Tensor) -> bool:
    """Return whether `apply_linear` would use oneDNN now, for the device and dtype of `operand`."""
    return _supports_onednn(operand) and not (torch.is_grad_enabled() or torch.jit.is_tracing())


def _supports_onednn(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    is_supported_bfloat16 = weight.dtype == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported()
    return is_supported_bfloat16 or weight.dtype == torch.float32
