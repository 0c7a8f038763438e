"""Three-valued findings: present, absent and unknown."""

from itertools import product

import pandas as pd
import pytest

from fewsight.text.findings import merge_findings


def read_findings(label_files, text, **options):
    """Return the findings by image name, and the data issues, after `relabel` is applied."""
    files = [f"{line[0]}.png" for line in text.splitlines()[1:]]
    items, issues = label_files(text, files, **options)
    return {path[0]: item.findings for path, item in items.items()}, issues


@pytest.mark.parametrize("value_count", [1, 2, 3])
def test_merge_findings_equals_kleene_or(value_count):
    for values in product([True, False, None], repeat=value_count):
        expected = pd.array(values, dtype="boolean").any(skipna=False)
        assert merge_findings(values) is (None if expected is pd.NA else bool(expected))
    assert merge_findings([]) is None


def test_relabelled_findings_keep_unknown(label_files):
    text = "image,wet,dry,erm\na,0,,1\nb,1,,0\nc,0,0,0\nd,,1,\ne,0,?,\n"
    relabel = {"wet": "AMD", "dry": "AMD"}
    findings, issues = read_findings(label_files, text, findings="wet,dry,erm", relabel=relabel)
    assert findings == {
        "a": {"erm": True},
        "b": {"AMD": True, "erm": False},
        "c": {"AMD": False, "erm": False},
        "d": {"AMD": True},
    }
    assert issues == {"unknown": ["e.png"]}


def test_entirely_empty_column_makes_merged_finding_unknown(label_files):
    text = "image,wet,dry,erm\na,0,,1\nb,1,,0\n"
    findings, _ = read_findings(label_files, text, findings="wet,dry,erm", relabel={"dry": "wet"})
    assert findings == {"a": {"erm": True}, "b": {"wet": True, "erm": False}}


def test_second_list_column_does_not_overwrite_first(label_files):
    text = "image,first,second\na,AMD,ERM\nb,ERM,AMD\nc,AMD,\nd,AMD,?\n"
    findings, _ = read_findings(label_files, text, findings="first,second")
    assert findings == {
        "a": {"AMD": True, "ERM": True},
        "b": {"AMD": True, "ERM": True},
        "c": {"AMD": True, "ERM": False},
        "d": {"AMD": True},
    }
