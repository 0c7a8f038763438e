"""Any timm vision transformer as a frozen backbone. Import it lazily, since timm is slow."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from fewsight.models.backbone import Normalization, apply_layer_norm


def create_meta_model(name: str, size: int | None = None) -> Any:
    """Create the model on the meta device. Raises ValueError if it cannot be a backbone."""
    try:
        with torch.device("meta"):
            model = timm.create_model(name, num_classes=0, **({"img_size": size} if size else {}))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'timm cannot build "{name}": {error}') from None
    required_attributes = (
        "patch_embed",
        "blocks",
        "num_prefix_tokens",
        "prune_intermediate_layers",
    )
    if not all(hasattr(model, attribute) for attribute in required_attributes):
        raise ValueError(f'"{name}" is not a plain vision transformer. Try the recipe "finetune".')
    return model


class TimmBackbone(nn.Module):
    """The interface of `Backbone`, implemented with timm's layers."""

    def __init__(
        self,
        name: str,
        weights: Mapping[str, Tensor],
        blocks: Sequence[int],
        size: int,
        normalization: Normalization,
    ) -> None:
        """Load `weights` into the timm model `name`. Raises KeyError if a weight is missing."""
        super().__init__()
        model: Any = timm.create_model(name, num_classes=0, img_size=size)
        # The architecture's own filter renames other toolkits' keys and resamples the positions.
        converted_weights = sys.modules[type(model).__module__].checkpoint_filter_fn(
            dict(weights), model
        )
        self.output_blocks = sorted(blocks)
        self.embed_dim = model.embed_dim
        self.grid_size = model.patch_embed.grid_size[0]
        model.prune_intermediate_layers([self.output_blocks[-1] - 1], prune_norm=True)
        if missing := model.load_state_dict(converted_weights, strict=False).missing_keys:
            raise KeyError(missing[0])
        self.mean, self.std = (nn.Buffer(255 * torch.tensor(values)) for values in normalization)
        self.model = model
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map images (batch, size, size, 3) to tokens (batch, positions, embed_dim) per block."""
        pixels = ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        tokens = self.model.forward_intermediates(
            pixels.to(next(self.model.parameters()).dtype),
            indices=[block - 1 for block in self.output_blocks],
            output_fmt="NLC",
            intermediates_only=True,
        )
        return [apply_layer_norm(values.float(), self.embed_dim) for values in tokens]
