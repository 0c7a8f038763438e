"""Synthetic OCT B-scans: rendering of a retina with one of two scanner models."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator, default_rng

from fewsight.data.phantoms.lesions import LESIONS
from fewsight.data.phantoms.retina import Layer, Retina, X, sample_healthy_retina
from fewsight.data.phantoms.texture import convert_to_uint8, sample_noise_field, sample_smooth_curve


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """The image size and noise characteristics of an OCT device."""

    shape: tuple[int, int]
    zoom: float  # axial
    speckle: float
    speckle_size: tuple[float, float]  # (height, width), in pixels
    noise_floor: float
    gamma: float


TARGET_SCANNER = Scanner(
    shape=(224, 256), zoom=1.2, speckle=0.13, speckle_size=(1.1, 1.5), noise_floor=0.07, gamma=1.05
)
SOURCE_SCANNER = Scanner(
    shape=(192, 288), zoom=1.45, speckle=0.17, speckle_size=(1.0, 2.2), noise_floor=0.11, gamma=0.9
)


def draw_oct(
    label: str, seed: int, *, focal: bool = False, scanner: Scanner = TARGET_SCANNER
) -> tuple[np.ndarray, np.ndarray]:
    """Render one synthetic B-scan.

    Args:
        label: A key of `LESIONS`, such as "CNV" or "NORMAL".
        seed: The random seed.
        focal: If True, there is one severe, compact lesion, anywhere in the middle of the scan.
        scanner: The device to simulate.

    Returns:
        The uint8 image and its boolean lesion mask, both of shape (height, width).
    """
    rng = default_rng(seed)
    return render_bscan(_sample_diseased_retina(rng, label, focal), scanner, rng)


def render_oct_patient(
    rng: Generator, label: str, image_count: int, scanner: Scanner
) -> list[np.ndarray]:
    """Render `image_count` scans of one retina, varying position, tilt, signal and speckle."""
    retina = _sample_diseased_retina(rng, label, focal=False)
    return [render_bscan(retina, scanner, rng)[0] for _ in range(image_count)]


def _sample_diseased_retina(rng: Generator, label: str, focal: bool) -> Retina:
    retina = sample_healthy_retina(rng)
    if focal:
        LESIONS[label](retina, rng, rng.uniform(-0.55, 0.55), rng.uniform(0.75, 0.95), 0.15)
    else:
        LESIONS[label](retina, rng, rng.uniform(-0.3, 0.3), rng.uniform(0.05, 1), 1)
    retina.smooth_inner_retina()
    return retina


def render_bscan(retina: Retina, scanner: Scanner, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 B-scan of `retina` and its boolean lesion mask, both of `scanner.shape`."""
    height, width = scanner.shape
    column_positions = np.linspace(-1, 1, width)
    x = rng.choice([-1, 1]) * rng.uniform(0.85, 1.1) * column_positions + rng.uniform(-0.15, 0.15)
    pixels_per_unit = (
        scanner.zoom * rng.uniform(0.88, 1.15) * height / 1000
    )  # per unit of thickness

    thickness = _resample_profiles(retina.thickness, x) * pixels_per_unit
    wall = (
        retina.curvature * (0.33 - x**2)
        + rng.normal(0, 35) * column_positions
        + 7 * sample_smooth_curve(rng, x, 0.7)
    )
    base_row = rng.uniform(0.48, 0.7) * height + wall * pixels_per_unit
    base_row += max(0, 4 - (base_row - thickness.sum(axis=0)).min())
    boundaries = base_row - np.vstack([thickness[::-1].cumsum(axis=0)[::-1], np.zeros(width)])

    rows = np.arange(height, dtype=np.float32)[:, None]
    tissue = _rasterize_layers(boundaries, _resample_profiles(retina.reflectivity, x), height)
    tissue += _render_choroid(
        rng, rows - base_row.astype(np.float32), retina.choroid * pixels_per_unit
    )
    mask = _rasterize_layers(boundaries, _resample_profiles(retina.diseased, x), height) > 0.5
    for spot in retina.spots:
        columns = np.flatnonzero(abs(x - spot.x) < spot.half_width)
        centre_rows = boundaries[spot.layer : spot.layer + 2, columns].mean(axis=0)
        radius = np.hypot(
            (x[columns] - spot.x) / spot.half_width,
            (rows - centre_rows) / (spot.half_height * pixels_per_unit),
        )
        opacity = (4 * (1 - radius)).clip(0, 1)
        tissue[:, columns] += opacity * (spot.reflectivity - tissue[:, columns])
        mask[:, columns] |= opacity > 0.5
    tissue *= 1 + 0.07 * sample_noise_field(rng, scanner.shape, (2.5, 3.5))
    is_shadowed = rows > boundaries[Layer.OUTER_NUCLEAR]
    tissue *= 1 - is_shadowed * np.interp(x, X, retina.vessels).astype(np.float32)
    return _simulate_detector(tissue, scanner, rng), mask


def _resample_profiles(profiles: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(x, X, profile) for profile in profiles])


def _rasterize_layers(boundaries: np.ndarray, values: np.ndarray, height: int) -> np.ndarray:
    """Fill the bands between `boundaries`, as a cumulative sum of steps down each column.

    Args:
        boundaries: Row coordinates, of shape (layer_count + 1, width).
        values: Shape (layer_count, width).
        height: The number of rows of the result.
    """
    width = boundaries.shape[1]
    steps = np.diff(values, axis=0, prepend=0, append=0)
    fraction, row = np.modf(boundaries.clip(0, height))
    flat_index = row.astype(int) * width + np.arange(width)
    size = (height + 2) * width
    gradient = np.bincount(flat_index.ravel(), (steps * (1 - fraction)).ravel(), size)
    gradient += np.bincount(flat_index.ravel() + width, (steps * fraction).ravel(), size)
    return gradient.reshape(-1, width)[:height].cumsum(axis=0, dtype=np.float32)


def _render_choroid(rng: Generator, depth: np.ndarray, thickness: float) -> np.ndarray:
    """Return the choroid's reflectivity, with dark vessel lumens, decaying into the sclera."""
    relative_depth = depth.clip(0) / thickness
    lumens = (sample_noise_field(rng, depth.shape, (4.5, 5)) * 0.5 + 0.3).clip(0, 1)
    vascular = (4 * relative_depth * (1.1 - relative_depth)).clip(0, 1)
    attenuation = np.exp(-0.55 * relative_depth - 0.25 * relative_depth**2)
    return (
        rng.uniform(0.46, 0.62)
        * (depth + 1).clip(0, 1)
        * attenuation
        * (1 - 0.45 * lumens * vascular)
    )


def _simulate_detector(tissue: np.ndarray, scanner: Scanner, rng: Generator) -> np.ndarray:
    """Apply blur, uneven signal strength, speckle and detector noise, and return uint8 pixels."""
    tissue[1:-1] += rng.uniform(0.08, 0.25) * np.diff(tissue, 2, axis=0)
    signal = rng.uniform(0.68, 1) * (
        1 + 0.06 * sample_smooth_curve(rng, np.linspace(0, 1, tissue.shape[1]), 2)
    )
    noise_floor = scanner.noise_floor * rng.uniform(0.5, 1.7)
    intensity = noise_floor + (1 - noise_floor) * tissue * signal.astype(np.float32)
    noise_std = rng.uniform(0.6, 1.3) * (scanner.speckle * 0.7 * intensity + 0.35 * noise_floor)
    intensity += noise_std * sample_noise_field(rng, scanner.shape, scanner.speckle_size)
    return convert_to_uint8(intensity.clip(0) ** (scanner.gamma * rng.uniform(0.88, 1.12)))
