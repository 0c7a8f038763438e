"""The typed keywords of `fit` and `cross_validate` match the schema of params.yaml."""

from inspect import signature

import pytest

import fewsight
from fewsight import Dataset, FewsightError
from fewsight.config.fit import FitParams

for_each_function = pytest.mark.parametrize("function_name", ["fit", "cross_validate"])


@for_each_function
def test_keywords_are_the_sections_and_the_api_options(function_name):
    parameter_names = set(signature(getattr(fewsight, function_name)).parameters)
    api_options = {"data", "seed", "track", "folder", "on_trial"}
    assert parameter_names == set(FitParams.model_fields) | api_options


@for_each_function
@pytest.mark.parametrize("section", sorted(set(FitParams.model_fields) - {"recipe"}))
def test_each_section_is_validated(function_name, section):
    dataset = Dataset(task=None, train=[])
    with pytest.raises(FewsightError, match=f'{section}: unknown key "typo"'):
        getattr(fewsight, function_name)(dataset, **{section: {"typo": 1}})
