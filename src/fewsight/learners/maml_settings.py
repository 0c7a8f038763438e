"""Hyperparameters and schedules of MAML and MAML++."""

import math
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class MamlSettings:
    """Hyperparameters of the learner. The defaults are MAML with the values of Yin et al.

    The six flags from `multi_step_loss` to `cosine_annealing` enable the changes of MAML++.
    """

    steps: int = 5
    inner_rate: float = 0.003
    outer_rate: float = 0.0002
    epochs: int = 250
    batches: int = 1  # meta-batches per epoch
    tasks: int = 10  # tasks per meta-batch
    gpu_tasks: int = 5  # tasks per GPU batch, except for Conv4; affects only memory use
    second_order: bool = True
    head: Literal["shared", "per_class"] = "shared"

    multi_step_loss: bool = False
    order_annealing: bool = False
    per_step_statistics: bool = False
    per_step_affine: bool = False
    learned_rates: bool = False
    cosine_annealing: bool = False

    multi_step_epochs: int = 10
    first_order_fraction: float = 0.2  # of the epochs: 50 of 250

    def __post_init__(self) -> None:
        """Raise ValueError for a value that is out of range."""
        for name in ("steps", "epochs", "batches", "tasks", "gpu_tasks", "multi_step_epochs"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("inner_rate", "outer_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}.")
        if not 0 <= self.first_order_fraction <= 1:
            raise ValueError(
                f"first_order_fraction must be from 0 to 1, not {self.first_order_fraction}."
            )
        if self.head not in ("shared", "per_class"):
            raise ValueError(f'head must be "shared" or "per_class", not "{self.head}".')

    def compute_step_weights(self, epoch: int) -> list[float]:
        """Return the outer-loss weight of the query loss after each inner step."""
        early_weight = max(1 - epoch / self.multi_step_epochs, 0.03) / self.steps
        weights = [early_weight if self.multi_step_loss else 0.0] * (self.steps - 1)
        return [*weights, 1 - sum(weights)]

    def is_second_order(self, epoch: int) -> bool:
        """Return whether `epoch` uses second-order gradients."""
        annealing = self.order_annealing and epoch < round(self.first_order_fraction * self.epochs)
        return self.second_order and not annealing

    def compute_outer_rate(self, progress: float) -> float:
        """Return the outer learning rate after a fraction `progress` of the meta-batches."""
        scale = (1 + math.cos(math.pi * progress)) / 2 if self.cosine_annealing else 1.0
        return self.outer_rate * scale


MAML = MamlSettings()
MAML_PLUS_PLUS = replace(
    MAML,
    inner_rate=0.001,
    multi_step_loss=True,
    order_annealing=True,
    per_step_statistics=True,
    per_step_affine=True,
    learned_rates=True,
    cosine_annealing=True,
)
