"""Region of interest (ROI) extraction inside the graph, so that a client only has to resize.

A fundus photograph is cropped to the camera's field of view, and a B-scan to its straightened
retinal band. No network sees anything else.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsight.models.roi.bscan import (
    detect_padding,
    find_retina_band,
    mask_side_columns,
    straighten_columns,
)
from fewsight.models.roi.fundus import find_field_of_view
from fewsight.models.roi.geometry import CropBox, build_full_span, compute_cell_centres
from fewsight.models.roi.resampling import average_cells, compute_sample_coordinates, resample_rows

__all__ = ["CropBox", "RoiExtractor", "project_maps_to_image"]

THUMBNAIL_SIZE = 112  # the retina is located on a thumbnail of this size
DETAIL_BLUR_STD = 1 / 40  # fraction of the crop; detail is the difference from this blur
MAX_BLUR_EXPONENT = 20  # smaller weights are negligible, and would give slow subnormal products


class RoiExtractor(nn.Module):
    """Crops and resamples the retina in each image."""

    def __init__(self, size: int, modality: str, contrast: float = 1) -> None:
        """Configure the crop.

        Args:
            size: Height and width of the output, in pixels.
            modality: "fundus", "bscan", or "whole" for no crop.
            contrast: Gain applied to the fine detail of a fundus photograph.
        """
        super().__init__()
        self.output_size = size
        self.modality = modality
        self.contrast = contrast
        # Twice the size, so that a tight crop loses little resolution.
        self.input_size = (
            size if modality == "whole" else THUMBNAIL_SIZE * math.ceil(2 * size / THUMBNAIL_SIZE)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, CropBox]:
        """Return float crops (batch, output_size, output_size, 3) and their crop boxes.

        Args:
            images: uint8, shape (batch, input_size, input_size, 3).
        """
        if self.modality == "whole":
            return images.float(), CropBox(build_full_span(images), build_full_span(images))
        crop_images = self._crop_fundus if self.modality == "fundus" else self._crop_bscan
        crop, crop_box = crop_images(images)
        return crop.permute(0, 2, 3, 1), crop_box

    def _crop_fundus(self, images: Tensor) -> tuple[Tensor, CropBox]:
        size = self.output_size
        field, crop_box = find_field_of_view(average_cells(images.float(), THUMBNAIL_SIZE))
        rows = images.reshape(-1, 1, self.input_size, 3 * self.input_size)
        rows = resample_rows(rows, crop_box.rows, size)
        crop = self._resample_columns(_transpose_images(rows), crop_box.columns)
        mask = field.compute_mask(
            compute_sample_coordinates(crop_box.rows, size),
            compute_sample_coordinates(crop_box.columns, size),
        )[:, None]
        if self.contrast == 1:
            return (crop * mask).clamp(0, 255), crop_box
        mean_gain = (self.contrast - 1) / _blur_planes(mask).clamp_min(1e-3)
        crop = self.contrast * crop - mean_gain * _blur_planes(crop * mask)
        return crop.clamp(0, 255) * mask, crop_box

    def _crop_bscan(self, images: Tensor) -> tuple[Tensor, CropBox]:
        size = self.input_size
        columns = _transpose_images(images.reshape(-1, 1, size, 3 * size))
        grey = torch.ones(1, 1, 3, device=images.device) @ columns.float().reshape(-1, 3, size)
        mean = average_cells(grey.reshape(-1, size, size, 1), THUMBNAIL_SIZE).transpose(2, 3) / 3
        darkest = F.max_pool2d(-grey.reshape(-1, 1, size, size), size // THUMBNAIL_SIZE) / -3
        valid_mask = 1 - detect_padding(mean)
        crop_box = find_retina_band(darkest.transpose(2, 3), mean, valid_mask)
        # A constant span, so that a runtime folds its weights.
        resized = self._resample_columns(columns, torch.tensor([[0.0, 1.0]]).to(mean))
        # The outermost cells hold 2% of the retina, so they copy their neighbours.
        valid_mask = torch.cat(
            [valid_mask[..., 1:2], valid_mask[..., 1:-1], valid_mask[..., -2:-1]], 3
        )
        valid_mask = mask_side_columns(
            F.interpolate(valid_mask, (size, self.output_size), mode="bilinear")
        )
        straightened = straighten_columns(
            resized * valid_mask, crop_box.compute_column_offsets(self.output_size)
        )
        return resample_rows(straightened, crop_box.rows, self.output_size).clamp(0, 255), crop_box

    def _resample_columns(self, columns: Tensor, span: Tensor) -> Tensor:
        """Map the result of `_transpose_images` to (batch, 3, rows, output_size)."""
        row_count = int(columns.shape[3]) // 3
        resampled = resample_rows(columns, span, self.output_size)
        return resampled.transpose(2, 3).reshape(-1, 3, row_count, self.output_size)


def _transpose_images(rows: Tensor) -> Tensor:
    """Map (batch, 1, rows, columns × 3) to (batch, 1, columns, 3 × rows)."""
    row_count, row_length = map(int, rows.shape[2:])
    return rows.transpose(2, 3).reshape(-1, 1, row_length // 3, 3 * row_count)


def project_maps_to_image(maps: Tensor, crop_box: CropBox, image_size: int) -> Tensor:
    """Resample `maps` from crop coordinates to image coordinates, with zero outside the crop.

    Args:
        maps: Shape (batch, channels, rows, columns).
        crop_box: The crop box of each image.
        image_size: Height and width of the result.
    """

    def build_weights(coordinates: Tensor, span: Tensor, count: int) -> Tensor:
        relative = (coordinates - span[:, :1, None]) / span[:, 1:, None]  # 0 to 1 within the crop
        return (1 - (relative[..., None] - compute_cell_centres(count, span)).abs() * count).relu()

    coordinates = compute_cell_centres(image_size, maps)
    column_weights = build_weights(
        coordinates, crop_box.columns, int(maps.shape[3])
    )  # (batch, 1, image_size, columns)
    row_weights = build_weights(
        coordinates - crop_box.compute_column_offsets(image_size)[..., None],
        crop_box.rows,
        int(maps.shape[2]),
    )
    by_column = (maps @ column_weights.transpose(2, 3)).permute(
        0, 3, 2, 1
    )  # (batch, image_size, rows, channels)
    return (row_weights @ by_column).permute(0, 3, 2, 1)


def _blur_planes(pixels: Tensor) -> Tensor:
    """Blur (batch, planes, size, size), as two narrower blurs through a coarse grid."""
    offsets = compute_cell_centres(THUMBNAIL_SIZE // 2, pixels)[:, None] - compute_cell_centres(
        int(pixels.shape[2]), pixels
    )
    exponents = (offsets / DETAIL_BLUR_STD).square()
    kernel = (-exponents).exp() * (exponents < MAX_BLUR_EXPONENT)
    return kernel.T @ (kernel @ pixels @ kernel.T) @ kernel
