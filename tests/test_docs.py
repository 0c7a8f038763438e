"""The manual's generated pages are current, and its links resolve."""

import re
from pathlib import Path

import pytest

from docs.reference.generate import generate_pages

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_reference_pages_match_the_code():
    for path, expected_text in generate_pages().items():
        assert path.read_text(encoding="utf-8") == expected_text, "Run `make reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
