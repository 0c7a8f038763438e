import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.models.conv4 import Conv4
from fewsight.models.kernels import conv4


def compute_derivatives(network, images):
    """Return logits, the gradient, a Hessian-vector product and the running statistics."""
    weights = list(network.parameters())
    logits = network(images)
    first = torch.autograd.grad(logits.sin().sum(), weights, create_graph=True)
    second = torch.autograd.grad(sum(g.cos().sum() for g in first), weights)
    return [logits, *first, *second, *network.buffers()]


def build_fast_and_plain_networks(channels, size, filters):
    torch.manual_seed(size)
    fast = Conv4(3, channels, size, filters).double()
    for norm in fast.norms:
        torch.nn.init.normal_(norm.weight)  # negative scales turn the maximum into a minimum
        torch.nn.init.normal_(norm.bias, mean=0.5, std=0.3)
    plain = copy.deepcopy(fast)
    plain.fast = False
    return fast, plain


@settings(max_examples=15)
@given(st.integers(1, 5), st.sampled_from([1, 3]), st.integers(16, 37), st.integers(1, 6))
@pytest.mark.slow
def test_fast_path_matches_plain_layers_to_second_order(batch, channels, size, filters):
    fast, plain = build_fast_and_plain_networks(channels, size, filters)
    images = torch.rand(batch, channels, size, size, dtype=torch.float64)
    torch.testing.assert_close(
        compute_derivatives(fast, images), compute_derivatives(plain, images), rtol=1e-8, atol=1e-8
    )


def test_fast_path_is_exact_with_chunks_and_constant_regions(monkeypatch):
    monkeypatch.setattr(conv4, "MAX_CHUNK_ELEMENTS", 2 * 4 * 32 * 32)
    fast, plain = build_fast_and_plain_networks(1, 32, 4)
    images = torch.rand(5, 1, 32, 32, dtype=torch.float64)
    images[:, :, :14] = 0
    torch.testing.assert_close(
        compute_derivatives(fast, images), compute_derivatives(plain, images), rtol=1e-8, atol=1e-8
    )


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(12, 130), st.integers(1, 5), st.integers(1, 5))
def test_convolution_matches_conv2d_at_any_width(rows, columns, inputs, outputs):
    torch.manual_seed(columns)
    x = torch.randn(2, inputs, rows, columns)
    weight = torch.randn(outputs, inputs, 3, 3)
    expected = torch.conv2d(x, weight, padding=1)
    torch.testing.assert_close(conv4.convolve_3x3(x, weight), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("channels", "size"), [(1, 18), (3, 18), (1, 30)])
def test_float32_kernels_match_float64(channels, size):
    fast, plain = build_fast_and_plain_networks(channels, size, 16)
    images = torch.rand(3, channels, size, size)
    actual = compute_derivatives(fast.float(), images)
    exact = compute_derivatives(plain, images.double())
    for value, expected in zip(actual, exact, strict=True):
        assert (value - expected).double().norm() <= 2e-3 * expected.double().norm()


def test_training_uses_fast_path_and_supports_input_gradients():
    network = Conv4(2, 1, 16, 4)
    images = torch.rand(2, 1, 16, 16)
    assert "Relu" in network.forward_features(images).grad_fn.name()
    network(images.requires_grad_()).sum().backward()
    assert images.grad.abs().sum() > 0


def test_84_pixel_input_gives_5_by_5_feature_map():
    assert Conv4(4).eval().forward_features(torch.rand(2, 1, 84, 84)).shape == (2, 64, 5, 5)


def test_input_below_16_pixels_is_rejected():
    with pytest.raises(ValueError, match="at least 16 pixels"):
        Conv4(2, 1, 15)
