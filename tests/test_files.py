"""Digests of source files."""

import pytest

from fewsight.files import compute_code_digest


def test_code_digest_depends_on_the_matched_files():
    assert compute_code_digest("error?.py") == compute_code_digest("errors.py")
    assert compute_code_digest("errors.py") != compute_code_digest("errors.py", "files.py")


def test_code_digest_rejects_a_pattern_that_matches_no_file():
    with pytest.raises(ValueError, match=r"'moved/\*\.py' matches no file"):
        compute_code_digest("errors.py", "moved/*.py")
