"""The template files of a new project."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fewsight import __version__
from fewsight.files import write_atomically

# DVC reads /data/* as hiding all of data/, and then misses the .dvc files there: hence the "?".
GITIGNORE = """\
# Images, sheets, predictions and reports name patients, wherever they are written. So git takes
# only the files listed here, and DVC versions the data. List a file of your own once you have
# checked it, as in: !/analysis.R
/*
!/.dvc/
!/.dvcignore
!/.fewsight-output
!/.gitattributes
!/.gitignore
!/dvc.lock
!/dvc.yaml
!/params.yaml
!/requirements.txt
!/data/
/data/?*
!/data/*.dvc
!/results/
/results/?*
!/results/*/
/results/*/*
!/results/*/metrics.json
!/results/*/plots/
/results/*/plots/*
!/results/*/plots/confusion.csv
!/results/*/plots/curves.csv
!/results/*/plots/roc.csv
"""
GITATTRIBUTES = (
    "# DVC hashes these files, so their line ends must be alike on every system.\n* -text\n"
)
REQUIREMENTS = f"fewsight=={__version__}\n"


def get_template_directory() -> Path:
    """Return the package's template directory, or the repository root in an editable install."""
    packaged_directory = Path(__file__).parents[1] / "template"
    return packaged_directory if packaged_directory.is_dir() else Path(__file__).parents[3]


def build_project_pipeline() -> Any:
    """Return the repository's dvc.yaml, with requirements.txt as a dependency in place of src/."""
    pipeline = read_yaml(get_template_directory() / "dvc.yaml")
    pipeline["stages"].pop("synthesize")
    pipeline["vars"][0]["code"] = "requirements.txt"
    return pipeline


def read_yaml(path: Path) -> Any:
    """Read a YAML file, preserving its comments and layout."""
    return _create_yaml().load(path)


def write_yaml(path: Path, values: Any) -> None:
    """Write `values` to `path` atomically, with any comments that `read_yaml` preserved."""
    with write_atomically(path) as temporary_path:
        _create_yaml().dump(values, temporary_path)


def _create_yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None),
        lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null"),
    )
    return yaml
