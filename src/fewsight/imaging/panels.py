"""Extraction of the B-scan from a Heidelberg composite image.

The composite has a square infrared localiser, the B-scan to its right, and a text footer.
"""

import numpy as np
from PIL import Image

from fewsight.imaging.quality import classify_view, create_grey_thumbnail


def crop_bscan_panel(image: Image.Image) -> Image.Image | None:
    """Return the B-scan of a composite `image` in mode L, or None for any other image."""
    width, height = image.size
    if width < 1.3 * height or height < 64:
        return None

    # The localiser is square, so its last foreground row also gives its width.
    strip = image.resize((16, height), Image.Resampling.NEAREST, (0, 0, height * 0.7, height))
    foreground_rows = np.flatnonzero((np.asarray(strip.convert("L")) > 8).mean(1) > 0.6)
    if not len(foreground_rows):
        return None
    localiser_size = int(foreground_rows[-1]) + 1
    if not 0.7 * height <= localiser_size <= width / 1.5:
        return None

    # Require a vertical edge within 3 pixels of that width, and align the crop with it.
    boundary_box = (localiser_size - 16, 0, localiser_size + 16, localiser_size)
    boundary = np.asarray(image.crop(boundary_box).convert("L"), np.float32)
    block_means = boundary[: localiser_size // 8 * 8].reshape(-1, 8, 32).mean(1)
    gradients = abs(np.diff(block_means)).mean(0)
    if gradients[12:19].max() < 4 * np.median(gradients) + 4:
        return None
    localiser_size += int(gradients[12:19].argmax()) - 3

    localiser = image.crop((0, 0, localiser_size, localiser_size))
    bscan = image.crop((localiser_size, 0, width, localiser_size))
    red, green, _ = np.asarray(localiser.convert("RGB"), np.int16).transpose(2, 0, 1)
    has_scan_line = (green - red > 60).sum() > localiser_size / 4  # the viewer draws it in green
    localiser_view = classify_view(create_grey_thumbnail(localiser))
    bscan_view = classify_view(create_grey_thumbnail(bscan))
    is_composite = bscan_view != "en face" and (has_scan_line or localiser_view == "en face")
    return bscan.convert("L") if is_composite else None
