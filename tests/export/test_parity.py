from types import SimpleNamespace

import numpy as np
import pytest

from fewsight.errors import FewsightError
from fewsight.export.graph import check_parity

SHAPES = {"probabilities": [2], "unfamiliarity": [], "heatmap": [4, 4], "label": [], "votes": [2]}
EXPECTED = {name: np.zeros((8, *shape)) for name, shape in SHAPES.items()}


def check_probability_errors(errors):
    probabilities = EXPECTED["probabilities"].copy()
    probabilities[: len(errors), 0] = errors
    graph = SimpleNamespace(predict_images=lambda images: EXPECTED)
    check_parity(graph, np.zeros(8), EXPECTED | {"probabilities": probabilities})


@pytest.mark.parametrize("excessive_errors", [[0.002] * 3, [0.03], [np.nan]])
def test_parity_allows_small_errors_in_at_most_two_images(excessive_errors):
    check_probability_errors([0.002, 0.015])
    with pytest.raises(FewsightError, match="on probabilities, so"):
        check_probability_errors(excessive_errors)


def test_parity_requires_half_of_a_small_sample_to_agree():
    expected = {name: values[:2] for name, values in EXPECTED.items()}
    graph = SimpleNamespace(predict_images=lambda images: expected)
    with pytest.raises(FewsightError, match="on probabilities, so"):
        check_parity(graph, np.zeros(2), expected | {"probabilities": np.full((2, 2), 0.002)})
