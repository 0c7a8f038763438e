"""The architecture that trains heads on the cached patch tokens of a frozen backbone."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsight.adapters.file import Adapter
from fewsight.adapters.packaged import load_adapter
from fewsight.config.recipes import Hyperparameters, TokensParams
from fewsight.console import track_progress
from fewsight.dataset.case import Case, expand_to_frames
from fewsight.errors import FewsightError
from fewsight.features.augment import AUGMENTATION_DESCRIPTION, augment_images, simulate_wide_scan
from fewsight.features.backbones import BackboneSpec
from fewsight.features.cache import TensorCache
from fewsight.features.pruning import can_prune_tokens, prune_tokens
from fewsight.files import compute_code_digest, compute_file_digest
from fewsight.imaging.preprocessing import Modality, Preprocessing
from fewsight.learners.parallel import map_in_threads, seed_global_rng
from fewsight.learners.supervised import InputLoader, TrainingSchedule
from fewsight.models.ensemble import TokenHeadEnsemble, compute_token_descriptor
from fewsight.models.head import TokenHead
from fewsight.models.roi import RoiExtractor
from fewsight.text.names import join_with_or, pluralize
from fewsight.training.architecture import ROI_CODE_GLOBS, Architecture, describe_pretraining
from fewsight.training.hardware import Hardware

DEFAULT_IMAGE_SIZE = 224
BATCH_SIZE = 16
LARGE_STUDY_LABEL_COUNT = 128  # below it, every training image gets a mirrored view
WIDE_SCAN_INTERVAL = 4  # widening one in this many B-scans of a large study suffices
WHITENING_IMAGE_COUNT = 32
BACKBONE_CODE_GLOBS = (
    "models/*backbone.py",
    "models/lora.py",
    "models/kernels/attention.py",
    "models/kernels/linear.py",
    "features/augment.py",
)


class FrozenBackboneArchitecture(Architecture):
    """Token heads on a backbone that runs once per image and view."""

    is_lightweight = True

    def __init__(
        self,
        params: TokensParams,
        hardware: Hardware,
        cache_directory: Path,
        modality: Modality,
        labelled_count: int,
    ) -> None:
        """Validate `params` against the backbone, and configure the inputs."""
        self.params = params
        self.hardware = hardware
        self.backbone = backbone = BackboneSpec.from_name(
            params.trunk, params.weights, params.mean, params.std
        )
        self.size = params.size or DEFAULT_IMAGE_SIZE
        self.embed_dim = backbone.embed_dim
        self.blocks = sorted(set(params.space.block))
        if self.blocks[-1] > backbone.depth:
            raise FewsightError(
                f"tokens.space.block goes up to {backbone.depth} for this backbone."
            )
        min_size = backbone.patch_size * max(params.space.spread)
        if self.size % backbone.patch_size or self.size < min_size:
            raise FewsightError(
                f"tokens.size is {self.size}, and must be a multiple of this backbone's "
                f"{backbone.patch_size} px patch, from {min_size} up."
            )
        self.roi_extractor = RoiExtractor(
            self.size, modality, params.contrast if modality == "fundus" else 1
        )
        self.preprocessing = Preprocessing(size=self.roi_extractor.input_size)
        self.space = dict(params.space)
        is_large_study = labelled_count >= LARGE_STUDY_LABEL_COUNT and not params.views
        self.view_count = params.views or (1 if is_large_study and modality != "bscan" else 2)
        self.augmentation_interval = (
            WIDE_SCAN_INTERVAL if is_large_study and modality == "bscan" else 1
        )
        self.cache_directory = cache_directory
        self.grid_size = self.size // backbone.patch_size
        self.pooling_grid_size = max(params.space.spread)  # its sub-grids divide the others'
        self.prunes_tokens = (
            params.prune
            and modality == "fundus"
            and can_prune_tokens(self.grid_size, self.pooling_grid_size)
        )

    @cached_property
    def adapter(self) -> Adapter | None:
        """The adapter that `params` names. It is read on first use, after any training."""
        reference = self.params.adapter_reference
        return load_adapter(reference) if reference else None

    @cached_property
    def identity(self) -> object:
        """A fingerprint of the code and weights behind the tokens."""
        weights_digest = self.params.weights and compute_file_digest(
            self.backbone.resolve_weights_path()
        )
        return [
            compute_code_digest(*ROI_CODE_GLOBS, *BACKBONE_CODE_GLOBS),
            self.roi_extractor.modality,
            self.roi_extractor.contrast,
            self.params.trunk,
            weights_digest,
            self.backbone.normalization,
            self.adapter and self.adapter.digest,
        ]

    @cached_property
    def cache(self) -> TensorCache:
        """The token cache."""
        return self._create_cache(self.grid_size**2)

    @cached_property
    def training_cache(self) -> TensorCache:
        """The cache that training batches are read from: the pruned tokens, or else `cache`."""
        if not self.prunes_tokens:
            return self.cache
        pruning = compute_code_digest("features/pruning.py"), self.pooling_grid_size
        return self._create_cache(self.grid_size**2 // 4, pruning)

    @property
    def input_description(self) -> str:
        """A sentence on the input size, contrast and augmented views."""
        description = f"The input was resampled to {self.size} × {self.size} pixels"
        if self.roi_extractor.contrast != 1:
            description += (
                f", and its fine detail was amplified {self.roi_extractor.contrast:g}-fold"
            )
        if self.prunes_tokens:
            description += (
                ". Training used the quarter of each image's tokens that lay farthest from their "
                "mean, and prediction used all"
            )
        if self.view_count == 1:
            return f"{description}. No data augmentation was used"
        description += ". Data augmentation added a horizontally flipped copy of "
        if self.augmentation_interval > 1:
            description += f"one in {self.augmentation_interval} training images"
        else:
            description += "each training image"
        if self.roi_extractor.modality == "bscan":
            description += ", with random horizontal compression and a simulated optic cup"
        if self.view_count > 2:
            copies = pluralize(self.view_count - 2, "further copy")
            description += f", and {copies} with {AUGMENTATION_DESCRIPTION}"
        return description

    def cache_inputs(self, cases: Sequence[Case], training: bool) -> int:
        """Embed the missing views, and return the number of images processed."""
        if not (jobs := self.plan_embedding_jobs(cases, training)):
            return 0
        backbone = self._embedding_backbone

        @torch.inference_mode()
        def embed_views(job: tuple[Case, list[int]]) -> None:
            case, views = job
            # One view per pass, so that its tokens do not depend on which other views were missing.
            pixels, _ = self.roi_extractor(self.load_pixels([case]))
            for view in views:
                view_pixels = self._render_view(pixels, case, view).to(self.hardware.device)
                tokens = torch.cat(backbone(view_pixels))
                key = _format_cache_key(case, view)
                if self.prunes_tokens:
                    pruned_tokens = prune_tokens(tokens, self.pooling_grid_size)
                    self.training_cache.write_entry(key, pruned_tokens)
                if view == 0 or not self.prunes_tokens:
                    self.cache.write_entry(key, tokens)

        for _ in track_progress(map_in_threads(embed_views, jobs), "Embedding", len(jobs)):
            pass
        return len(jobs)

    def plan_embedding_jobs(
        self, cases: Sequence[Case], training: bool = False
    ) -> list[tuple[Case, list[int]]]:
        """Return each image with its uncached views, after checking the disk space for them."""
        distinct = {case.digest: case for case in expand_to_frames(cases)}.values()
        required = ((case, range(self._count_views(case) if training else 1)) for case in distinct)
        missing = (
            (case, [view for view in views if not self._is_cached(case, view)])
            for case, views in required
        )
        jobs = [job for job in missing if job[1]]
        entry_count = sum(len(views) for _, views in jobs)
        if self.prunes_tokens:  # in units of an unpruned entry
            entry_count = entry_count // 4 + sum(0 in views for _, views in jobs)
        self.cache.check_disk_space(entry_count)
        return jobs

    def create_loader(
        self,
        cases: Sequence[Case],
        hyperparameters: Hyperparameters,
        rng: np.random.Generator | None = None,
    ) -> InputLoader:
        """Return a loader of tokens (batch, positions, embed_dim). `rng` gives training batches."""
        part_index = self.blocks.index(hyperparameters["block"])
        cache = self.training_cache if rng else self.cache

        def load(indices: np.ndarray) -> Tensor:
            batch_cases = [cases[index] for index in indices]
            views = (
                rng.integers([*map(self._count_views, batch_cases)]) if rng else [0] * len(indices)
            )
            keys = [*map(_format_cache_key, batch_cases, views, strict=True)]
            return cache.read_batch(keys, part_index, self.hardware.device).to(self.hardware.dtype)

        return load

    def build_network(self, num_classes: int, hyperparameters: Hyperparameters) -> TokenHead:
        """Return an untrained head on the CPU."""
        pooling_grid_size = hyperparameters.get("spread", self.params.space.spread[0])
        return TokenHead(self.embed_dim, num_classes, self.params.hidden, pooling_grid_size)

    def initialize_network(
        self, num_classes: int, hyperparameters: Hyperparameters, cases: Sequence[Case], seed: int
    ) -> nn.Module:
        """Return a seeded head on the device, with its whitening fitted to a sample of `cases`."""
        with seed_global_rng(seed):
            head = self.build_network(num_classes, hyperparameters).to(self.hardware.device)
        indices = np.random.default_rng(seed).permutation(len(cases))[:WHITENING_IMAGE_COUNT]
        head.fit_whitening(self.create_loader(cases, hyperparameters)(indices))
        return head

    def list_variants(self) -> list[Hyperparameters]:
        """Return one variant per backbone block in the search space."""
        return [{"block": block} for block in self.blocks]

    def build_schedule(
        self, hyperparameters: Hyperparameters, image_count: int
    ) -> TrainingSchedule:
        """Return a schedule in which an epoch covers half of `image_count` images."""
        # The minimum step count lets a head converge on a small set.
        return TrainingSchedule(
            epochs=self.params.epochs,
            steps_per_epoch=max(5, math.ceil(image_count / BATCH_SIZE / 2)),
            batch_size=BATCH_SIZE,
            learning_rate=hyperparameters["rate"],
            weight_decay=hyperparameters["decay"],
            dropout=hyperparameters["dropout"],
        )

    def build_ensemble(
        self, members: Sequence[nn.Module], hyperparameters: Sequence[Hyperparameters]
    ) -> nn.Module:
        """Combine `members` with ROI extraction and the backbone blocks that they need."""
        blocks = [member["block"] for member in hyperparameters]
        return TokenHeadEnsemble(
            self.roi_extractor,
            self.backbone.build_backbone(
                sorted({self.blocks[0], *blocks}), self.size, self.adapter
            ),
            members,
            blocks,
        )

    def describe_member(self, members: Sequence[Hyperparameters]) -> str:
        """Return a noun phrase that names the backbone and its blocks."""
        blocks = join_with_or(
            [str(block) for block in sorted({member["block"] for member in members})]
        )
        return (
            f"a classification head ({self.params.hidden} linear units, max pooling and a linear "
            f"layer) on the patch tokens after block {blocks} of a frozen backbone, the vision "
            f"transformer {self.params.trunk}, "
            f"{describe_pretraining(self.params.trunk, self.params.weights)}"
        )

    def preload_cached_features(self, ensemble: Any, case: Case) -> None:
        """Give `ensemble` the cached tokens of `case`, so that it skips the backbone."""
        part_indices = (self.blocks.index(block) for block in ensemble.backbone.output_blocks)
        ensemble.cached_tokens = [
            self.cache.read_batch([_format_cache_key(case, 0)], part_index).float()
            for part_index in part_indices
        ]

    def compute_descriptor(self, first_member: nn.Module, case: Case) -> Tensor:
        """Return the mean cached token of the first output block."""
        return compute_token_descriptor(self.cache.read_batch([_format_cache_key(case, 0)]).float())

    def _create_cache(self, position_count: int, *fingerprint: object) -> TensorCache:
        return TensorCache(
            self.cache_directory,
            [self.identity, self.blocks, self.size, *fingerprint],
            len(self.blocks),
            [position_count, self.embed_dim],
            torch.bfloat16 if self.hardware.dtype == torch.bfloat16 else torch.float16,
        )

    def _is_cached(self, case: Case, view: int) -> bool:
        key = _format_cache_key(case, view)
        return key in self.training_cache and (view > 0 or key in self.cache)

    def _count_views(self, case: Case) -> int:
        """Derive the count from the content hash, so that all folds and studies share a cache."""
        is_augmented = int(case.digest[-4:], 16) % self.augmentation_interval == 0
        return self.view_count if is_augmented and (case.label or case.findings) else 1

    def _render_view(self, pixels: Tensor, case: Case, view: int) -> Tensor:
        """Return view 0 (original), 1 (mirrored) or a later augmentation seeded by content."""
        seed = int(case.digest[:12], 16) + view
        if view == 1:
            if self.roi_extractor.modality == "bscan":
                pixels = simulate_wide_scan(pixels, seed)
            return pixels.flip(2)
        return augment_images(pixels.round().byte(), seed) if view else pixels

    @cached_property
    def _embedding_backbone(self) -> nn.Module:
        backbone = self.backbone.build_backbone(self.blocks, self.size, self.adapter)
        backbone = backbone.to(self.hardware.device)
        if self.backbone.is_builtin:  # other backbones' activation ranges are unknown
            backbone.set_matmul_dtype(self.hardware.dtype)
            backbone.prepack_weights()
        return backbone


def _format_cache_key(case: Case, view: int) -> str:
    return f"{case.digest}-{view}"
