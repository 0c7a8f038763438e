"""Resolution of the `compute` section to a device and a precision."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from fewsight.config.recipes import ComputeParams
from fewsight.errors import FewsightError
from fewsight.learners.parallel import limit_threads_to_cpu_quota
from fewsight.training.cuda_probe import find_cuda_error

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """The device and precision that training uses on this machine."""

    device: torch.device
    dtype: torch.dtype
    allows_quantization: bool  # for an export; a GPU gains nothing from 8 bits
    configured_device: str  # `compute.device`, which ONNX Runtime resolves separately

    @classmethod
    def from_params(cls, params: ComputeParams) -> Self:
        """Resolve "auto" values. Raises FewsightError if a required GPU is unusable."""
        limit_threads_to_cpu_quota()
        use_cuda = _should_use_cuda(params.device)
        if use_cuda:
            torch.backends.cudnn.deterministic = True
            has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_native_bfloat16 = (
                torch.cpu._is_avx512_bf16_supported()
            )  # emulation is slower than float32
        use_bfloat16 = params.precision == "bfloat16" or (
            params.precision == "auto" and has_native_bfloat16
        )
        return cls(
            torch.device("cuda" if use_cuda else "cpu"),
            torch.bfloat16 if use_bfloat16 else torch.float32,
            allows_quantization=params.precision == "auto" and not use_cuda,
            configured_device=params.device,
        )

    @property
    def is_cpu(self) -> bool:
        """Whether training runs on the CPU."""
        return self.device.type == "cpu"


def _should_use_cuda(configured_device: str) -> bool:
    if configured_device == "cpu":
        return False
    if not torch.cuda.is_available():
        if configured_device == "cuda":
            raise FewsightError('compute.device is "cuda", but PyTorch finds no GPU. Use "auto".')
        return False
    cuda_error = find_cuda_error()
    if cuda_error is None:
        return True
    if configured_device == "cuda":
        raise FewsightError(
            f'compute.device is "cuda", but {cuda_error}. Install a PyTorch build that supports '
            'this GPU, or set compute.device to "cpu".'
        )
    _warn_once(f'compute.device is "auto" and {cuda_error}. Training uses the CPU.')
    return False


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
