"""The deployed graph around a network with analytically known predictions, and its inputs.

A frame's logits are (0, 10 * (mean green - 0.3)), so a bright frame is a "lesion". Its
OOD score is 10 * |mean blue - mean green|, so a tint makes it OOD. Intensities run from 0 to 1.
"""

from functools import cache

import numpy as np
import torch
from PIL import Image

from fewsight.data.phantoms import draw_oct
from fewsight.export.graph import _trace_to_onnx
from fewsight.export.inference_graph import CaseInferenceGraph, InferenceGraph
from fewsight.imaging.decoding import DecodeOptions
from fewsight.imaging.grouping import Grouping
from fewsight.imaging.preprocessing import Preprocessing
from fewsight.inference.checksum import serialize_with_checksum
from fewsight.inference.metadata import ModelMetadata
from tests import exports

SIZE = 128


class BrightnessNetwork(torch.nn.Module):
    def forward(self, images):
        intensities = images.float().permute(0, 3, 1, 2) / 255
        means = intensities.mean((2, 3))
        lesion = 10 * (means[:, 1] - 0.3)
        logits = torch.stack([0 * lesion, lesion], dim=1)[None]
        evidence = torch.nn.functional.avg_pool2d(intensities[:, :2], 32)
        return logits, evidence, 10 * (means[:, 2:] - means[:, 1:2])


def write_brightness_model(path, unit="image"):
    metadata = ModelMetadata(
        study="brightness",
        classes=["healthy", "lesion"],
        members=1,
        grouping=Grouping(unit=unit),
        reading=DecodeOptions(screened=True),
        image_kind="bscan",
        preprocessing=Preprocessing(size=SIZE),
    )
    graph_class = CaseInferenceGraph if metadata.grouping.is_pooled else InferenceGraph
    graph = graph_class(BrightnessNetwork(), metadata, np.zeros(1), np.eye(1)).eval()
    path.write_bytes(
        serialize_with_checksum(
            _trace_to_onnx(graph, torch.zeros(1, SIZE, SIZE, 3, dtype=torch.uint8)), metadata
        )
    )
    return path


@cache
def draw_frame(kind, seed=0, unfamiliarity=0.0):
    """Return a synthetic RGB frame: "healthy", "lesion", "localiser" or "blank"."""
    if kind == "blank":
        return Image.new("RGB", (SIZE, SIZE))
    if kind == "localiser":
        grey = np.asarray(exports.create_localiser(seed, SIZE).convert("L"), float)
    else:
        scan = Image.fromarray(draw_oct("NORMAL", seed)[0]).resize((SIZE, SIZE))
        grey = np.asarray(scan.convert("L"), float)
        grey = grey * 140 / grey.max()
        if kind == "lesion":
            grey[SIZE // 3 :] = 150 + grey[SIZE // 3 :] * 0.3
    channels = np.dstack([grey, grey, grey + 25.5 * unfamiliarity])
    return Image.fromarray(channels.round().clip(0, 255).astype(np.uint8))


def compute_lesion_probability(frames):
    """Return a case model's probability, by the pooling formula in the docs."""
    logits = np.array([10 * (np.asarray(frame)[..., 1].mean() / 255 - 0.3) for frame in frames])
    pooled = np.log(np.exp(3 * logits).mean()) / 3
    return 1 / (1 + np.exp(-pooled))


def save_volume(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (frame.copy() for frame in frames)  # Pillow keeps encoder state on an image
    first.save(path, "TIFF", save_all=True, append_images=rest)
    return path
