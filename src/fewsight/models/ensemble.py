"""Ensembles as single modules.

An ensemble takes uint8 images (batch, size, size, 3). It returns the member logits (members, batch,
classes), their summed evidence maps (batch, classes, rows, columns), and a descriptor (batch,
features) for out-of-distribution detection.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fewsight.models.conv4 import Conv4
from fewsight.models.head import merge_heads
from fewsight.models.roi import CropBox, RoiExtractor, project_maps_to_image


class MergedHeads(nn.Module):
    """Token heads that run as one matrix product for each block and pooling grid size."""

    def __init__(self, members: Sequence[Any], token_indices: Sequence[int]) -> None:
        """Make the `TokenHead` `members[i]` read item `token_indices[i]` of the tokens."""
        super().__init__()
        groups: dict[tuple[int, int], list[int]] = {}
        for index, (member, token_index) in enumerate(zip(members, token_indices, strict=True)):
            groups.setdefault((token_index, member.pooling_grid_size), []).append(index)
        self.groups: Any = nn.ModuleList(
            merge_heads([members[index] for index in indices]) for indices in groups.values()
        )
        self.token_indices = [token_index for token_index, _ in groups]
        self.member_order = nn.Buffer(torch.tensor([*chain(*groups.values())]).argsort())
        self.member_count = len(members)
        self.class_count: int = members[0].classifier.out_features

    def forward(self, tokens: Sequence[Tensor]) -> Tensor:
        """Map each block's (batch, positions, embed_dim) to logits (members, batch, classes)."""
        groups = zip(self.groups, self.token_indices, strict=True)
        return self._split_members(torch.cat([head(tokens[index]) for head, index in groups], 1))

    def forward_with_evidence(self, tokens: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Also return the members' summed per-position logits (batch, positions, classes)."""
        groups = zip(self.groups, self.token_indices, strict=True)
        pairs = [head.forward_with_evidence(tokens[index]) for head, index in groups]
        logits, evidence = (torch.cat(part, -1) for part in zip(*pairs, strict=True))
        summation = torch.eye(self.class_count, device=logits.device).repeat(self.member_count, 1)
        return self._split_members(logits), evidence @ summation

    def _split_members(self, logits: Tensor) -> Tensor:
        by_member = logits.reshape(-1, self.member_count, self.class_count).transpose(0, 1)
        return by_member.index_select(0, self.member_order)


class TokenHeadEnsemble(nn.Module):
    """Token heads that share one forward pass of the backbone."""

    def __init__(
        self,
        roi_extractor: RoiExtractor,
        backbone: Any,
        members: Sequence[Any],
        blocks: Sequence[int],
    ) -> None:
        """Attach the `TokenHead` `members[i]` to the output of backbone block `blocks[i]`."""
        super().__init__()
        self.roi_extractor = roi_extractor
        self.backbone = backbone
        self.heads = MergedHeads(members, [backbone.output_blocks.index(block) for block in blocks])
        self.cached_tokens: list[Tensor] = []  # if set, replaces the backbone's output

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the member logits, evidence maps and descriptor of `images`."""
        pixels, crop_box = self.roi_extractor(images)
        tokens = self.cached_tokens or self.backbone(pixels)
        grid_size = self.backbone.grid_size
        logits, evidence = self.heads.forward_with_evidence(tokens)
        maps = evidence.transpose(1, 2).reshape(-1, self.heads.class_count, grid_size, grid_size)
        return logits, _project_centred_maps(maps, crop_box), compute_token_descriptor(tokens[0])


def _project_centred_maps(maps: Tensor, crop_box: CropBox) -> Tensor:
    return project_maps_to_image(
        maps - maps.mean((2, 3), keepdim=True), crop_box, max(2 * int(maps.shape[2]), 16)
    )


def compute_token_descriptor(tokens: Tensor) -> Tensor:
    """Return the mean token (batch, embed_dim) of `tokens` (batch, positions, embed_dim)."""
    return tokens.mean(1)


class ImageNormalizer(nn.Module):
    """Per-channel normalisation of input images."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], grey: bool) -> None:
        """Take `mean` and `std` on a scale of 0 to 1. `grey` averages the channels."""
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(mean))
        self.std = nn.Buffer(255 * torch.tensor(std))
        self.grey = grey

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 (batch, size, size, 3) to float (batch, channels, size, size)."""
        pixels = ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        return pixels.mean(1, keepdim=True) if self.grey else pixels


class NetworkEnsemble(nn.Module):
    """Independent whole networks. The descriptor is the first one's features and the colour."""

    def __init__(
        self, roi_extractor: RoiExtractor, normalizer: ImageNormalizer, members: Sequence[nn.Module]
    ) -> None:
        """Share one ROI extractor and one normalizer among `members`."""
        super().__init__()
        self.roi_extractor = roi_extractor
        self.normalizer = normalizer
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the member logits, evidence maps and descriptor of `images`."""
        crops, crop_box = self.roi_extractor(images)
        logits, evidence, descriptor = self.forward_crops(crops.round())  # as cached for training
        return logits, _project_centred_maps(evidence, crop_box), descriptor

    def forward_crops(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run on crops (batch, size, size, 3), leaving the evidence maps in crop coordinates."""
        pixels = self.normalizer(images)
        explained = [
            (_explain_conv4 if isinstance(member, Conv4) else _explain_timm)(member, pixels)
            for member in self.members
        ]
        logits, evidence, features = zip(*explained, strict=True)
        colour = images.float().mean((1, 2)) / 16
        descriptor = torch.cat([features[0], colour - colour.mean(1, keepdim=True)], dim=1)
        return torch.stack(logits), torch.stack(evidence).sum(0), descriptor


def _explain_conv4(network: Any, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return logits, each position's additive contribution to them, and pooled features."""
    features = network.forward_features(pixels)
    layer = network.classifier
    weight = layer.weight.reshape(layer.out_features, *features.shape[1:])
    evidence = (features[:, None] * weight).sum(2)
    return layer(features.flatten(1)), evidence, features.mean((2, 3))


def _explain_timm(network: Any, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return logits, a class activation map from the head at each position, and pooled features."""
    features = network.forward_features(pixels)
    if features.ndim == 3:  # a transformer's tokens
        prefix = getattr(network, "num_prefix_tokens", 0)
        positions = features[:, prefix:]
        single_positions = positions.flatten(0, 1)[:, None].expand(-1, prefix + 1, -1)
    elif getattr(network, "output_fmt", "NCHW") == "NHWC":
        positions = features.flatten(1, 2)
        single_positions = positions.flatten(0, 1)[:, None, None]
    else:
        positions = features.flatten(2).transpose(1, 2)
        single_positions = positions.flatten(0, 1)[:, :, None, None]
    logits = network.forward_head(features)
    grid_side = round(int(positions.shape[1]) ** 0.5)
    evidence = network.forward_head(single_positions).reshape(
        -1, grid_side, grid_side, logits.shape[1]
    )
    return logits, evidence.permute(0, 3, 1, 2), positions.mean(1)
