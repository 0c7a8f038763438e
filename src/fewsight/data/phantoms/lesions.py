"""Macular lesions.

Each function modifies a `Retina` in place around position `x`. `severity` is from 0 to 1. `extent`,
also from 0 to 1, scales how far the lesion may reach from `x`.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from fewsight.data.phantoms.retina import Layer, Retina, Spot, X
from fewsight.data.phantoms.texture import compute_dome, compute_gaussian, sample_smooth_curve

_PHOTORECEPTORS = slice(Layer.LIMITING_MEMBRANE, Layer.FLUID)


def add_no_lesion(retina: Retina, rng: Generator, x: float, severity: float, extent: float) -> None:
    """Leave the retina unchanged."""


def add_drusen(retina: Retina, rng: Generator, x: float, severity: float, extent: float) -> None:
    """Add drusen: small elevations under the pigment epithelium, with no fluid."""
    elevation = (9 + 26 * severity) * compute_dome(X, x, 0.05 + 0.07 * severity)
    for offset in rng.uniform(-0.6, 0.6, rng.integers(1, 3 + int(6 * severity))):
        size = rng.uniform(0.3, 1) * severity
        druse = (7 + 22 * size) * compute_dome(X, x + extent * offset, 0.04 + 0.07 * size)
        elevation = np.maximum(elevation, druse)
    retina.thicken_layer(Layer.DEPOSIT, elevation, rng.uniform(0.38, 0.55))
    retina.compress_layer(Layer.OUTER_NUCLEAR, 0.4 * elevation)
    retina.diseased[Layer.ELLIPSOID : Layer.DEPOSIT] |= retina.diseased[Layer.DEPOSIT]


def add_neovascularisation(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add a wide, irregular pigment epithelial detachment, under bright tissue and fluid."""
    width = (0.17 + 0.33 * severity) * (0.5 + 0.5 * extent)
    outline = compute_dome(X, x, width)
    irregularity = (1 + 0.16 * sample_smooth_curve(rng, X, 5)).clip(0.3)
    retina.thicken_layer(
        Layer.DEPOSIT, (14 + 60 * severity) * outline * irregularity, rng.uniform(0.3, 0.55)
    )
    fluid = compute_dome(X, x + rng.choice([-0.8, 0.8]) * width, 0.7 * width)
    retina.thicken_layer(Layer.FLUID, (5 + 50 * severity) * rng.uniform(0.3, 1) * fluid)
    tissue = compute_dome(X, x + rng.uniform(-0.3, 0.3) * width, 0.7 * width)
    retina.thicken_layer(Layer.OUTER_SEGMENT, (4 + 32 * severity) * tissue * irregularity[::-1])
    retina.blend_reflectivity(_PHOTORECEPTORS, (1.5 * outline).clip(0, 0.5 + 0.4 * severity), 0.55)
    retina.blend_reflectivity(slice(Layer.PIGMENT, Layer.DEPOSIT), 0.7 * severity * outline, 0.6)
    retina.compress_layer(Layer.OUTER_NUCLEAR, 14 * outline)
    retina.diseased[Layer.ELLIPSOID : Layer.DEPOSIT] |= retina.diseased[Layer.DEPOSIT]
    if severity > 0.5 and rng.random() < 0.4:
        _add_cysts(retina, rng, x, 0.6 * width, 0.3 * severity, Layer.INNER_NUCLEAR)


def add_oedema(retina: Retina, rng: Generator, x: float, severity: float, extent: float) -> None:
    """Add diabetic macular oedema: thickening, cysts and exudates, on a flat base."""
    width = (0.14 + 0.3 * severity) * (0.4 + 0.6 * extent)
    _add_cysts(retina, rng, x, width, severity, Layer.OUTER_NUCLEAR)
    if severity > 0.35:
        _add_cysts(retina, rng, x, width, 0.4 * severity, Layer.INNER_NUCLEAR)
    _add_exudates(retina, rng, x, 1.6 * width, int(rng.integers(3 + int(7 * severity))))
    retina.blend_reflectivity(_PHOTORECEPTORS, 0.6 * severity * compute_gaussian(X, x, width), 0.35)
    if severity > 0.6 and rng.random() < 0.3:
        retina.thicken_layer(Layer.FLUID, 30 * severity * compute_dome(X, x, 0.14))


def add_degeneration(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add age-related macular degeneration: drusen and outer retinal atrophy."""
    add_drusen(retina, rng, x, severity, extent)
    atrophy = compute_dome(X, x + extent * rng.uniform(-0.3, 0.3), 0.1 + 0.2 * severity)
    retina.blend_reflectivity(_PHOTORECEPTORS, severity * atrophy, 0.3)
    retina.compress_layer(Layer.OUTER_NUCLEAR, 25 * severity * atrophy)


def add_retinopathy(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add diabetic retinopathy: scattered exudates and a few small cysts."""
    _add_cysts(retina, rng, x, 0.1 + 0.15 * extent, 0.45 * severity, Layer.OUTER_NUCLEAR)
    _add_exudates(retina, rng, x, 0.15 + 0.5 * extent, 5 + int(12 * severity))


def add_serous_detachment(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add central serous chorioretinopathy: a smooth serous detachment and a thick choroid."""
    retina.thicken_layer(
        Layer.FLUID, (18 + 90 * severity) * compute_dome(X, x, 0.2 + 0.3 * severity)
    )
    retina.choroid *= 1.4


def add_vein_occlusion(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add a vein occlusion: one-sided oedema, shadowed by a hyperreflective inner retina."""
    x += extent * rng.choice([-0.3, 0.3])
    profile = compute_gaussian(X, x, 0.2 + 0.2 * extent)
    retina.thicken_layer(Layer.INNER_PLEXIFORM, (8 + 25 * severity) * profile)
    retina.blend_reflectivity(slice(Layer.GANGLION, Layer.INNER_NUCLEAR), 0.8 * profile, 0.72)
    _add_cysts(retina, rng, x, 0.15 + 0.2 * extent, severity, Layer.OUTER_NUCLEAR)
    retina.vessels = np.maximum(retina.vessels, 0.5 * severity * profile)


def add_traction(retina: Retina, rng: Generator, x: float, severity: float, extent: float) -> None:
    """Add myopic traction maculopathy: high curvature and outer retinoschisis."""
    width = 0.25 + 0.45 * extent
    schisis = (20 + 55 * severity) * compute_dome(X, x, width)
    retina.thicken_layer(Layer.OUTER_NUCLEAR, schisis)
    bridges = (sample_smooth_curve(rng, X, 28) - 0.4).clip(0, 1)
    retina.reflectivity[Layer.OUTER_NUCLEAR] += (schisis > 8) * (0.35 * bridges - 0.13)
    retina.thicken_layer(Layer.MEMBRANE, 4.0 * (abs(X - x) < width))
    retina.thicken_layer(
        Layer.GAP, 9 * compute_dome(X, x, width) * sample_smooth_curve(rng, X, 6).clip(0)
    )
    retina.curvature += 70
    retina.choroid *= 0.45


def add_haemorrhage(
    retina: Retina, rng: Generator, x: float, severity: float, extent: float
) -> None:
    """Add a preretinal haemorrhage: hyperreflective blood that shadows the layers below it."""
    blood = compute_dome(X, x, 0.14 + 0.22 * severity)
    retina.thicken_layer(Layer.MEMBRANE, (20 + 65 * severity) * blood, 0.7)
    shadow = (2 * blood).clip(0, 0.4 + 0.4 * severity)
    retina.reflectivity[Layer.NERVE_FIBRE : Layer.OUTER_NUCLEAR] *= 1 - shadow
    retina.vessels = np.maximum(retina.vessels, shadow)


def _add_cysts(
    retina: Retina, rng: Generator, x: float, width: float, severity: float, layer: Layer
) -> None:
    retina.thicken_layer(layer, (7 + 80 * severity) * compute_gaussian(X, x, width))
    count = 2 + int(5 * severity + 4 * width)
    for offset in np.linspace(-0.75, 0.75, count) + rng.uniform(-0.7, 0.7, count) / count:
        centre = x + width * offset * min(1, count / 5)
        layer_thickness = float(np.interp(centre, X, retina.thickness[layer]))
        half_height = layer_thickness * rng.uniform(0.65, 1) * min(0.48, 0.2 + 0.5 * severity)
        half_width = min(width / count, 0.016 + 0.06 * severity) * rng.uniform(0.6, 1.4)
        retina.spots.append(Spot(centre, layer, half_width, half_height, rng.uniform(0.03, 0.12)))
    retina.reflectivity[layer] += 0.12 * compute_gaussian(X, x, width)


def _add_exudates(retina: Retina, rng: Generator, x: float, width: float, count: int) -> None:
    for offset in rng.uniform(-width, width, count):
        layer = Layer(int(rng.integers(Layer.INNER_NUCLEAR, Layer.LIMITING_MEMBRANE)))
        size = rng.uniform(0.6, 1.4)
        retina.spots.append(Spot(x + offset, layer, 0.012 * size, 5 * size, 0.9))


LESIONS: dict[str, Callable[[Retina, Generator, float, float, float], None]] = {
    "AMD": add_degeneration,
    "CNV": add_neovascularisation,
    "CSC": add_serous_detachment,
    "DME": add_oedema,
    "DR": add_retinopathy,
    "DRUSEN": add_drusen,
    "MTM": add_traction,
    "NORMAL": add_no_lesion,
    "PH": add_haemorrhage,
    "RVO": add_vein_occlusion,
}
