import numpy as np
import pytest
import torch

from fewsight.config.recipes import ComputeParams, TokensParams
from fewsight.features.pruning import can_prune_tokens, prune_tokens
from fewsight.models.head import TokenHead
from fewsight.training.frozen_backbone import FrozenBackboneArchitecture
from fewsight.training.hardware import Hardware
from tests.training.test_learning import create_square_dataset


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_each_subgrid_keeps_its_farthest_quarter(stride):
    tokens = torch.randn(2, 16 * 16, 5, generator=torch.Generator().manual_seed(stride))
    pruned = prune_tokens(tokens, stride).view(2, 8, 8, 5)
    for image, kept in zip(tokens.view(2, 16, 16, 5).numpy(), pruned.numpy(), strict=True):
        for row, column in np.ndindex(stride, stride):
            subgrid = image[row::stride, column::stride].reshape(-1, 5)
            ranking = np.argsort(-np.linalg.norm(subgrid - image.mean((0, 1)), axis=1))
            expected = subgrid[ranking[: len(subgrid) // 4]]
            assert np.array_equal(kept[row::stride, column::stride].reshape(-1, 5), expected)


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_logits_are_unchanged_if_the_pruned_tokens_are_redundant(stride):
    torch.manual_seed(0)
    tokens = torch.randn(3, 1, 8).repeat(1, 32 * 32, 1)
    tokens[:, torch.randperm(32 * 32)[:40]] += torch.randn(3, 40, 8)
    head = TokenHead(8, 2, 16, stride)
    torch.nn.init.normal_(head.classifier.weight)
    assert torch.allclose(head(prune_tokens(tokens, 4)), head(tokens), atol=1e-6)


@pytest.mark.parametrize(
    ("grid_size", "stride", "expected"),
    [(16, 2, False), (32, 2, True), (37, 1, False), (36, 2, True), (36, 4, False)],
)
def test_only_large_divisible_grids_are_pruned(grid_size, stride, expected):
    assert can_prune_tokens(grid_size, stride) == expected


@pytest.mark.slow
def test_only_training_batches_of_photographs_are_pruned(backbone_weights, tmp_path):
    def create_architecture(modality, **options):
        params = TokensParams(size=448, space={"block": [1]}, **options)
        hardware = Hardware.from_params(ComputeParams(device="cpu", precision="float32"))
        return FrozenBackboneArchitecture(params, hardware, tmp_path, modality, 1)

    def load_tokens(architecture, rng=None):
        architecture.cache_inputs([case], training=True)
        return architecture.create_loader([case], {"block": 1}, rng)(np.zeros(8, int))

    case = create_square_dataset([1, 1]).train[0]
    pruned = load_tokens(create_architecture("fundus"), np.random.default_rng(0))
    assert load_tokens(create_architecture("fundus")).shape == (8, 1024, 384)
    # The pruning run stored only a quarter of the mirrored view, which must be embedded again.
    unpruned = load_tokens(create_architecture("fundus", prune=False), np.random.default_rng(0))
    assert len(unpruned.unique(dim=0)) == 2
    assert torch.allclose(pruned.sum(1), prune_tokens(unpruned, 2).sum(1), rtol=0.05, atol=3)
    assert not create_architecture("bscan").prunes_tokens
