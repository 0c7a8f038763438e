"""Log-mean-exp pooling of a case's frame logits into one prediction.

Like a maximum, it lets two positive frames outweigh many negative ones. Like a mean, it depends on
neither the order nor the number of frames, so a healthy volume's score does not drift with scan
density. It is also a sum, so a long volume can be processed a few frames at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

SHARPNESS = 3.0
MAX_LOGIT = 25.0  # so that the sum of thousands of exponentials fits a float32


def exponentiate_logits(logits: Tensor) -> Tensor:
    """Return exp(SHARPNESS * logits) elementwise, which is the quantity that is averaged."""
    return (SHARPNESS * logits.clamp(-MAX_LOGIT, MAX_LOGIT)).exp()


def compute_pooled_logits(mean_exponential: Tensor) -> Tensor:
    """Convert a mean of `exponentiate_logits` back to logits, elementwise."""
    return mean_exponential.log() / SHARPNESS


def pool_cases(logits: Tensor, frame_counts: Sequence[int]) -> Tensor:
    """Pool logits (frames, classes) to (cases, classes), given each case's frame count."""
    return compute_pooled_logits(
        torch.stack(
            [
                frames.mean(0)
                for frames in exponentiate_logits(logits.float()).split(list(frame_counts))
            ]
        )
    )


class CasePoolingNetwork(nn.Module):
    """Wraps a frame-level network for training on case-level labels."""

    def __init__(self, network: Any) -> None:
        """Expose the `classifier` of `network`, which dropout hooks into."""
        super().__init__()
        self.network = network
        self.classifier = network.classifier

    def forward(self, cases: tuple[Tensor, Sequence[int]]) -> Tensor:
        """Map the concatenated frames and each case's frame count to logits (cases, classes)."""
        return pool_cases(self.network(cases[0]), cases[1])
