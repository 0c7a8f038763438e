"""`fewsight upgrade` replaces only fewsight's own stages, and adds only the options it must."""

from pathlib import Path

import pytest
from ruamel.yaml import YAML

from fewsight import __version__
from fewsight.cli import main
from tests import tiny

pytestmark = pytest.mark.slow

OLD_PIPELINE = """\
vars:
  - code: requirements.txt
stages:
  catalog:
    foreach: ${studies}
    do:
      cmd: fewsight stage catalog ${key}
      deps: [user-edit.txt]
"""
OLD_PARAMS = """\
format: {old_format}
studies:
  eyes:
    data: {{patient_pattern: '{pattern}'}}
split: {{design: cross-validation}}
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tiny.write_synthetic_images(tmp_path_factory.mktemp("synthetic") / "eyes")


@pytest.fixture
def write_old_project(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_old_project(old_format, user_stage_name):
        Path("data/eyes").mkdir(parents=True)
        (data_directory / "images").copy("data/eyes/images")
        params = OLD_PARAMS.format(old_format=old_format, pattern=tiny.PATIENT_PATTERN)
        Path("params.yaml").write_text(params)
        Path("dvc.yaml").write_text(f"{OLD_PIPELINE}  {user_stage_name}:\n    cmd: Rscript my.R\n")
        Path("requirements.txt").write_text(f"fewsight==0.{old_format}.0\nseaborn\n")
        Path(".gitignore").write_text("/private\n")

    return write_old_project


def read_top_level_files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def read_yaml(name):
    return YAML(typ="safe").load(Path(name))


@pytest.mark.parametrize(
    ("old_format", "name"), [(1, "folds"), (1, "inputs"), (1, "shortcuts"), (2, "report")]
)
def test_stage_name_conflict_stops_before_any_write(write_old_project, capsys, old_format, name):
    write_old_project(old_format, name)
    original_files = read_top_level_files()
    assert main(["upgrade"]) == 1
    error_message = capsys.readouterr().err
    assert f'"{name}" runs `Rscript my.R`' in error_message
    assert "Rename your stage" in error_message
    assert read_top_level_files() == original_files


@pytest.mark.parametrize("name", ["my-folds", "synthesize"])
def test_user_stage_is_kept_and_pipeline_is_backed_up(write_old_project, name):
    write_old_project(1, name)
    original_pipeline = Path("dvc.yaml").read_bytes()
    assert main(["upgrade"]) == 0
    stages = read_yaml("dvc.yaml")["stages"]
    assert stages[name] == {"cmd": "Rscript my.R"}
    assert stages["folds"]["do"]["cmd"] == "fewsight stage folds ${key}"
    assert Path("dvc.yaml.format-1").read_bytes() == original_pipeline


def test_format_2_upgrade_changes_only_format_stages_and_pin(write_old_project):
    write_old_project(2, "mine")
    original_params = read_yaml("params.yaml")
    assert main(["upgrade"]) == 0
    assert read_yaml("params.yaml") == original_params | {"format": 3}
    assert {"mine", "register"} <= set(read_yaml("dvc.yaml")["stages"])
    assert __version__ != "0.2.0"  # only a new pin reruns the stages
    assert Path("requirements.txt").read_text() == f"fewsight=={__version__}\nseaborn\n"
    assert Path(".gitignore").read_text() == "/private\n"


def test_format_2_upgrade_reports_ambiguity_with_added_option(write_old_project, capsys):
    write_old_project(2, "mine")
    image_names = sorted(path.name for path in Path("data").rglob("*.png"))
    rows = [f"{name},{['NA', 'DME'][index % 2]}" for index, name in enumerate(image_names)]
    Path("data/eyes/labels.csv").write_text("\n".join(["image,label", *rows]))
    data_params = {"labels": "labels.csv", "one_per_patient": True}
    tiny.set_params(Path(), studies={"eyes": {"data": data_params}})
    assert main(["upgrade"]) == 0
    upgraded_params = read_yaml("params.yaml")["studies"]["eyes"]["data"]
    assert upgraded_params == data_params | {"relabel": {"NA": "NA"}}
    assert "warning: eyes: " in capsys.readouterr().err
