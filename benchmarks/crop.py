"""The proportion of each B-scan's retina, from its surface to the RPE, that the crop removes.

The retina is segmented here with SciPy, by connected components and a shortest path, and shares
no code or threshold with the crop. What the crop keeps is measured from its output alone: the
segmentation travels through it as a colour that leaves each pixel's sum over channels unchanged.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from fewsight.models.roi import RoiExtractor
from pipelines import datasets

CROP_SIZE = 224
SIDE = 448
MAX_LOSS = 0.02
MIN_COMPONENT_AREA = 0.004  # of the image; text and floaters are smaller
MAX_RPE_STEP = 4  # rows per column
WORST_COUNT = 30


def find_white_padding(scan):
    regions, _ = ndimage.label(ndimage.minimum_filter(scan, (3, 1)) > 240)
    border = np.r_[regions[0], regions[-1], regions[:, 0], regions[:, -1]]
    sizes = np.bincount(regions.ravel())
    padding_labels = [label for label in set(border) if label and sizes[label] > 60]
    return ndimage.binary_dilation(np.isin(regions, padding_labels), iterations=3)


def trace_brightest_path(gain):
    """Return the row, for each column, of the continuous path with the highest total `gain`."""
    totals = [gain[:, 0]]
    for column in gain.T[1:]:
        totals.append(column + ndimage.maximum_filter1d(totals[-1], 2 * MAX_RPE_STEP + 1))
    rows = [int(totals[-1].argmax())]
    for total in totals[-2::-1]:
        start = max(rows[-1] - MAX_RPE_STEP, 0)
        rows.append(start + int(total[start : rows[-1] + MAX_RPE_STEP + 1].argmax()))
    return np.array(rows[::-1])


def segment_retina(scan):
    """Return a boolean mask of `scan`, uint8 (SIDE, SIDE), from the surface down to the RPE."""
    padding = find_white_padding(scan)
    background = np.percentile(ndimage.uniform_filter(scan, 9)[~padding], 15)
    smooth = ndimage.gaussian_filter(np.where(padding, background, scan), 2.5)
    contrast = (smooth - background) / (np.percentile(smooth, 99) - background)
    regions, _ = ndimage.label(ndimage.binary_opening(contrast > 0.22, np.ones((7, 7))))
    is_large = np.bincount(regions.ravel()) > MIN_COMPONENT_AREA * scan.size
    # Noise and haze in the vitreous have no bright layer.
    has_bright_layer = np.bincount(regions.ravel(), contrast.ravel() > 0.45) > 100
    tissue = (is_large & has_bright_layer)[regions] & (regions > 0)
    # The nerve fibre layer can be as bright as the RPE, but has no tissue above it.
    tissue_above = np.minimum(tissue.cumsum(0) / (0.06 * SIDE), 1)
    rpe_rows = trace_brightest_path(contrast * tissue_above)
    # Cysts and fluid count wherever the tissue above them is attached to the RPE.
    attached = tissue & np.isin(regions, regions[rpe_rows, np.arange(SIDE)])
    retina = tissue | (attached.cumsum(0) > 0)
    return retina & (np.arange(SIDE)[:, None] <= rpe_rows) & ~padding


def measure_kept_area(scan, mask):
    """Return the area of `mask`, in pixels of `scan`, that appears in the crop."""
    amplitude = np.minimum(np.minimum(scan, 255 - scan), 1) * mask
    coloured = np.stack([scan + amplitude, scan - amplitude, scan], 2).astype(np.uint8)
    crop, window = RoiExtractor(CROP_SIZE, "bscan")(torch.tensor(coloured[None]))
    pixel_area = float(window.rows[0, 1] * window.columns[0, 1]) * (SIDE / CROP_SIZE) ** 2
    kept_area = float((crop[..., 0] - crop[..., 1]).sum()) / 2 * pixel_area
    return kept_area / max(amplitude.sum(), 1) * mask.sum(), window


def draw_overlay(scan, mask, window):
    """Tint the retina green, and everything outside the crop red."""
    depths = (np.arange(SIDE)[:, None] + 0.5) / SIDE - window.compute_column_offsets(SIDE).numpy()
    start, length = window.rows[0].tolist()
    outside = (depths < start) | (depths > start + length)
    channels = [scan + 70.0 * outside, scan + 45.0 * mask, scan]
    return np.stack(channels, 2).clip(0, 255).astype(np.uint8)


def load_scan(path):
    return np.asarray(Image.open(path).convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def measure_loss(scan):
    mask = segment_retina(scan)
    kept_area, _ = measure_kept_area(scan, mask)
    return 1 - kept_area / mask.sum()


def save_overlays(paths, output_path):
    overlays = []
    for scan in map(load_scan, paths):
        mask = segment_retina(scan)
        overlays.append(draw_overlay(scan, mask, measure_kept_area(scan, mask)[1]))
    rows = np.reshape(overlays, (-1, 6, SIDE, SIDE, 3)).swapaxes(1, 2)
    Image.fromarray(rows.reshape(-1, 6 * SIDE, 3)).save(output_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_directories = [datasets.get_data_root() / name for name in ("kermany", "octdl")]
    parser.add_argument("directories", nargs="*", type=Path, default=default_directories)
    parser.add_argument("--worst", type=Path, help=f"a PNG for the {WORST_COUNT} worst scans")
    arguments = parser.parse_args()
    results = {}
    all_losses = {}
    for directory in arguments.directories:
        losses = {path: measure_loss(load_scan(path)) for path in sorted(directory.rglob("*.jp*g"))}
        all_losses |= losses
        results[directory.name] = {
            "scans": len(losses),
            "over_2_percent": sum(int(loss > MAX_LOSS) for loss in losses.values()),
            "median_percent": round(100 * float(np.median([*losses.values()])), 2),
            "max_percent": round(100 * float(max(losses.values())), 2),
        }
    if arguments.worst:
        worst_paths = sorted(all_losses, key=all_losses.get, reverse=True)[:WORST_COUNT]
        save_overlays(worst_paths, arguments.worst)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
