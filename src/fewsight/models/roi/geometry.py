"""Geometry primitives, written with operators that every ONNX runtime supports."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

RANSAC_SAMPLE_COUNT = 96  # minimal samples, with one point per coefficient
REFIT_COUNT = 3


@dataclass(frozen=True)
class CropBox:
    """The region of each image that the model sees, in fractions of the image size."""

    rows: Tensor  # (batch, 2): the start and length
    columns: Tensor  # (batch, 2): the start and length
    curve: Tensor | None = None  # (batch, 3): parabola coefficients of the column offsets

    def compute_column_offsets(self, count: int) -> Tensor:
        """Return vertical offsets (batch, count) at `count` evenly spaced image columns."""
        if self.curve is None:
            return torch.zeros_like(self.rows[:, :1]).expand(-1, count)
        return self.curve @ build_quadratic_basis(count, self.curve).T


def build_full_span(like: Tensor) -> Tensor:
    """Return the span (start 0, length 1) for each image of `like`, with shape (batch, 2)."""
    return torch.tensor([[0.0, 1.0]], device=like.device).expand(like.shape[0], 2)


def build_quadratic_basis(count: int, like: Tensor) -> Tensor:
    """Return 1, x and x² at evenly spaced x from -1 to 1, with shape (count, 3)."""
    x = 2 * compute_cell_centres(count, like) - 1
    return torch.stack([torch.ones_like(x), x, x * x], 1)


def fit_ransac(
    design: Tensor, target: Tensor, valid: Tensor, inlier_threshold: float
) -> tuple[Tensor, Tensor]:
    """Fit a linear model by RANSAC with fixed samples, then refine it with Tukey's biweight.

    Args:
        design: Shape (batch, points, terms).
        target: Shape (batch, points).
        valid: Prior weight of each point, from 0 to 1. Shape (batch, points).
        inlier_threshold: A point with a larger residual gets zero weight.

    Returns:
        Coefficients (batch, terms), and the final weight of each point (batch, points).
    """
    point_count = int(design.shape[1])
    term_count = int(design.shape[2])
    # Stratified sampling, so that the points of a sample are not clustered.
    positions = np.random.RandomState(0).rand(RANSAC_SAMPLE_COUNT, term_count) + np.arange(
        term_count
    )
    samples = (
        torch.eye(point_count)[(positions * point_count / term_count).astype(int)].sum(1).to(design)
    )
    system = torch.cat([design, target[..., None]], 2)
    products = (design[..., None] * system[:, :, None]).flatten(2)

    def fit_weighted(weights: Tensor) -> tuple[Tensor, Tensor]:  # (batch, fits, points)
        coefficients = _solve_normal_equations(
            (weights @ products).unflatten(2, (term_count, term_count + 1))
        )
        residuals = (coefficients @ design.transpose(1, 2) - target[:, None]) / inlier_threshold
        return coefficients, valid[:, None] * (1 - residuals * residuals).relu().square()

    coefficients, weights = fit_weighted(samples * valid[:, None])
    best = weights.sum(2).argmax(1, keepdim=True) == torch.arange(
        RANSAC_SAMPLE_COUNT, device=design.device
    )
    weights = best.float()[:, None] @ weights
    for _ in range(REFIT_COUNT):
        coefficients, weights = fit_weighted(weights)
    return coefficients[:, 0], weights[:, 0]


def _solve_normal_equations(system: Tensor) -> Tensor:
    """Solve (..., terms, terms + 1) by Gauss-Jordan elimination, since ONNX has no solver."""
    term_count = int(system.shape[-2])
    identity = torch.eye(term_count, term_count + 1).to(system)
    system = system + 1e-4 * identity
    for k in range(term_count):
        row = system[..., k : k + 1, :]
        row = row / row[..., k : k + 1].clamp_min(1e-5)
        system = system - (system[..., k : k + 1] - identity[:, k : k + 1]) * row
    return system[..., term_count]


def compute_quantile(values: Tensor, fraction: float) -> Tensor:
    """Return the quantile at `fraction` along the last axis."""
    return values.topk(max(1, round(int(values.shape[-1]) * (1 - fraction)))).values.amin(-1)


def measure_margins(present: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fractions of the last axis before the first and after the last present cell."""
    before = present.cumsum(-1)
    after = before[..., -1:] - before + present
    return 1 - before.clamp_max(1).mean(-1), 1 - after.clamp_max(1).mean(-1)


def soft_quantize(values: Tensor, step: float) -> Tensor:
    """Round to a multiple of `step`, so that a slight change at the retina's edge moves no pixel.

    The transitions are steep but continuous, so that two runtimes agree on them.
    """
    below = (values / step).floor()
    return step * (below + apply_ramp(values / step - below, 0.48, 0.52))


def compute_cell_centres(count: int, like: Tensor) -> Tensor:
    """Return the centres (count,) of equal cells from 0 to 1, on the device of `like`."""
    return (torch.arange(count, device=like.device) + 0.5) / count


def apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Map `low` to 0 and `high` to 1 linearly, clamping outside that range."""
    return ((values - low) / (high - low)).clamp(0, 1)
