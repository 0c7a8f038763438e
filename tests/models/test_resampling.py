import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fewsight.models.roi.resampling import average_cells, average_neighbours, resample_rows


@pytest.mark.parametrize(("row_count", "size"), [(112, 56), (112, 32), (224, 85), (112, 7)])
def test_resampled_rows_match_pillow_for_each_images_span(row_count, size):
    rng = np.random.default_rng(size)
    pixels = rng.uniform(0, 255, (6, 2, row_count, 5)).astype(np.float32)
    lengths = np.array([1, 0.1, *rng.uniform(0.2, 1, 4)])
    spans = np.stack([rng.uniform(0, 1 - lengths), lengths], 1)
    resampled = resample_rows(torch.from_numpy(pixels), torch.tensor(spans).float(), size)
    for planes, (start, length), result in zip(pixels, spans, resampled, strict=True):
        box = (0, start * row_count, 5, (start + length) * row_count)
        expected = [
            Image.fromarray(plane).resize((5, size), Image.Resampling.BICUBIC, box)
            for plane in planes
        ]
        np.testing.assert_allclose(result, np.array(expected), atol=0.02)


@pytest.mark.parametrize(("cell_size", "channel_count"), [(1, 3), (3, 1), (8, 3)])
def test_averages_match_pooling(cell_size, channel_count):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.rand(2, 6 * cell_size, 6 * cell_size, channel_count, generator=generator)
    cells = F.avg_pool2d(pixels.permute(0, 3, 1, 2), cell_size)
    torch.testing.assert_close(average_cells(pixels, 6), cells)
    torch.testing.assert_close(average_neighbours(cells), F.avg_pool2d(cells, 3, 1, 1))
