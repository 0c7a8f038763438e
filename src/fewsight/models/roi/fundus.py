"""Localisation of a fundus camera's circular field of view from its rim.

Images are resized to a square, so the field is an axis-aligned ellipse, which the sensor may
truncate. Notches, text and icons do not lie on that ellipse, so they do not affect the fit.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsight.models.roi.geometry import (
    CropBox,
    apply_ramp,
    compute_cell_centres,
    compute_quantile,
    fit_ransac,
    measure_margins,
    soft_quantize,
)

KEPT_RADIUS_FRACTION = (
    0.93  # of the radius: the rim carries the camera's flare and the blur of its mask
)
DARK_FRACTION = 0.15  # of the brightness in the middle
MIN_CORNER_DIFFERENCE = 6.3  # grey levels from the colour of the corners
WHITE_LEVEL = 235.3
INLIER_THRESHOLD = 0.05  # about 2% of the radius
MIN_RIM_FRACTION = 0.15  # of the rows' two ends must lie on the ellipse
CLEAR_RIM_FRACTION = 0.6  # of the foreground's edge; an optic disc's glow reaches about 0.5


@dataclass(frozen=True)
class FieldOfView:
    """An ellipse per image. Coordinates are (y, x), from -1 to 1."""

    centre: Tensor  # (batch, 2)
    radii: Tensor  # (batch, 2); huge where no field was found
    rim_fraction: Tensor  # (batch,): fraction of the foreground's edge on the ellipse, or 0

    def compute_mask(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return a soft mask (batch, rows, columns) at fractional coordinates (batch, count)."""
        y_squared, x_squared = (
            (
                (2 * coordinates - 1 - self.centre[:, axis, None]) / self.radii[:, axis, None]
            ).square()
            for axis, coordinates in enumerate((rows, columns))
        )
        return 1 - apply_ramp(
            y_squared[:, :, None] + x_squared[:, None],
            (KEPT_RADIUS_FRACTION - 0.02) ** 2,
            KEPT_RADIUS_FRACTION**2,
        )


def find_field_of_view(thumbnail: Tensor) -> tuple[FieldOfView, CropBox]:
    """Return the field and crop box of `thumbnail` (batch, channels, cells, cells), 0 to 255."""
    foreground, has_dark_background = _compute_foreground_mask(thumbnail)
    cells = int(thumbnail.shape[2])
    left, right = measure_margins(foreground)
    gaps = torch.cat([left, right], 1)
    valid = apply_ramp(gaps * cells, 0.5, 1) * apply_ramp(foreground.sum(2), 2, 3).repeat(1, 2)
    x = torch.cat([2 * left - 1, 1 - 2 * right], 1)
    y = (2 * compute_cell_centres(cells, x) - 1).repeat(2).expand_as(x)
    fit, weights = fit_ransac(
        torch.stack([-y * y, y, x, torch.ones_like(x)], 2), x * x, valid, INLIER_THRESHOLD
    )

    squared_aspect_ratio = fit[:, 0].clamp(0.1, 10)  # (x radius / y radius) squared
    centre = torch.stack([fit[:, 1] / squared_aspect_ratio, fit[:, 2]], 1) / 2
    x_radius_squared = (
        fit[:, 3] + squared_aspect_ratio * centre[:, 0].square() + centre[:, 1].square()
    ).clamp_min(1e-4)
    radii = torch.stack([x_radius_squared / squared_aspect_ratio, x_radius_squared], 1).sqrt()
    centre = soft_quantize(centre, 2 / cells)
    radii = soft_quantize(radii, 2 / cells)
    rim = weights.sum(1) / valid.sum(1).clamp_min(1)
    has_field = (weights.sum(1) > MIN_RIM_FRACTION * 2 * cells) & (
        has_dark_background | (rim > CLEAR_RIM_FRACTION)
    )
    has_field = (
        has_field
        & (fit[:, 0] == squared_aspect_ratio)
        & (radii.amin(1) > 0.25)
        & (centre.abs().amax(1) < 0.6)
    )
    centre = centre * has_field[:, None]
    radii = torch.where(has_field[:, None], radii, 100)
    field = FieldOfView(centre, radii, rim * has_field)
    return field, _compute_crop_box(field, foreground)


def _compute_foreground_mask(thumbnail: Tensor) -> tuple[Tensor, Tensor]:
    """Return the foreground mask, and whether the corners are dark.

    A foreground cell is not dark, white, part of a thin structure or the colour of the corners.
    """
    cells = int(thumbnail.shape[2])
    brightness = thumbnail.amax(1)
    edge = cells // 16
    third = cells // 3
    middle = compute_quantile(brightness[:, third:-third:2, third:-third:2].flatten(1), 0.75)
    ends = torch.cat([thumbnail[:, :, :edge], thumbnail[:, :, -edge:]], 2)
    corners = compute_quantile(torch.cat([ends[..., :edge], ends[..., -edge:]], 3).flatten(2), 0.5)
    corner_difference = (thumbnail - corners[..., None, None]).abs().amax(1)
    white = thumbnail.amin(1) > WHITE_LEVEL
    local_maximum = F.max_pool2d((brightness * ~white)[:, None], 3, 1, 1)[:, 0]
    local_maximum = torch.minimum(local_maximum, middle[:, None, None])
    level = torch.maximum(
        DARK_FRACTION * middle[:, None, None], local_maximum / 2
    )  # halfway up the rim
    foreground = (brightness > level + 0.01) & (corner_difference > MIN_CORNER_DIFFERENCE)
    foreground = (foreground & ~white).float()[:, None]
    opened = F.max_pool2d(-F.max_pool2d(-foreground, 5, 1, 2), 5, 1, 2)[:, 0]
    return opened, corners.amax(1) < 2 * DARK_FRACTION * middle


def _compute_crop_box(field: FieldOfView, foreground: Tensor) -> CropBox:
    """Return the kept ellipse's bounding box, less any straight bars that truncate it."""
    cells = int(foreground.shape[1])
    coordinates = compute_cell_centres(cells, foreground).expand(foreground.shape[0], cells)
    field_mask = field.compute_mask(coordinates, coordinates)
    spans = []
    for axis in (0, 1):
        foreground_fraction = (foreground * field_mask).sum(2 - axis) / field_mask.sum(
            2 - axis
        ).clamp_min(1)
        bars = [
            (bar + 1.5 / cells) * (bar > 0)
            for bar in measure_margins((foreground_fraction > 0.2).float())
        ]
        middle = (field.centre[:, axis] + 1) / 2
        half = KEPT_RADIUS_FRACTION * field.radii[:, axis] / 2
        # A bar counts only where it reaches well into the ellipse, and leaves half of it.
        start, end = (
            torch.where(
                (bar > edge + 3.5 / cells) & (bar < edge + half / 2) & (field.rim_fraction > 0),
                bar,
                edge.relu(),
            )
            for bar, edge in zip(bars, (middle - half, 1 - middle - half), strict=True)
        )
        spans.append(torch.stack([start, 1 - end - start], 1))
    return CropBox(*spans)
