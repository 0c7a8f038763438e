"""The tissue of a B-scan, found by a flood fill from the retina's band and from wide layers.

The fill follows domes, cysts and the inner retina beyond a dark layer. A detached retina is a wide
layer of its own. Text and icons are neither wide nor attached, so they are not tissue.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsight.models.roi.geometry import soft_quantize
from fewsight.models.roi.resampling import average_neighbours

# Contrast is 0 in the vitreous and 1 in the brightest layer.
TISSUE_CONTRAST = 0.2
LAYER_CONTRAST = 0.3
MIN_RPE_CONTRAST = 0.3
RPE_TO_PEAK_RATIO = 0.6  # within a column; the choroid, which would dilute the crop, is dimmer
MIN_LAYER_WIDTH = 0.3  # of the image width
FILL_STEPS = 14  # they reach three quarters of the image height, and half of its width
TOP_MARGIN = 0.04  # of the image height
BOTTOM_MARGIN = 0.03


def find_tissue(mean_contrast: Tensor, min_contrast: Tensor, band: Tensor) -> tuple[Tensor, Tensor]:
    """Return masks of all tissue, and of its reflective part.

    Args:
        mean_contrast: Contrast of each cell's mean. All shapes are (batch, 1, cells, cells).
        min_contrast: Contrast of each cell's minimum.
        band: 1 for the cells of the retina's band, otherwise 0.
    """
    contrast = average_neighbours(mean_contrast)
    candidates = (contrast > TISSUE_CONTRAST).float()
    # The fill runs at half resolution, which takes an eighth of the time.
    passable = F.max_pool2d(candidates, 2)
    filled = torch.maximum(F.max_pool2d(candidates * band, 2), _find_wide_layers(min_contrast))
    for _ in range(FILL_STEPS):
        filled = F.max_pool2d(filled, (7, 5), 1, (3, 2)) * passable
    tissue = F.interpolate(filled, scale_factor=2.0) * candidates
    column_peaks = (tissue * contrast).amax(2, keepdim=True)
    thresholds = (RPE_TO_PEAK_RATIO * column_peaks).clamp_min(MIN_RPE_CONTRAST)
    return tissue, tissue * (contrast > thresholds)


def measure_extent(upper: Tensor, lower: Tensor, depths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the depths just above mask `upper` and just below mask `lower`, each (batch, 1).

    For an empty mask, the first result is above 1 and the second is below 0.
    """
    step = 2 / int(upper.shape[2])
    top = (depths + 8 * (1 - upper)).amin((2, 3))
    bottom = (depths - 8 * (1 - lower)).amax((2, 3))
    return soft_quantize(top - TOP_MARGIN, step), soft_quantize(bottom + BOTTOM_MARGIN, step)


def _find_wide_layers(min_contrast: Tensor) -> Tensor:
    """Return a half-resolution mask of solid structures that span MIN_LAYER_WIDTH."""
    solid = F.max_pool2d((average_neighbours(min_contrast) > LAYER_CONTRAST).float(), 2)
    radius = round(MIN_LAYER_WIDTH * int(solid.shape[3]) / 2)
    thickened = F.max_pool2d(solid, (7, 1), 1, (3, 0))  # so that a tilted layer counts
    coverage = F.avg_pool2d(thickened, (1, 2 * radius + 1), 1, (0, radius))
    return solid * (coverage > 0.9)
