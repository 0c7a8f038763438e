"""The architecture that trains a whole network on pixels: Conv4 or any timm model."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fewsight.config.recipes import FinetuneParams, Hyperparameters
from fewsight.config.schema import suggest_closest_match
from fewsight.dataset.case import Case
from fewsight.errors import FewsightError
from fewsight.features.augment import AUGMENTATION_DESCRIPTION, augment_images
from fewsight.features.weights import resolve_weights_file
from fewsight.files import compute_code_digest, compute_file_digest
from fewsight.imaging.preprocessing import Modality, Preprocessing
from fewsight.learners.parallel import seed_global_rng
from fewsight.learners.supervised import InputLoader, TrainingSchedule
from fewsight.models.conv4 import Conv4
from fewsight.models.ensemble import ImageNormalizer, NetworkEnsemble
from fewsight.models.roi import RoiExtractor
from fewsight.training.architecture import ROI_CODE_GLOBS, Architecture, describe_pretraining
from fewsight.training.hardware import Hardware


class FinetuneArchitecture(Architecture):
    """A whole network, trained on cached crops."""

    is_lightweight = False

    def __init__(
        self, params: FinetuneParams, hardware: Hardware, cache_directory: Path, modality: Modality
    ) -> None:
        """Configure ROI extraction for `modality`, and a crop cache in `cache_directory`."""
        self.params = params
        self.hardware = hardware
        self.is_conv4 = params.model == "conv4"
        self.size = params.size or (84 if self.is_conv4 else 224)
        self.roi_extractor = RoiExtractor(self.size, modality)
        self.preprocessing = Preprocessing(size=self.roi_extractor.input_size)
        self.space = dict(params.space)
        weights_digest = params.weights and compute_file_digest(
            resolve_weights_file("", params.weights, "finetune.weights")
        )
        self._identity = [compute_code_digest(*ROI_CODE_GLOBS), modality, weights_digest]
        self.cache = self.create_crop_cache(cache_directory, self.size)
        pretrained_config = (
            {"mean": (0.5,) * 3, "std": (0.25,) * 3}
            if self.is_conv4
            else self._get_pretrained_config()
        )
        self.normalizer = ImageNormalizer(
            pretrained_config["mean"], pretrained_config["std"], params.grey
        )

    @property
    def identity(self) -> object:
        """A fingerprint of the code and pretrained weights behind the inputs."""
        return self._identity

    @property
    def input_description(self) -> str:
        """A sentence on the input size and augmentation."""
        description = f"The input was resampled to {self.size} × {self.size} pixels"
        if self.params.augment:
            return f"{description}. Data augmentation consisted of {AUGMENTATION_DESCRIPTION}"
        return f"{description}. No data augmentation was used"

    def cache_inputs(self, cases: Sequence[Case], training: bool) -> int:
        """Cache the missing crops, and return their number."""
        return self.cache_crops(self.cache, cases)

    def create_loader(
        self,
        cases: Sequence[Case],
        hyperparameters: Hyperparameters,
        rng: np.random.Generator | None = None,
    ) -> InputLoader:
        """Return a loader of normalised crops (batch, channels, size, size)."""

        def load(indices: np.ndarray) -> Tensor:
            images = self.cache.read_batch([cases[index].digest for index in indices])
            if rng and self.params.augment:
                images = augment_images(images, int(rng.integers(2**63)))
            return self.normalizer(images).to(self.hardware.device)

        return load

    def build_network(
        self, num_classes: int, hyperparameters: Hyperparameters, pretrained: bool = False
    ) -> nn.Module:
        """Return a network on the CPU, with the published weights if `pretrained`."""
        channels = 1 if self.params.grey else 3
        if self.is_conv4:
            return Conv4(num_classes, channels, self.size)
        import timm

        pretrained_config = self._get_pretrained_config()
        options: dict = {"img_size": self.size} if pretrained_config.get("fixed_input_size") else {}
        if pretrained:
            repository = pretrained_config.get("hf_hub_id", f"timm/{self.params.model}")
            weights_path = resolve_weights_file(repository, self.params.weights, "finetune.weights")
            if weights_path.suffix != ".safetensors":  # timm would unpickle anything else
                raise FewsightError(
                    f"params.yaml, finetune.weights: {weights_path} is not .safetensors."
                )
            options["pretrained_cfg_overlay"] = {"file": str(weights_path), "custom_load": False}
        try:
            return timm.create_model(
                self.params.model, pretrained, num_classes=num_classes, in_chans=channels, **options
            )
        except (RuntimeError, SafetensorError, TypeError) as error:
            raise FewsightError(
                f"params.yaml, finetune: timm cannot build {self.params.model} with this size and "
                f"these weights. {str(error)[:300]}"
            ) from None

    def initialize_network(
        self, num_classes: int, hyperparameters: Hyperparameters, cases: Sequence[Case], seed: int
    ) -> nn.Module:
        """Return a seeded network on the device, pretrained if so configured."""
        with seed_global_rng(seed):
            network = self.build_network(num_classes, hyperparameters, self.params.pretrained)
        return network.to(self.hardware.device)

    def describe_member(self, members: Sequence[Hyperparameters]) -> str:
        """Return a noun phrase that names the model and its pretraining."""
        description = f"a {self.params.model} network with all layers trainable"
        if self.params.pretrained and not self.is_conv4:
            description += f", {describe_pretraining(self.params.model, self.params.weights)}"
        return description

    def list_variants(self) -> list[Hyperparameters]:
        """Return one variant, since all trials can share an initialisation."""
        return [{}]

    def build_schedule(
        self, hyperparameters: Hyperparameters, image_count: int
    ) -> TrainingSchedule:
        """Return a schedule in which an epoch covers `image_count` images."""
        return TrainingSchedule(
            epochs=self.params.epochs,
            steps_per_epoch=max(3, math.ceil(image_count / self.params.batch)),
            batch_size=self.params.batch,
            learning_rate=hyperparameters["rate"],
            weight_decay=hyperparameters["decay"],
            bfloat16=self.hardware.dtype == torch.bfloat16 and not self.is_conv4,
        )

    def build_ensemble(
        self, members: Sequence[nn.Module], hyperparameters: Sequence[Hyperparameters]
    ) -> nn.Module:
        """Combine `members` with ROI extraction and normalisation."""
        return NetworkEnsemble(self.roi_extractor, self.normalizer, members)

    @torch.no_grad()
    def compute_descriptor(self, first_member: nn.Module, case: Case) -> Tensor:
        """Run `first_member` alone on the cached crop of `case`."""
        ensemble = NetworkEnsemble(self.roi_extractor, self.normalizer, [first_member.cpu()]).eval()
        return ensemble.forward_crops(self.cache.read_batch([case.digest]))[2]

    def _get_pretrained_config(self) -> dict:
        import timm

        name = self.params.model
        try:
            pretrained_config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        except RuntimeError:  # a known architecture with an unknown tag
            pretrained_config = None
        if pretrained_config is None:
            hint = suggest_closest_match(name, ["conv4", *timm.list_pretrained()]).partition(
                " Valid:"
            )[0]
            raise FewsightError(f'params.yaml, finetune.model: timm has no "{name}". {hint}')
        return pretrained_config.to_dict(remove_null=True)
