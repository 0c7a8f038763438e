import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import checkpoint_filter_fn

from fewsight.models.backbone import IMAGENET_NORMALIZATION, Backbone
from fewsight.models.head import TokenHead


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.slow
def test_backbone_tokens_match_timm(name):
    torch.manual_seed(0)
    published = timm.create_model(name, depth=2, img_size=98).state_dict()
    weights = {key: value + 0.05 * torch.randn_like(value) for key, value in published.items()}
    reference = timm.create_model(name, depth=2, img_size=56).eval()
    reference.load_state_dict(checkpoint_filter_fn(weights, reference))
    images = torch.randint(256, (2, 56, 56, 3), dtype=torch.uint8)
    pixels = (images / 255 - torch.tensor(IMAGENET_NORMALIZATION[0])) / torch.tensor(
        IMAGENET_NORMALIZATION[1]
    )
    expected = reference.get_intermediate_layers(pixels.permute(0, 3, 1, 2), [0, 1])

    backbone = Backbone(weights, [1, 2], 56)
    for actual, reference_tokens in zip(backbone(images), expected, strict=True):
        torch.testing.assert_close(actual, F.layer_norm(reference_tokens, [384]), atol=1e-3, rtol=0)
    exact = backbone(images)[1]
    for dtype, min_error, max_error in ((torch.float32, 0, 1e-4), (torch.bfloat16, 1e-4, 0.05)):
        backbone = Backbone(weights, [1, 2], 56)
        backbone.set_matmul_dtype(dtype)
        backbone.prepack_weights()
        assert min_error <= (backbone(images)[1] - exact).norm() / exact.norm() < max_error


def test_head_matches_plain_implementation():
    torch.manual_seed(0)
    head = TokenHead(12, 3, hidden_dim=5, pooling_grid_size=2)
    tokens = 3 + torch.randn(40, 16, 12)
    head.fit_whitening(tokens)
    torch.nn.init.normal_(head.classifier.weight)
    grid = head.detectors((tokens - head.mean) @ head.whitening.T).reshape(40, 4, 4, 5)
    max_activations = torch.stack(
        [grid[:, r::2, c::2].amax((1, 2)) for r in (0, 1) for c in (0, 1)]
    )
    plain = head.classifier(F.gelu(max_activations).mean(0))
    torch.testing.assert_close(head(tokens), plain)
    torch.testing.assert_close(head.forward_with_evidence(tokens)[0], plain)
    gradients = (
        torch.autograd.grad(y.square().mean(), head.parameters()) for y in (head(tokens), plain)
    )
    torch.testing.assert_close(*gradients)
