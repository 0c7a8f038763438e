"""Localisation of the retinal band in a B-scan: a centre-line parabola and a vertical extent.

Text and icons are narrow, lie off the parabola, and are separated from the band by dark rows. So is
some tissue, which the band is then extended to include.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewsight.models.roi.geometry import (
    CropBox,
    apply_ramp,
    build_full_span,
    build_quadratic_basis,
    compute_cell_centres,
    compute_quantile,
    fit_ransac,
    soft_quantize,
)
from fewsight.models.roi.tissue import find_tissue, measure_extent

WHITE_LEVEL = 235.3  # scanners pad registered B-scans with white
EDGE_MASK_WIDTH = 0.005  # of the width
RETINA_THICKNESS = 0.13  # of the height: about a retina's, and more than a line of text's
INLIER_THRESHOLD = 0.1  # of the height
DARK_ROW_LEVEL = 0.3  # of the way from the background to the brightest row
MIN_GAP_HEIGHT = 0.04  # of the height: this many dark rows end the band
TOP_MARGIN = 0.08
BOTTOM_MARGIN = 0.03  # margins are fractions of the height, for membranes and the choroid
VITREOUS_AREA = 0.06  # of the image: the darkest cells above the curve give the vitreous level
MAX_HEIGHT = 0.951  # of a straightened band; a taller one is cropped without straightening


def detect_padding(grey: Tensor) -> Tensor:
    """Return a dilated mask of the white that touches an edge of (batch, 1, rows, columns)."""
    darker = (grey < WHITE_LEVEL).float()
    counts = []
    # From the sides, only tall regions count: a saturated retinal layer also reaches them.
    for axis, non_white in ((2, darker), (3, F.max_pool2d(darker, (9, 1), 1, (4, 0)))):
        before = non_white.cumsum(axis)
        counts += [before, non_white.sum(axis, keepdim=True) - before + non_white]
    min_count = torch.minimum(torch.minimum(*counts[:2]), torch.minimum(*counts[2:]))
    dilated = F.max_pool2d((1 - min_count).relu(), 3, 1, 1)
    return F.pad(
        dilated[:, :, 1:-1, 1:-1], (1, 1, 1, 1), value=1
    )  # an edge cell can hold thin padding


def mask_side_columns(pixels: Tensor) -> Tensor:
    """Zero the outermost columns of (..., columns), which can hold a strip of white padding."""
    distances = 0.5 - (compute_cell_centres(int(pixels.shape[-1]), pixels) - 0.5).abs()
    return pixels * (distances > EDGE_MASK_WIDTH)


def find_retina_band(darkest: Tensor, mean: Tensor, valid_mask: Tensor) -> CropBox:
    """Return the crop box that holds all of each B-scan's retina.

    Args:
        darkest: Each cell's minimum, 0 to 255, which thin text does not reach. Shape
            (batch, 1, cells, cells).
        mean: Each cell's mean, which thin tissue does reach. Same shape.
        valid_mask: 1 for a cell that is not padding, otherwise 0. Same shape.
    """
    cells = int(darkest.shape[2])
    darkest = darkest * valid_mask
    curve = _fit_curve(darkest)
    offsets = curve @ build_quadratic_basis(cells, darkest).T
    straightened = straighten_columns(
        torch.cat([darkest, mean * valid_mask, valid_mask], 1), offsets
    )
    is_valid_row = straightened[:, 2].mean(2) > 0.3  # other rows are mostly padding
    profile, low, high = _measure_profile(straightened[:, 0], is_valid_row)
    top, bottom = _find_gaps((profile - low) / (high - low + 1))

    rows = compute_cell_centres(cells, darkest)[:, None]
    depths = rows - offsets[:, None, None]
    _, mean_low, mean_high = _measure_profile(straightened[:, 1], is_valid_row)
    vitreous = torch.minimum(_measure_vitreous(mean, valid_mask * (depths < 0.5)), mean_low)
    tissue, reflective = find_tissue(
        _normalize_contrast(mean * valid_mask, vitreous, mean_high),
        _normalize_contrast(darkest, low, high),
        ((depths > top[..., None, None]) & (depths < bottom[..., None, None])).float(),
    )
    start, end = measure_extent(tissue, reflective, depths)
    start = torch.minimum(start, top - TOP_MARGIN)
    end = torch.maximum(end, bottom + BOTTOM_MARGIN)

    # A parabola that follows a dome can spread the retina over more rows than the image has.
    is_curved = end - start < MAX_HEIGHT
    flat_start, flat_end = measure_extent(tissue, tissue, rows)
    start = torch.where(is_curved, start, flat_start.clamp_min(0))
    end = torch.where(is_curved, end, flat_end.clamp_max(1))
    # Straightening keeps only rows from 0 to 1, so the curve shifts to keep the span within them.
    shift = soft_quantize(start.clamp_max(0) + (end - 1).clamp_min(0), 1 / cells)
    curve = curve * is_curved + F.pad(shift, (0, 2))

    has_background = (low < 0.7 * high) & (end > start)
    span = torch.cat([start - shift, end - start], 1)
    full_span = build_full_span(darkest)
    return CropBox(torch.where(has_background, span, full_span), full_span, curve * has_background)


def _fit_curve(grey: Tensor) -> Tensor:
    """Return coefficients (batch, 3) of the parabola through each column's brightest layer."""
    cells = int(grey.shape[2])
    coordinates = compute_cell_centres(cells, grey)
    layer = (1 - (coordinates[:, None] - coordinates).abs() / RETINA_THICKNESS).relu()
    max_responses, rows = ((1024 * layer).round() @ grey[:, 0].round()).max(
        1
    )  # integer sums are exact
    valid = (max_responses > 0.5 * compute_quantile(max_responses, 0.5)[:, None]).float()
    design = build_quadratic_basis(cells, grey).expand(grey.shape[0], cells, 3)
    curve, _ = fit_ransac(design, (rows + 0.5) / cells - 0.5, valid, INLIER_THRESHOLD)
    return soft_quantize(curve, 2 / cells)


def _measure_profile(straightened: Tensor, is_valid_row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's brightness (batch, cells), and the background and peak (batch, 1)."""
    profile = _smooth_profile(compute_quantile(straightened, 0.9))
    is_central = (
        compute_cell_centres(int(straightened.shape[1]), straightened) - 0.5
    ).abs() < RETINA_THICKNESS
    high = (profile * is_central).amax(1, keepdim=True)
    low = compute_quantile(torch.where(is_valid_row, profile, high), 0.1)[:, None]
    return profile, low, high


def _find_gaps(profile: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the first dark gaps above and below the middle row begin, each (batch, 1)."""
    cells = int(profile.shape[1])
    dark = 1 - apply_ramp(profile, DARK_ROW_LEVEL - 0.05, DARK_ROW_LEVEL + 0.05)
    width = 2 * round(MIN_GAP_HEIGHT * cells / 2) + 1
    gaps = F.max_pool1d(-F.max_pool1d(-dark[:, None], width, 1, width // 2), width, 1, width // 2)
    halves = gaps[:, 0, : cells // 2].flip(1), gaps[:, 0, cells // 2 :]
    up, down = (
        soft_quantize((1 - half.cumsum(1)).relu().sum(1) + 0.5, 2) / cells for half in halves
    )
    return 0.5 - up[:, None], 0.5 + down[:, None]


def _measure_vitreous(grey: Tensor, is_above_curve: Tensor) -> Tensor:
    """Return its grey level (batch, 1), also where tissue crosses every row of the image."""
    levels = F.avg_pool2d(grey + 1000 * (1 - is_above_curve), 2)
    return -compute_quantile(-levels.flatten(2), 1 - VITREOUS_AREA)


def _normalize_contrast(grey: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (grey - low[..., None, None]) / (high - low + 1).clamp_min(1)[..., None, None]


def straighten_columns(pixels: Tensor, column_offsets: Tensor) -> Tensor:
    """Shift each column up by its offset, filling with zeros.

    ONNX Runtime's GridSample would take five times as long.

    Args:
        pixels: Shape (batch, channels, rows, columns).
        column_offsets: Fractions of the height, shape (batch, columns).
    """
    channels = int(pixels.shape[1])
    height = int(pixels.shape[2])
    shift = height * column_offsets[:, None, None]
    rows = torch.arange(1, height + 2, device=pixels.device)[:, None] + shift.floor().long()
    rows = rows.clamp(0, height + 1).expand(-1, channels, -1, -1)
    shifted = F.pad(pixels, (0, 0, 1, 1)).gather(2, rows)
    above = shifted[:, :, :-1]
    below = shifted[:, :, 1:]
    return above + (shift - shift.floor()) * (below - above)


def _smooth_profile(profile: Tensor) -> Tensor:
    return F.avg_pool1d(profile[:, None], 5, 1, 2, count_include_pad=False)[:, 0]
