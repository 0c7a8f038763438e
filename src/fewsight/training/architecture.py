"""The interface between a recipe and a type of network, independent of the learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsight.adapters.file import Adapter
from fewsight.config.recipes import Dimension, Hyperparameters
from fewsight.console import track_progress
from fewsight.dataset.case import Case, expand_to_frames
from fewsight.features.cache import TensorCache
from fewsight.features.weights import DINOV2
from fewsight.files import compute_code_digest
from fewsight.imaging.preprocessing import Preprocessing, preprocess_image
from fewsight.learners.parallel import map_in_threads
from fewsight.learners.supervised import InputLoader, TrainingSchedule
from fewsight.models.roi import RoiExtractor

ROI_CODE_GLOBS = ("imaging/preprocessing.py", "models/roi/*.py")


def describe_pretraining(model_name: str, weights_path: str | None) -> str:
    """Return a phrase on the origin of a timm model's weights, for the report's methods.

    Args:
        model_name: The timm name, whose tag identifies the pretraining data.
        weights_path: A local file that replaces the published weights, if any.
    """
    if weights_path:
        return "with pretrained weights that the investigators supplied"
    if model_name in DINOV2:
        return "pretrained without labels by DINOv2 on the general-purpose image set LVD-142M"
    if model_name.endswith("_in1k") and "_ft_" not in model_name:
        return "pretrained on ImageNet-1k"
    return "with the pretrained weights that timm publishes under that name"


class Architecture(ABC):
    """Builds one type of network, and caches and loads its inputs."""

    roi_extractor: RoiExtractor
    preprocessing: Preprocessing
    space: dict[str, Dimension]
    view_count = 1  # views per training image; may depend on the label count
    augmentation_interval = 1  # only one in this many training images gets the additional views
    is_lightweight: bool  # if true, trials run one per core

    @cached_property
    def adapter(self) -> Adapter | None:
        """The adapter that is merged into the pretrained weights, if any."""
        return None

    @property
    @abstractmethod
    def identity(self) -> object:
        """A fingerprint of the code and pretrained weights behind the inputs."""

    @property
    @abstractmethod
    def input_description(self) -> str:
        """A sentence on the network's inputs, for the report's methods section."""

    @abstractmethod
    def cache_inputs(self, cases: Sequence[Case], training: bool) -> int:
        """Cache what `create_loader` will read, and return the number of images processed."""

    @abstractmethod
    def create_loader(
        self,
        cases: Sequence[Case],
        hyperparameters: Hyperparameters,
        rng: np.random.Generator | None = None,
    ) -> InputLoader:
        """Return a loader of network inputs by index into `cases`. `rng` enables augmentation."""

    @abstractmethod
    def build_network(self, num_classes: int, hyperparameters: Hyperparameters) -> nn.Module:
        """Return an untrained network on the CPU, to load weights into."""

    @abstractmethod
    def initialize_network(
        self, num_classes: int, hyperparameters: Hyperparameters, cases: Sequence[Case], seed: int
    ) -> nn.Module:
        """Return a network on the device, ready to train on `cases`."""

    @abstractmethod
    def list_variants(self) -> list[Hyperparameters]:
        """Return the hyperparameter values that each need a separate initialisation."""

    @abstractmethod
    def build_schedule(
        self, hyperparameters: Hyperparameters, image_count: int
    ) -> TrainingSchedule:
        """Return the schedule for training on `image_count` images."""

    @abstractmethod
    def build_ensemble(
        self, members: Sequence[nn.Module], hyperparameters: Sequence[Hyperparameters]
    ) -> nn.Module:
        """Return one module from uint8 images to the outputs that `InferenceGraph` needs."""

    @abstractmethod
    def describe_member(self, members: Sequence[Hyperparameters]) -> str:
        """Return a noun phrase that describes an ensemble member."""

    def preload_cached_features(self, ensemble: Any, case: Case) -> None:  # noqa: B027
        """Give `ensemble` any cached features of `case`, which must be its next input."""

    def load_pixels(self, cases: Sequence[Case]) -> Tensor:
        """Return the preprocessed frames of `cases`, as uint8 (frames, size, size, 3)."""
        images = (case.image.load_image() for case in expand_to_frames(cases))
        return torch.from_numpy(
            np.stack([preprocess_image(image, self.preprocessing) for image in images])
        )

    def create_crop_cache(self, directory: Path, size: int) -> TensorCache:
        """Return the cache in `directory` of this architecture's uint8 crops, `size` px square."""
        extractor = self.roi_extractor
        fingerprint = [compute_code_digest(*ROI_CODE_GLOBS), extractor.modality, extractor.contrast]
        return TensorCache(directory, fingerprint, 1, [size, size, 3], torch.uint8)

    def cache_crops(self, cache: TensorCache, cases: Sequence[Case]) -> int:
        """Write the crops of `cases` that `cache` lacks, and return their number."""
        jobs = list({case.digest: case for case in cases if case.digest not in cache}.values())

        def cache_crop(case: Case) -> None:
            cache.write_entry(case.digest, self.roi_extractor(self.load_pixels([case]))[0].round())

        for _ in track_progress(map_in_threads(cache_crop, jobs), "Decoding", len(jobs)):
            pass
        return len(jobs)

    def compute_descriptors(
        self, members: Sequence[tuple[nn.Module, Hyperparameters]], cases: Sequence[Case]
    ) -> np.ndarray:
        """Return the out-of-distribution descriptors of `cases`, with shape (cases, features)."""
        # Preallocate the array: small results kept between large tensors fragment the heap.
        rows = (self.compute_descriptor(members[0][0], case)[0].numpy() for case in cases)
        feature_count = self.compute_descriptor(members[0][0], cases[0]).shape[1]
        return np.fromiter(rows, np.dtype((np.float32, feature_count)), len(cases))

    @abstractmethod
    def compute_descriptor(self, first_member: nn.Module, case: Case) -> Tensor:
        """Return an ensemble's descriptor (1, features) without running all of its members."""
