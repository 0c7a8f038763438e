"""Conv4 (Vinyals et al. 2016): four blocks of convolution, batch norm, ReLU and max pooling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsight.models.kernels.conv4 import convolve_3x3, convolve_pool_rectify, pool_with_moments

BLOCK_COUNT = 4


class Conv4(nn.Module):
    """A four-block convolutional classifier."""

    def __init__(
        self, classes: int, channels: int = 1, size: int = 84, filters: int = 64, fast: bool = True
    ) -> None:
        """Create the layers.

        Args:
            classes: Number of output logits.
            channels: Number of input channels.
            size: Height and width of the input, in pixels.
            filters: Number of filters per block.
            fast: Whether training on a CPU uses the exact fast path through each block.
        """
        super().__init__()
        map_size = size // 2**BLOCK_COUNT
        if map_size < 1:
            raise ValueError(f"Conv4 needs images of at least {2**BLOCK_COUNT} pixels, not {size}.")
        self.fast = fast
        input_channels = [channels] + [filters] * (BLOCK_COUNT - 1)
        # Batch norm subtracts the mean, and with it any bias of the convolution.
        self.convs = nn.ModuleList(
            nn.Conv2d(count, filters, 3, padding=1, bias=False) for count in input_channels
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(filters) for _ in input_channels)
        self.classifier = nn.Linear(filters * map_size**2, classes)

    def forward_features(self, images: Tensor) -> Tensor:
        """Map (batch, channels, size, size) to feature maps (batch, filters, rows, columns)."""
        fast = self.fast and images.is_cpu and not images.requires_grad
        fast = fast and not torch.is_autocast_enabled("cpu")
        x = images
        for conv, norm in zip(self.convs, self.norms, strict=True):
            if fast and norm.training:
                x = (_run_first_block if x is images else _run_later_block)(x, conv, norm)
            else:
                x = F.max_pool2d(F.relu(norm(conv(x))), 2)
        return x

    def forward(self, images: Tensor) -> Tensor:
        """Map float images (batch, channels, size, size) to logits (batch, classes)."""
        return self.classifier(self.forward_features(images).flatten(1))


def _run_first_block(images: Tensor, conv: Any, norm: Any) -> Tensor:
    """Run the first block with batch norm folded into the weights.

    A filter w over patches of mean m and covariance C has mean w·m and variance w·C·w, so the
    statistics need no pass over the convolution's output, the largest tensor of the network.
    """
    windows = F.pad(images, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
    patches = windows.permute(1, 4, 5, 0, 2, 3).reshape(9 * images.shape[1], -1)
    patch_mean = patches.mean(1)
    count = patches.shape[1]
    patches -= patch_mean[:, None]
    filters = conv.weight.flatten(1)
    mean = filters @ patch_mean
    variance = (filters @ (patches @ patches.T / count) * filters).sum(1).clamp_min(0)
    _update_running_statistics(norm, mean, variance, count)
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    weight = conv.weight * scale[:, None, None, None]
    return convolve_pool_rectify(
        images.to(memory_format=torch.channels_last), weight, norm.bias - scale * mean
    )


def _run_later_block(x: Tensor, conv: Any, norm: Any) -> Tensor:
    """Pool first, so that batch norm and ReLU process a quarter of the values.

    The maximum commutes with any increasing function, and batch norm is increasing once the sign of
    its scale has moved into the filter.
    """
    sign = torch.ones_like(norm.weight).copysign(norm.weight.detach())
    z = convolve_3x3(x, conv.weight * sign[:, None, None, None])
    pooled, mean, variance = pool_with_moments(z)
    _update_running_statistics(norm, sign * mean, variance, z[:, 0].numel())
    scale = sign * norm.weight * torch.rsqrt(variance + norm.eps)
    shift = norm.bias - scale * mean
    return torch.addcmul(shift[:, None, None], pooled, scale[:, None, None]).relu_()


@torch.no_grad()
def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update the buffers of `norm` as its own forward pass would."""
    norm.num_batches_tracked.add_(1)
    momentum = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, momentum)
    norm.running_var.lerp_(variance * count / (count - 1), momentum)
