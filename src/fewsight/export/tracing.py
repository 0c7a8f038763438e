"""Tracing of a module to ONNX. ROI extraction has most of the nodes, so its trace is cached."""

import io
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.autograd import Function

from fewsight.export.blocks import PLACEHOLDER_DOMAIN, BlockPlaceholder, find_blocks
from fewsight.models.roi import CropBox, RoiExtractor

_ROI_OPERATOR = "RoiExtractor"


def trace_module(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
) -> onnx.ModelProto:
    """Return the trace of `module`, with a placeholder node for each transformer block.

    Args:
        module: Has at most one `RoiExtractor`.
        inputs: Example arguments, by their names in the graph.
        output_names: The names of the outputs.
        dynamic_axes: For each input or output, the names of the axes whose size can vary.
    """
    placeholders: dict[str, nn.Module] = {
        name: BlockPlaceholder(name) for name in find_blocks(module)
    }
    roi_graph = None
    for name, child in module.named_modules():
        if isinstance(child, RoiExtractor) and child.modality != "whole":
            roi_graph = _trace_roi(child.output_size, child.modality, child.contrast)
            placeholders[name] = _RoiPlaceholder(child)
    children: Any = module.modules()
    for child in children:
        # timm's fused attention traces to a scale that the CPU derives from the shape and copies.
        if getattr(child, "fused_attn", False):
            child.fused_attn = False
    originals = {name: module.get_submodule(name) for name in placeholders}
    try:
        for name, placeholder in placeholders.items():
            module.set_submodule(name, placeholder)
        model = _run_exporter(module, inputs, output_names, dynamic_axes)
    finally:
        for name, original in originals.items():
            module.set_submodule(name, original)
    if roi_graph:
        _insert_roi_graph(model.graph, roi_graph)
    opsets = [opset for opset in model.opset_import if opset.domain != PLACEHOLDER_DOMAIN]
    model.ClearField("opset_import")
    model.opset_import.extend(opsets)
    return model


def _run_exporter(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
) -> onnx.ModelProto:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes seconds where the dynamo one takes a minute.
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=20,
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_axes=dynamic_axes,
        )
    return onnx.load_from_string(buffer.getvalue())


class _FlatRoiExtractor(RoiExtractor):
    def forward(self, images: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        crop, crop_box = super().forward(images)
        return crop, *(tensor for tensor in vars(crop_box).values() if tensor is not None)


@lru_cache(8)
def _trace_roi(size: int, modality: str, contrast: float) -> onnx.GraphProto:
    """Return the graph of a `RoiExtractor`, from images to the crop and the crop box's fields."""
    extractor = _FlatRoiExtractor(size, modality, contrast)
    images = torch.zeros(1, extractor.input_size, extractor.input_size, 3, dtype=torch.uint8)
    graph = _run_exporter(extractor, {"images": images}, [], {"images": {0: "batch"}}).graph
    return onnx.compose.add_prefix_graph(graph, "roi_extractor/", inplace=True)


class _RoiPlaceholderFunction(Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        return tuple(torch.ones(len(images), *shape) for shape in shapes)

    @staticmethod
    def symbolic(graph: Any, images: Any, shapes: Sequence[Sequence[int]]) -> Any:
        outputs = graph.op(f"{PLACEHOLDER_DOMAIN}::{_ROI_OPERATOR}", images, outputs=len(shapes))
        for output, shape in zip(outputs, shapes, strict=True):
            output.setType(images.type().with_dtype(torch.float32).with_sizes([None, *shape]))
        return outputs


class _RoiPlaceholder(nn.Module):
    def __init__(self, extractor: RoiExtractor) -> None:
        super().__init__()
        # Without the batch axis: the crop, and the crop box's rows, columns and any curve.
        self.shapes = [[extractor.output_size, extractor.output_size, 3], [2], [2]]
        if extractor.modality == "bscan":
            self.shapes.append([3])

    def forward(self, images: Tensor) -> tuple[Tensor, CropBox]:
        crop, *crop_box_fields = _RoiPlaceholderFunction.apply(images, self.shapes)
        return crop, CropBox(*crop_box_fields)


def _insert_roi_graph(graph: onnx.GraphProto, roi_graph: onnx.GraphProto) -> None:
    """Replace the ROI placeholder node of `graph` with a copy of `roi_graph`."""
    nodes = []
    for node in graph.node:
        if node.op_type != _ROI_OPERATOR:
            nodes.append(node)
            continue
        nodes.append(onnx.helper.make_node("Identity", node.input, [roi_graph.input[0].name]))
        nodes += roi_graph.node
        nodes += [
            onnx.helper.make_node("Identity", [output.name], [name])
            for output, name in zip(roi_graph.output, node.output, strict=True)
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(roi_graph.initializer)
