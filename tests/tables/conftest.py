import pytest

from fewsight.config.data import DataParams
from fewsight.ingestion.label_names import resolve_labels
from fewsight.ingestion.listing import list_images


@pytest.fixture
def label_files(tmp_path):
    """Return a function that creates image files and labels them from a sheet, undecoded.

    The sheet is a path or CSV text. The result is the items by path, and the data issues by kind.
    """

    def label_files(sheet, image_paths, source_paths=(), **options):
        if isinstance(sheet, str):
            (tmp_path / "labels.csv").write_text(sheet, encoding="utf-8")
            sheet = tmp_path / "labels.csv"
        directories = {}
        for role, paths in {"images": image_paths, "source": source_paths}.items():
            for path in paths:
                directories[role] = tmp_path / role
                (tmp_path / role / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / role / path).write_bytes(b"\x89PNG\r\n\x1a\n")
        params = DataParams(labels=str(sheet), **options)
        discovered_files, issues = list_images(directories, params)
        items = {
            item.display_path: item for item in resolve_labels(discovered_files, params, issues)
        }
        return items, {issue.kind: issue.paths for issue in issues}

    return label_files
