"""Upgrading a project to the current format. Its data and MLflow store are not modified."""

import json
from pathlib import Path
from typing import Any

from fewsight import __version__
from fewsight.config.data import SHEET_KEYS, DataParams
from fewsight.config.project import PROJECT_FORMAT, ProjectParams, read_raw_params
from fewsight.config.schema import parse_section
from fewsight.errors import AmbiguousInputError, FewsightError
from fewsight.files import write_atomically, write_text
from fewsight.project import templates
from fewsight.project.study import Study
from fewsight.tables.columns import NO_SPLIT

PARAMS_PATH = Path("params.yaml")
PIPELINE_PATH = Path("dvc.yaml")
GITIGNORE_PATH = Path(".gitignore")
GITATTRIBUTES_PATH = Path(".gitattributes")
REQUIREMENTS_PATH = Path("requirements.txt")


def upgrade_project() -> list[str]:
    """Upgrade the project in the working directory, and return one message for each change.

    Every check runs before the first write. params.yaml is written last, so an interrupted
    upgrade can be run again.

    Raises:
        FewsightError: If a user's stage has the name of a fewsight stage, or a study's data
            cannot be read.
    """
    raw_params = read_raw_params(PARAMS_PATH)
    if not isinstance(raw_params, dict) or raw_params.get("format") not in range(1, PROJECT_FORMAT):
        parse_section(ProjectParams, raw_params, str(PARAMS_PATH))
        return []
    old_format = raw_params["format"]
    params = parse_section(ProjectParams, raw_params | {"format": PROJECT_FORMAT}, str(PARAMS_PATH))
    pipeline = _build_upgraded_pipeline()

    document = templates.read_yaml(PARAMS_PATH)
    changes = []
    for name in params.studies:
        options, ambiguities = _find_compatible_options(name, params, old_format)
        changes += [f"warning: {name}: {ambiguity}" for ambiguity in ambiguities]
        if options:
            study = document["studies"][name]
            study["data"] = (study.get("data") or {}) | options
            option_text = ", ".join(f"{key}: {json.dumps(value)}" for key, value in options.items())
            changes.append(f"{PARAMS_PATH}: {name} has {option_text}, and so is read as before.")

    if pipeline is not None:
        changes.append(_write_pipeline(pipeline, old_format))
        changes.append(_pin_installed_version())
        if old_format == 1:
            changes.append(_write_git_files())
    if old_format == 1:
        document["split"] = document.get("split") or {}
        document["split"]["design"] = "holdout"
        changes.append(f"{PARAMS_PATH}: split.design is holdout, which keeps the test patients.")
    document["format"] = PROJECT_FORMAT
    templates.write_yaml(PARAMS_PATH, document)
    return [*changes, f"{PARAMS_PATH}: the format is {PROJECT_FORMAT}."]


def _build_upgraded_pipeline() -> Any:
    """Return dvc.yaml with the current stages, or None in a clone, where git updates the file."""
    pipeline = templates.read_yaml(PIPELINE_PATH)
    if {"code": "src/fewsight"} in pipeline.get("vars", []):
        return None
    current_stages = templates.build_project_pipeline()["stages"]
    user_stages = {}
    conflicts = []
    for name, stage in pipeline["stages"].items():
        if name not in current_stages:
            user_stages[name] = stage
            continue
        # A stage's command is the same in every format, so it identifies fewsight's stages.
        command = _get_command(stage)
        expected_command = _get_command(current_stages[name])
        if command != expected_command:
            conflicts.append(
                f'{PIPELINE_PATH}: the stage "{name}" runs `{command}`, and fewsight needs that '
                f"name for `{expected_command}`."
            )
    if conflicts:
        remedy = (
            "Nothing was changed. Rename your stage, or restore fewsight's command if you edited "
            "it, and run `fewsight upgrade` again."
        )
        raise FewsightError("\n".join([*conflicts, remedy]))
    pipeline["stages"] = {**current_stages, **user_stages}
    return pipeline


def _get_command(stage: Any) -> object:
    return stage.get("do", stage).get("cmd")


def _write_pipeline(pipeline: Any, old_format: int) -> str:
    backup_path = PIPELINE_PATH.with_name(f"{PIPELINE_PATH.name}.format-{old_format}")
    if not backup_path.exists():  # after an interruption, dvc.yaml is no longer the original
        with write_atomically(backup_path) as temporary_path:
            temporary_path.write_bytes(PIPELINE_PATH.read_bytes())
    templates.write_yaml(PIPELINE_PATH, pipeline)
    return (
        f"{PIPELINE_PATH}: fewsight's stages are replaced, and your own are kept. "
        f"The previous file is {backup_path}."
    )


def _write_git_files() -> str:
    patterns = _read_text_if_present(GITIGNORE_PATH)
    if not patterns.startswith(templates.GITIGNORE):
        write_text(GITIGNORE_PATH, f"{templates.GITIGNORE}\n{patterns}")
    if not GITATTRIBUTES_PATH.exists():
        write_text(GITATTRIBUTES_PATH, templates.GITATTRIBUTES)
    return f"{GITIGNORE_PATH}: git now takes only new files that are known to be safe."


def _pin_installed_version() -> str:
    lines = _read_text_if_present(REQUIREMENTS_PATH).splitlines(keepends=True)
    other_lines = [line for line in lines if not line.startswith("fewsight==")]
    write_text(REQUIREMENTS_PATH, "".join([templates.REQUIREMENTS, *other_lines]))
    return f"{REQUIREMENTS_PATH}: fewsight is pinned to {__version__}, so every stage will rerun."


def _read_text_if_present(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _find_compatible_options(
    name: str, params: ProjectParams, old_format: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the data options that read a study as `old_format` did, and the errors they avoid."""
    study_params = params.studies[name]
    options: dict[str, Any] = {}
    if old_format == 1:  # format 1 treated each frame as a case, and ignored split columns
        options["case"] = "image"
        if any(getattr(study_params.data, key) for key in SHEET_KEYS):
            options["split_column"] = NO_SPLIT
    ambiguities: list[str] = []
    while name not in params.synthetic:
        data = parse_section(DataParams, study_params.data.model_dump() | options, str(PARAMS_PATH))
        studies = {name: study_params.model_copy(update={"data": data})}
        study = Study(name, params.model_copy(update={"studies": studies}))
        if not study.data_directory.exists():
            raise FewsightError(f"{study.data_directory} is missing. Run `dvc pull` first.")
        try:
            study.read_data_files()
            break
        except AmbiguousInputError as error:
            if options | error.literal_options == options:
                raise
            options |= error.literal_options
            ambiguities.append(str(error))
    return options, ambiguities
