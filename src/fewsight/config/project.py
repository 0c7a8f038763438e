"""The schema of a project's params.yaml."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import StringConstraints, model_validator
from ruamel.yaml import YAML, YAMLError

from fewsight.config.data import DataParams, SyntheticParams
from fewsight.config.fit import STUDY_NAME_PATTERN, FitParams, RecipeName, SharedParams
from fewsight.config.schema import Section, parse_section
from fewsight.errors import FewsightError

PROJECT_FORMAT = 3
StudyName = Annotated[str, StringConstraints(pattern=STUDY_NAME_PATTERN)]


class StudyParams(Section):
    """One entry of the `studies` section."""

    recipe: RecipeName = "tokens"
    data: DataParams = DataParams()


class ProjectParams(SharedParams):
    """The whole of params.yaml."""

    format: int = PROJECT_FORMAT
    synthetic: dict[StudyName, SyntheticParams] = {}
    studies: dict[StudyName, StudyParams]

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, values: Any) -> Any:
        project_format = values.get("format") if isinstance(values, dict) else None
        if isinstance(project_format, int) and project_format > PROJECT_FORMAT:
            raise ValueError(
                f"this project has format {project_format}, later than {PROJECT_FORMAT}. "
                "Upgrade fewsight."
            )
        if project_format in range(1, PROJECT_FORMAT):
            raise ValueError("an earlier fewsight made this project. Run `fewsight upgrade` here.")
        return values

    def get_fit_params(self, study_name: str) -> FitParams:
        """Return the shared sections with the recipe of the study `study_name`."""
        sections = {key: vars(self)[key] for key in SharedParams.model_fields}
        return FitParams.model_construct(**sections, recipe=self.studies[study_name].recipe)


def load_params(path: Path) -> ProjectParams:
    """Read and validate the params.yaml at `path`."""
    return parse_section(ProjectParams, read_raw_params(path), str(path))


def read_raw_params(path: Path) -> Any:
    """Parse the YAML file at `path` without validating it."""
    if not path.exists():
        raise FewsightError(f"There is no {path} here. Run this in a project from `fewsight init`.")
    try:
        return YAML(typ="safe", pure=True).load(path)
    except YAMLError as error:
        raise FewsightError(f"{path} is not valid YAML: {error}") from None
