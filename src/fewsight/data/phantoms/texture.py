"""Smooth random fields and 1D profiles, from which the phantoms are built."""

import numpy as np
from numpy.random import Generator
from PIL import Image


def sample_noise_field(
    rng: Generator, shape: tuple[int, int], feature_size: tuple[float, float]
) -> np.ndarray:
    """Return smooth noise with a standard deviation of about 1.

    Args:
        rng: The random generator.
        shape: The (height, width) of the result.
        feature_size: The (height, width) of the noise features, in pixels.
    """
    grid_shape = [int(size / step) + 2 for size, step in zip(shape, feature_size, strict=True)]
    coarse = Image.fromarray(rng.standard_normal(grid_shape, dtype=np.float32))
    return np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC))


def sample_smooth_curve(rng: Generator, x: np.ndarray, max_frequency: float) -> np.ndarray:
    """Return a sum of random sinusoids at `x`, with a standard deviation of about 1.

    Args:
        rng: The random generator.
        x: Shape (point_count,).
        max_frequency: In periods per unit of `x`.
    """
    frequencies = rng.uniform(0.3, 1, (4, 1)) * max_frequency
    phases = rng.random((4, 1))
    return 0.7 * np.sin(2 * np.pi * (frequencies * x + phases)).sum(axis=0)


def compute_gaussian(x: np.ndarray, centre: float, width: float) -> np.ndarray:
    """Return a Gaussian profile that is 1 at `centre` and 1/e at a distance of `width`."""
    return np.exp(-(((x - centre) / width) ** 2))


def compute_dome(x: np.ndarray, centre: float, width: float) -> np.ndarray:
    """Return a profile that is 1 at `centre` and exactly 0 beyond a distance of `width`."""
    return np.clip(1 - ((x - centre) / width) ** 2, 0, None) ** 1.3


def convert_to_uint8(intensity: np.ndarray) -> np.ndarray:
    """Clip `intensity` to [0, 1] and round it to 8 bits."""
    return (np.clip(intensity, 0, 1) * 255 + 0.5).astype(np.uint8)
