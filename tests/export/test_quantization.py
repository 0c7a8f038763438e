import numpy as np
import pytest

from fewsight.export import quantization
from fewsight.export.quantization import BIAS_INPUTS, ActivationRange


@pytest.mark.parametrize("bias_scale", [1, 300])
@pytest.mark.parametrize("seed", range(3))
def test_quantized_matmul_tolerates_outlier_channels_without_16_bit_overflow(seed, bias_scale):
    rng = np.random.default_rng(seed)
    activations = rng.normal(rng.normal(size=64), 1, (500, 64)) * rng.choice([1, 1, 1, 100], 64)
    weight = rng.normal(size=(64, 32)) / activations.std(0)[:, None]
    bias = bias_scale * rng.normal(size=32)
    input_range = ActivationRange(activations.min(0), activations.max(0), activations.mean(0))
    encoding = quantization._select_input_encoding(input_range, weight, input_range.midpoint)
    quantized_weight, scale = quantization._quantize_with_bias_rows(
        weight, bias, encoding, input_range.mean
    )
    quantized_weight = quantized_weight.astype(int)
    codes = np.rint((activations - encoding.centre) / encoding.step)
    codes = np.hstack([codes, np.tile(BIAS_INPUTS, (500, 1))])
    error = codes @ quantized_weight * scale - (activations @ weight + bias)
    assert np.abs(codes).max() <= 127
    assert np.sqrt((error**2).mean()) < 0.05 * (activations @ weight).std(0).mean()
    assert np.abs(error.mean(0)).max() < 0.005 * (activations @ weight).std(0).mean()
    assert 255 * np.abs(quantized_weight[::2] + quantized_weight[1::2]).max() < 2**15
