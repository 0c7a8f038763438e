"""ONNX export of an ensemble. The file is written only if it agrees with PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fewsight.config.fit import Precision
from fewsight.dataset.case import Case, expand_to_frames, interleave_classes
from fewsight.errors import FewsightError
from fewsight.export import quantization
from fewsight.export.blocks import BlockBuilder, build_float_block, expand_placeholders
from fewsight.export.inference_graph import CaseInferenceGraph, InferenceGraph
from fewsight.export.tracing import trace_module
from fewsight.files import write_atomically
from fewsight.inference.checksum import serialize_with_checksum
from fewsight.inference.metadata import (
    CASE_OUTPUT_NAMES,
    CONSTANT_NAMES,
    EARLIER_POOL_NAME,
    INPUT_NAME,
    INTERMEDIATE_NAMES,
    OUTPUT_NAMES,
    TOKENS_PREFIX,
    ModelMetadata,
)
from fewsight.inference.ood import fit_ood_detector
from fewsight.inference.predictor import Predictor
from fewsight.models.backbone import Backbone
from fewsight.tasks.task import Calibration
from fewsight.training.frozen_backbone import FrozenBackboneArchitecture
from fewsight.training.recipe import Member, Recipe

PARITY_IMAGE_COUNT = 8  # these images also set the int8 activation ranges
# The images, with those, that validate a reduced-precision file. With "auto" and fewer than
# MIN_VALIDATION_IMAGE_COUNT, the file stays in float32.
VALIDATION_IMAGE_COUNT = 24
MIN_VALIDATION_IMAGE_COUNT = 16
# From this many tokens per image, half of the parity images and the minimum of validation images
# are used. That is still twice as many tokens as at the default size.
LARGE_IMAGE_TOKEN_COUNT = 1024
MAX_FRAMES_PER_CASE = 8  # that represent a case in the parity checks and the OOD detector
PARITY_TOLERANCE = 1e-3  # between PyTorch and ONNX Runtime, both in float32
# The same, for a minority of images. For about 3% of real images, a crop coordinate lies on a steep
# section of `soft_quantize`, which amplifies rounding error. A graph error changes most images.
PARITY_OUTLIER_TOLERANCE = 0.02
MAX_PARITY_OUTLIERS = 2  # and at most half of the images
PRECISION_TOLERANCE = 0.1  # between the file and the training path, which may use bfloat16
QUANTIZATION_TOLERANCE = 0.05  # the same difference, above which the file stays in float32
OOD_SCORE_TOLERANCE = 0.1  # between the float32 and reduced-precision files; the threshold is 1
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf's limit, minus a margin for the graph


def export_ensemble(
    path: Path,
    metadata: ModelMetadata,
    recipe: Recipe,
    members: Sequence[Member],
    training_cases: Sequence[Case],
    precision: Precision = "auto",
) -> str:
    """Write an ONNX model, after checking it against PyTorch on a sample of the training images.

    Args:
        path: The output file.
        metadata: The metadata to embed in the file.
        recipe: The recipe that trained `members`.
        members: The ensemble's members.
        training_cases: Used to fit the OOD detector and to check the file.
        precision: Of the backbone's matrix multiplications. "auto" uses int8 where it is supported
            and accurate, and float32 otherwise.

    Returns:
        A summary of the checks, for the log.

    Raises:
        FewsightError: If a check fails. No file is written.
    """
    training_frames = expand_to_frames(training_cases, MAX_FRAMES_PER_CASE)
    recipe.architecture.cache_inputs(training_frames, training=False)
    bit_width = _resolve_bit_width(recipe, precision)
    graph = build_inference_graph(metadata, recipe, members, training_frames)
    backbone = next((module for module in graph.modules() if isinstance(module, Backbone)), None)
    parity_count = PARITY_IMAGE_COUNT
    validation_count = VALIDATION_IMAGE_COUNT
    if backbone and backbone.grid_size**2 >= LARGE_IMAGE_TOKEN_COUNT:
        parity_count //= 2
        validation_count = MIN_VALIDATION_IMAGE_COUNT
    if precision == "auto" and len(training_frames) < MIN_VALIDATION_IMAGE_COUNT:
        bit_width = 32
    sample_count = validation_count if bit_width < 32 else parity_count
    sample = interleave_classes(training_frames)[:sample_count]
    task = metadata.task_definition
    logit_bias_only = Calibration(
        offsets=metadata.offsets,
        findings=[Calibration(offsets=finding.offsets) for finding in metadata.findings],
    )
    training_probabilities = task.decide_cases(
        recipe.predict_member_logits(members, sample), logit_bias_only
    ).probabilities.numpy()
    images = recipe.architecture.load_pixels(sample)
    parity_images = images[:parity_count]
    traced = _trace_to_onnx(graph, images[:1])
    if backbone:
        backbone.prepack_weights()

    def write_and_load(
        file: Path, build_block: BlockBuilder, file_metadata: ModelMetadata
    ) -> Predictor:
        model = expand_placeholders(traced, graph, build_block)
        file.write_bytes(serialize_with_checksum(model, file_metadata))
        return Predictor(file, recipe.hardware.configured_device)

    def compute_probability_error(outputs: dict[str, np.ndarray]) -> float:
        exported = task.undo_temperature(outputs["probabilities"], metadata.calibration)
        expected: np.ndarray = training_probabilities[: len(exported)]
        errors: np.ndarray = exported - expected
        return np.abs(errors).max()

    with write_atomically(path) as temporary_path:
        predictor = write_and_load(temporary_path, build_float_block, metadata)
        float32_outputs = predictor.run_graph(parity_images.numpy())
        with quantization.record_activation_ranges(graph) as activation_ranges:
            check_parity(graph, parity_images, float32_outputs)
        float32_error = compute_probability_error(float32_outputs)
        if not float32_error <= PRECISION_TOLERANCE:  # NaN fails too
            raise FewsightError(
                f"Probabilities differ by {float32_error:.2f} between training and the exported "
                "file, so nothing was exported. Set compute.precision (or `adapt --precision`) "
                'to "float32".'
            )
        summary = f"the graph agrees with PyTorch on {predictor.provider}"
        if bit_width == 32:
            return summary

        float32_content = temporary_path.read_bytes()
        build_block: BlockBuilder = partial(build_float_block, dtype=np.float16)
        if bit_width == 8:
            build_block = partial(quantization.build_quantized_block, ranges=activation_ranges)
        provenance = metadata.provenance | {"bits": bit_width}
        reduced_predictor = write_and_load(
            temporary_path, build_block, replace(metadata, provenance=provenance)
        )
        reduced_outputs = reduced_predictor.run_graph(images.numpy())
        reduced_error = compute_probability_error(reduced_outputs)
        ood_scores = reduced_outputs["unfamiliarity"][: len(parity_images)]
        ood_error = np.abs(ood_scores - float32_outputs["unfamiliarity"]).max()
        if reduced_error <= QUANTIZATION_TOLERANCE and ood_error <= OOD_SCORE_TOLERANCE:
            return (
                f"{summary}, and to {reduced_error:.3f} with its backbone exported in "
                f"{bit_width} bits"
            )
        if precision != "auto":
            raise FewsightError(
                f"In {precision}, probabilities differ by {reduced_error:.2f} and OOD scores by "
                f'{ood_error:.2f}, so nothing was exported. Set export.precision to "float32".'
            )
        temporary_path.write_bytes(float32_content)
    return summary


def _resolve_bit_width(recipe: Recipe, precision: Precision) -> int:
    """Return the bit width of the backbone's matrix multiplications. The rest is in float32."""
    is_quantizable = (
        isinstance(recipe.architecture, FrozenBackboneArchitecture)
        and recipe.architecture.backbone.is_builtin
    )
    if precision in ("int8", "float16") and not is_quantizable:
        raise FewsightError(
            f'export.precision: only a DINOv2 backbone supports {precision}. Use "auto".'
        )
    auto_width = 8 if is_quantizable and recipe.hardware.allows_quantization else 32
    return {"auto": auto_width, "int8": 8, "float16": 16, "float32": 32}[precision]


def build_inference_graph(
    metadata: ModelMetadata,
    recipe: Recipe,
    members: Sequence[Member],
    training_cases: Sequence[Case],
) -> InferenceGraph:
    """Return the deployable module of `members`, with an OOD detector fit to `training_cases`."""
    ensemble = recipe.architecture.build_ensemble(
        [network.cpu() for network, _ in members],
        [hyperparameters for _, hyperparameters in members],
    )
    training_frames = expand_to_frames(training_cases, MAX_FRAMES_PER_CASE)
    descriptors = recipe.architecture.compute_descriptors(members, training_frames)
    centre, whitening = fit_ood_detector(descriptors, [frame.group for frame in training_frames])
    graph_class = CaseInferenceGraph if metadata.grouping.is_pooled else InferenceGraph
    return graph_class(ensemble, metadata, centre, whitening).eval().requires_grad_(False)


def check_parity(graph: InferenceGraph, images: Tensor, outputs: dict[str, np.ndarray]) -> None:
    """Check that ONNX Runtime's outputs match PyTorch's.

    Labels and votes are discrete, so they may differ for one image on a decision boundary.

    Args:
        graph: The module that was exported.
        images: uint8, shape (batch, size, size, 3).
        outputs: The result of `Predictor.run_graph` for `images`.

    Raises:
        FewsightError: If an output differs by more than its tolerance.
    """
    expected = graph.predict_images(images)
    has_same_label = (expected["label"] == outputs["label"]).reshape(len(images), -1).all(axis=1)
    errors = {
        name: np.abs(expected[name] - outputs[name]).reshape(len(images), -1).max(1) / scale
        for name, scale in (("probabilities", 1), ("unfamiliarity", 10), ("heatmap", 10))
    }
    errors["heatmap"] *= has_same_label  # a heat map depends on its label
    is_within_tolerance = {
        name: (error > PARITY_TOLERANCE).sum() <= min(MAX_PARITY_OUTLIERS, len(images) // 2)
        and error.max() <= PARITY_OUTLIER_TOLERANCE
        for name, error in errors.items()
    }
    is_within_tolerance["label"] = (~has_same_label).sum() <= 1
    is_within_tolerance["votes"] = (expected["votes"] != outputs["votes"]).any(1).sum() <= 1
    if mismatches := [name for name, is_within in is_within_tolerance.items() if not is_within]:
        raise FewsightError(
            f"ONNX Runtime disagrees with PyTorch on {', '.join(mismatches)}, so nothing was "
            "exported."
        )


def _trace_to_onnx(graph: InferenceGraph, example_images: Tensor) -> onnx.ModelProto:
    """Return the trace of `graph`, with a placeholder node for each transformer block."""
    weight_bytes = sum(tensor.nbytes for tensor in graph.state_dict().values())
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise FewsightError(
            f"The ensemble's weights take {weight_bytes / 1e9:.1f} GB, and one ONNX file holds "
            "2 GB. Choose a smaller model or fewer trials, or set select.vote to false."
        )
    defaults = dict(zip(CONSTANT_NAMES, graph.constants, strict=True))
    if isinstance(graph, CaseInferenceGraph):
        defaults[EARLIER_POOL_NAME] = torch.zeros(graph.pool_width)
        output_names = [*OUTPUT_NAMES, *CASE_OUTPUT_NAMES]
        batched_names = [INPUT_NAME, "heatmap", "frame_probabilities"]
    else:
        output_names = list(OUTPUT_NAMES)
        batched_names = [INPUT_NAME, *OUTPUT_NAMES]
    logits_name, whitened_name = INTERMEDIATE_NAMES
    backbone: Any = getattr(graph.ensemble, "backbone", None)
    blocks = backbone.output_blocks if backbone else []
    token_names = [f"{TOKENS_PREFIX}{block}" for block in blocks]
    intermediate_names = [*INTERMEDIATE_NAMES, *token_names]
    dynamic_axes = {name: {0: "batch"} for name in [*batched_names, whitened_name, *token_names]}
    dynamic_axes[logits_name] = {1: "batch"}
    inputs = {INPUT_NAME: example_images, **defaults}
    with _append_outputs(graph, backbone) if backbone else nullcontext():
        model = trace_module(graph, inputs, [*output_names, *intermediate_names], dynamic_axes)
    for output in model.graph.output:
        if output.name.endswith("probabilities"):  # the exporter cannot infer the class count
            output.type.tensor_type.shape.dim[1].dim_value = len(graph.task.classes)
    # An input with an initializer is optional.
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in defaults.items()
    )
    # Constants and intermediate tensors keep their names but leave the graph's interface.
    for interface, internal_names in (
        (model.graph.input, CONSTANT_NAMES),
        (model.graph.output, intermediate_names),
    ):
        for value in [value for value in interface if value.name in internal_names]:
            model.graph.value_info.append(value)
            interface.remove(value)
    return model


@contextmanager
def _append_outputs(graph: nn.Module, backbone: nn.Module) -> Iterator[None]:
    """Within the context, make one call of `graph` also return the tensors of its `backbone`."""
    tokens: list[Tensor] = []
    with (
        backbone.register_forward_hook(lambda _, __, outputs: tokens.extend(outputs)),
        graph.register_forward_hook(lambda _, __, outputs: (*outputs, *tokens)),
    ):
        yield
