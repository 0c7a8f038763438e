"""The frozen backbone: the first blocks of a DINOv2 vision transformer (Oquab et al. 2023).

It runs timm's published weights without importing timm, which would cost every stage several
seconds. A test compares its tokens with timm's.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsight.models.kernels.attention import apply_attention
from fewsight.models.kernels.linear import FrozenLinear

PATCH_SIZE = 14
HEAD_DIM = 64
LAYER_NORM_EPSILON = 1e-6
Normalization = tuple[
    Sequence[float], Sequence[float]
]  # each channel's mean and standard deviation
IMAGENET_NORMALIZATION: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """A truncated DINOv2 that outputs the patch tokens of intermediate blocks."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        blocks: Sequence[int],
        size: int,
        normalization: Normalization = IMAGENET_NORMALIZATION,
    ) -> None:
        """Build the layers up to the last of `blocks`.

        Args:
            weights: A state dict with timm's key names.
            blocks: Numbers, from 1, of the blocks whose tokens are returned.
            size: Height and width of the input, in pixels.
            normalization: Per-channel input mean and standard deviation, on a scale of 0 to 1.
        """
        super().__init__()
        self.output_blocks = sorted(blocks)
        self.embed_dim = weights["cls_token"].shape[-1]
        self.grid_size = size // PATCH_SIZE
        prefix, positions = _build_embeddings(weights, self.grid_size)
        self.prefix_tokens = nn.Buffer(prefix)
        self.position_embedding = nn.Buffer(positions)
        # Repeated for a whole pixel row, since runtimes broadcast three values slowly.
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).repeat(size)) for values in normalization
        )
        kernel = weights["patch_embed.proj.weight"].permute(0, 2, 3, 1).flatten(1)
        self.patch_embedding = FrozenLinear(kernel, weights["patch_embed.proj.bias"])
        self.blocks = nn.ModuleList(
            TransformerBlock(weights, f"blocks.{i}.") for i in range(self.output_blocks[-1])
        )
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return tokens (batch, positions, embed_dim) for each output block.

        Args:
            images: Values from 0 to 255, shape (batch, size, size, 3).
        """
        pixels = (
            images.float().reshape(-1, self.grid_size * PATCH_SIZE * 3) - self.mean
        ) / self.std
        patches = pixels.reshape(
            -1, self.grid_size, PATCH_SIZE, self.grid_size, PATCH_SIZE * 3
        ).transpose(2, 3)
        patches = patches.reshape(-1, self.grid_size**2, PATCH_SIZE * PATCH_SIZE * 3)
        x = (
            self.patch_embedding(patches.to(self.patch_embedding.weight.dtype))
            + self.position_embedding
        )
        x = torch.cat([self.prefix_tokens.expand(x.shape[0], -1, -1), x], dim=1)
        tokens = []
        for block_number, block in enumerate(self.blocks, start=1):
            x = block(x)
            if block_number in self.output_blocks:
                tokens.append(apply_layer_norm(x[:, self.prefix_tokens.shape[1] :], self.embed_dim))
        return tokens

    def set_matmul_dtype(self, dtype: torch.dtype) -> None:
        """Use `dtype` for the matrix products; the residual stream stays float32."""
        for layer in self._list_linear_layers():
            layer.to(dtype)

    def prepack_weights(self) -> None:
        """Prepack the weights for a batch size of 1, on the current device and in its dtype."""
        for layer in self._list_linear_layers():
            layer.prepack_weights(self.grid_size**2 + self.prefix_tokens.shape[1])

    def _list_linear_layers(self) -> list[FrozenLinear]:
        return [module for module in self.modules() if isinstance(module, FrozenLinear)]


class TransformerBlock(nn.Module):
    """A block whose scales and shifts, including attention's, are folded into linear layers."""

    def __init__(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        """Build the block from the `weights` whose keys start with `prefix`."""
        super().__init__()

        def fold_layer_norm(norm: str, layer: str, gelu: bool = False) -> FrozenLinear:
            weight = weights[f"{prefix}{layer}.weight"]
            bias = weights[f"{prefix}{layer}.bias"]
            scale = weights[f"{prefix}{norm}.weight"]
            shift = weights[f"{prefix}{norm}.bias"]
            return FrozenLinear(weight * scale, bias + weight @ shift, gelu)

        def fold_layer_scale(layer: str, scale: str) -> FrozenLinear:
            weight = weights[f"{prefix}{layer}.weight"]
            bias = weights[f"{prefix}{layer}.bias"]
            gamma = weights[f"{prefix}{scale}.gamma"]
            return FrozenLinear(gamma[:, None] * weight, gamma * bias)

        self.qkv = fold_layer_norm("norm1", "attn.qkv")
        self.embed_dim = self.qkv.in_features
        for queries in (
            self.qkv.weight.data[: self.embed_dim],
            self.qkv.bias.data[: self.embed_dim],
        ):
            queries *= HEAD_DIM**-0.5
        self.attention_projection = fold_layer_scale("attn.proj", "ls1")
        self.fc1 = fold_layer_norm("norm2", "mlp.fc1", gelu=True)
        self.fc2 = fold_layer_scale("mlp.fc2", "ls2")

    def forward(self, x: Tensor) -> Tensor:
        """Apply attention and the MLP to `x` (batch, tokens, embed_dim)."""
        embed_dim = self.embed_dim
        token_count = int(x.shape[1])
        qkv = self.qkv(self._normalize_and_cast(x)).reshape(
            -1, token_count, 3 * embed_dim // HEAD_DIM, HEAD_DIM
        )
        q, k, v = qkv.transpose(1, 2).split(embed_dim // HEAD_DIM, 1)
        attended = apply_attention(q, k, v)
        x = x + self.attention_projection(
            attended.transpose(1, 2).reshape(-1, token_count, embed_dim)
        )
        return x + self.fc2(self.fc1(self._normalize_and_cast(x)))

    def _normalize_and_cast(self, x: Tensor) -> Tensor:
        x = apply_layer_norm(x, self.embed_dim)
        dtype = self.qkv.weight.dtype
        return x if x.dtype == dtype else x.to(dtype)  # even a no-op cast would be traced


def apply_layer_norm(x: Tensor, embed_dim: int) -> Tensor:
    """Normalise the last axis, of size `embed_dim`, with no scale or shift."""
    return F.layer_norm(x, (embed_dim,), eps=LAYER_NORM_EPSILON)


def _build_embeddings(weights: Mapping[str, Tensor], grid_size: int) -> tuple[Tensor, Tensor]:
    """Return the class and register tokens, and position embeddings resampled to `grid_size`."""
    positions = weights["pos_embed"]
    if "reg_token" in weights:
        prefix = torch.cat([weights["cls_token"], weights["reg_token"]], dim=1)
    else:
        prefix = weights["cls_token"] + positions[:, :1]
        positions = positions[:, 1:]
    source_grid_size = round(positions.shape[1] ** 0.5)
    table = positions.unflatten(1, (source_grid_size, source_grid_size)).permute(0, 3, 1, 2)
    table = F.interpolate(table, size=(grid_size, grid_size), mode="bicubic", antialias=True)
    return prefix, table.flatten(2).transpose(1, 2).contiguous()
