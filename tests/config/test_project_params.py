import re
from pathlib import Path

import pytest

from fewsight.config.fit import SharedParams
from fewsight.config.project import ProjectParams, load_params
from fewsight.config.schema import Section
from fewsight.errors import FewsightError

ROOT = Path(__file__).parents[2]


def load_params_text(tmp_path, text):
    (tmp_path / "params.yaml").write_text("studies: {eyes: {}}\n" + text)
    return load_params(tmp_path / "params.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("select: {windw: 3}", 'select: unknown key "windw". Did you mean "window"'),
        ("selct: {}", 'Did you mean "select"'),
        ("select: {rule: windows}", 'select.rule: "windows" is not valid. Did you mean "window"'),
        ("select: {window: 0}", "select.window: .* greater than or equal to 1, not 0"),
        ("search: {trials: many}", "search.trials: .* integer"),
        ("tokens: {space: {rat: 1}}", 'Did you mean "rate"'),
        ("tokens: {space: {rate: {low: 2, high: 1}}}", "must not exceed"),
        ("export: {sensitivity: 1}", "less than 1"),
        ("select: {vote: false}", "needs split.validation_per_class"),
        ("format: 2", "Run `fewsight upgrade`"),
        ("format: 4", "Upgrade fewsight"),
        ("select: [", "not valid YAML"),
    ],
)
def test_invalid_parameter_error_names_key_and_closest_match(tmp_path, text, message):
    with pytest.raises(FewsightError, match=message):
        load_params_text(tmp_path, text)


def test_scalars_are_coerced_to_lists_and_strings(tmp_path):
    params = load_params_text(
        tmp_path, "tokens: {space: {rate: 1e-3, block: 6}}\nreport: {positive: NO}"
    )
    assert (params.tokens.space.rate, params.tokens.space.block) == ([0.001], [6])
    assert params.report.positive == "NO"
    assert load_params_text(tmp_path, "report: {positive: 1}").report.positive == "1"


def test_shipped_params_file_equals_defaults():
    shipped = load_params(ROOT / "params.yaml")
    assert shipped == ProjectParams(studies=shipped.studies, synthetic=shipped.synthetic)


def test_every_key_is_documented():
    page = set(re.findall(r"\w+", (ROOT / "docs/parameters.md").read_text(encoding="utf-8")))
    sections = [
        section
        for section in Section.__subclasses__() + SharedParams.__subclasses__()
        if section.__module__.startswith("fewsight")
    ]
    assert {key for section in sections for key in section.model_fields} - page == set()
