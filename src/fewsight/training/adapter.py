"""Training a backbone adapter on a labelled source set. An interrupted run resumes."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewsight.adapters.file import Adapter, AdapterMetadata, AdapterSource
from fewsight.adapters.signatures import compute_signatures
from fewsight.console import track_progress
from fewsight.dataset.case import Case, compute_data_hash, expand_to_frames
from fewsight.errors import FewsightError
from fewsight.features.camera import simulate_cameras
from fewsight.files import (
    compute_code_digest,
    compute_file_digest,
    compute_json_digest,
    write_atomically,
)
from fewsight.imaging.quality import create_grey_thumbnail
from fewsight.learners.adapter_training import AdapterHyperparameters, AdapterTrainer
from fewsight.learners.parallel import map_in_threads, retain_freed_memory
from fewsight.learners.supervised import sample_balanced_batches
from fewsight.training.frozen_backbone import (
    BACKBONE_CODE_GLOBS,
    DEFAULT_IMAGE_SIZE,
    WHITENING_IMAGE_COUNT,
    FrozenBackboneArchitecture,
)
from fewsight.training.recipe import Recipe

CHECKPOINT_INTERVAL = 20  # steps
_CODE_GLOBS = ("features/camera.py", "learners/adapter_training.py", "models/head.py")


def train_adapter(
    architecture: FrozenBackboneArchitecture,
    cases: Sequence[Case],
    source: AdapterSource,
    hyperparameters: AdapterHyperparameters,
) -> tuple[Adapter, list[float]]:
    """Return an adapter for the frozen backbone of `architecture`, and the loss at each step.

    Args:
        architecture: Gives the backbone, its blocks, the crop, the hardware and the cache.
        cases: The source set, with one class per case. Each frame takes its case's label.
        source: Describes `cases` in the adapter's metadata.
        hyperparameters: The hyperparameters.
    """
    spec = architecture.backbone
    spec.check_supports_adapters()
    retain_freed_memory()
    images = expand_to_frames(cases)
    classes, labels = np.unique([image.label for image in images], return_inverse=True)
    crop_cache = architecture.create_crop_cache(architecture.cache_directory, architecture.size)
    architecture.cache_crops(crop_cache, images)
    device = architecture.hardware.device
    modality = architecture.roi_extractor.modality
    sizes = sorted({min(DEFAULT_IMAGE_SIZE, architecture.size), architecture.size})

    def load_batch(indices: np.ndarray, size: int, step: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(hyperparameters.seed * 10**6 + step)
        crops = crop_cache.read_batch([images[index].digest for index in indices]).to(device)
        return simulate_cameras(crops, modality == "bscan", size, generator)

    backbones = {size: spec.build_backbone(architecture.blocks, size).to(device) for size in sizes}
    for backbone in backbones.values():
        backbone.set_matmul_dtype(architecture.hardware.dtype)
    rng = np.random.default_rng(hyperparameters.seed)
    sample = load_batch(rng.permutation(len(images))[:WHITENING_IMAGE_COUNT], sizes[0], 0)
    trainer = AdapterTrainer(backbones, len(classes), sample, hyperparameters)

    weights_digest = compute_file_digest(spec.resolve_weights_path())
    inputs = [compute_data_hash(images), weights_digest, architecture.blocks, sizes]
    checkpoint_key = compute_json_digest(
        [
            inputs,
            asdict(hyperparameters) | {"scale": None},  # applied after training
            [spec.normalization, str(architecture.hardware.dtype)],
            compute_code_digest(*_CODE_GLOBS, *BACKBONE_CODE_GLOBS),
        ]
    )
    checkpoint_path = crop_cache.directory / f"{checkpoint_key}.pt"
    if checkpoint_path.exists():
        trainer.load_state_dict(torch.load(checkpoint_path, device, weights_only=True))

    batches = sample_balanced_batches(labels, hyperparameters.batch_size, rng)
    remaining = islice(enumerate(batches, start=1), trainer.step, hyperparameters.steps)
    remaining_count = hyperparameters.steps - trainer.step
    for step, indices in track_progress(remaining, "Training the adapter", remaining_count):
        size = sizes[0]
        if len(sizes) > 1 and step % hyperparameters.large_step_interval == 0:
            size = sizes[1]
            indices = indices[: (len(indices) + 1) // 2]
        targets = torch.as_tensor(labels[indices], device=device)
        try:
            trainer.train_step(load_batch(indices, size, step), targets)
        except FloatingPointError as error:
            raise FewsightError(f"Training the adapter failed: {error}") from None
        if step % CHECKPOINT_INTERVAL == 0 or step == hyperparameters.steps:
            with write_atomically(checkpoint_path) as temporary_path:
                torch.save(trainer.state_dict(), temporary_path)

    metadata = AdapterMetadata(
        backbone=spec.name,
        weights_digest=weights_digest,
        modality=modality,
        blocks=architecture.blocks,
        sizes=sizes,
        sources=[source],
        hyperparameters=asdict(hyperparameters),
        training_hash=compute_json_digest([inputs, asdict(hyperparameters)]),
    )
    factors = {name: factor.half().numpy() for name, factor in trainer.extract_factors().items()}
    thumbnails = map_in_threads(lambda case: create_grey_thumbnail(case.image.load_image()), images)
    signatures = compute_signatures(np.stack(list(thumbnails)))
    return Adapter(metadata=metadata, factors=factors, signatures=signatures), trainer.losses


def train_source_adapter(recipe: Recipe, cases: Sequence[Case], seed: int) -> None:
    """Train an adapter on a study's source set, and write it to the path that `recipe` reads."""
    architecture = recipe.architecture
    assert isinstance(architecture, FrozenBackboneArchitecture)
    is_synthetic = any(case.synthetic for case in cases)
    source = AdapterSource(
        title="a synthetic source set" if is_synthetic else "the investigators' source set",
        image_count=len(expand_to_frames(cases)),
    )
    hyperparameters = AdapterHyperparameters(steps=recipe.params.meta.adapter_steps, seed=seed)
    adapter, _ = train_adapter(architecture, cases, source, hyperparameters)
    adapter.write_file(Path(recipe.params.tokens.adapter))
