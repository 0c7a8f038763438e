"""A study's parameters and artifact paths, relative to the project directory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fewsight.annotations.held_out_patients import HeldOutPatients
from fewsight.annotations.merging import apply_pool_annotations, apply_review_annotations
from fewsight.annotations.store import AnnotationStore
from fewsight.config.data import SHEET_KEYS
from fewsight.config.project import ProjectParams, StudyParams, load_params
from fewsight.config.schema import suggest_closest_match
from fewsight.dataset.dataset import BaseDataset, Catalog, SplitDataset
from fewsight.dataset.image_summary import load_image_summaries
from fewsight.errors import FewsightError
from fewsight.ingestion.batches import ImageBatch, list_batches
from fewsight.ingestion.catalog import read_catalog
from fewsight.ingestion.listing import ROLES
from fewsight.splitting.history import SplitHistory
from fewsight.tasks import Task
from fewsight.tasks.calibration import SensitivityTarget
from fewsight.workspace import StudyPaths, get_project_root

if TYPE_CHECKING:
    from fewsight.search.search import Search


@dataclass(frozen=True)
class Study(StudyPaths):
    """One entry of `studies` in params.yaml: a dataset, a task and a recipe."""

    params: ProjectParams

    @property
    def study_params(self) -> StudyParams:
        """This study's entry in the `studies` section."""
        return self.params.studies[self.name]

    def read_annotated_dataset(self) -> Catalog:
        """Read the study's data, and merge in the annotations from the labelling page.

        For an unlabelled pool (`data.archive`), this also updates the record of held-out patients.
        """
        dataset = self.read_data_files()
        annotations = self.annotation_store.read_annotations()
        if not self.study_params.data.archive:
            return apply_review_annotations(dataset, annotations)
        groups = self.held_out_patients.update_groups(
            dataset.train, annotations, self.params.split.seed
        )
        return apply_pool_annotations(dataset, annotations, groups)

    @property
    def held_out_patients(self) -> HeldOutPatients:
        """The record of the unlabelled pool's test patients."""
        return HeldOutPatients(
            self.data_directory / "held_out_patients.json",
            self.work_directory / "held_out_patients.lock",
        )

    @property
    def annotation_store(self) -> AnnotationStore:
        """The annotations from the labelling page."""
        return AnnotationStore(
            self.data_directory / "labelling.csv", self.work_directory / "labelling.lock"
        )

    def load_split_history(self) -> SplitHistory:
        """Load the split history, which is empty before the first run."""
        # A DVC experiment in a temporary copy may have to use the workspace's split history.
        for paths in (self, StudyPaths(self.name, project_directory=get_project_root())):
            if paths.history_path.exists():
                return SplitHistory.load(paths.work_directory)
        return SplitHistory()

    def read_data_files(self, new_batches: Sequence[ImageBatch] = ()) -> Catalog:
        """Read the images and label sheets, without the labelling page's annotations.

        Args:
            new_batches: Added images to read in addition to those in `data_directory`.
        """
        image_directories = {
            role: self.data_directory / role
            for role in ROLES
            if role == "images" or (self.data_directory / role).exists()
        }
        params = self.study_params.data
        sheet_paths = {
            key: str(self.data_directory / name)
            for key in SHEET_KEYS
            if (name := getattr(params, key))
        }
        batches = [*list_batches(self.data_directory), *new_batches]
        return read_catalog(
            image_directories, params.model_copy(update=sheet_paths), batches=batches
        )

    def resolve_sensitivity_target(self, task: Task) -> SensitivityTarget | None:
        """Return the sensitivity target that applies to this study, if any."""
        return self.params.resolve_sensitivity_target(task, is_shared=len(self.params.studies) > 1)

    def resolve_positive_class(self, classes: list[str]) -> str | None:
        """Return the class in `classes` that `report.positive` names, if any."""
        return self.params.resolve_positive_class(classes, is_shared=len(self.params.studies) > 1)

    @cached_property
    def development_set(self) -> SplitDataset:
        """Every case that training uses. It contains nothing from the test set."""
        return SplitDataset.load_json(self.development_set_path)

    def load_catalog(self) -> Catalog:
        """Load the output of the `catalog` stage."""
        return Catalog.load_json(self.catalog_path)

    def load_cohort(self) -> SplitDataset:
        """Load the output of the `split` stage, including the test set."""
        return SplitDataset.load_json(self.cohort_path)

    def attach_image_summaries[D: BaseDataset](self, dataset: D) -> D:
        """Return `dataset` with the image summaries that the `catalog` stage stored."""
        return replace(dataset, image_summaries=load_image_summaries(self.work_directory))

    def create_search(self) -> Search:
        """Create the study's hyperparameter search without running it."""
        from fewsight.fitting import create_search  # imports PyTorch

        return create_search(
            self.development_set,
            self.params.get_fit_params(self.name),
            self.work_directory,
            self._cache_directory,
        )

    @property
    def test_token_directory(self) -> Path:
        """The cache of the test images' tokens, which `evaluate` fills and `compare` removes."""
        return self._cache_directory / "test-tokens" / self.name

    @property
    def _cache_directory(self) -> Path:
        return get_project_root() / ".cache"


def open_studies(names: Sequence[str] = ()) -> list[Study]:
    """Return the named studies of the project in the working directory, or all if none is named."""
    params = load_params(Path("params.yaml"))
    for name in names:
        if name not in params.studies:
            raise FewsightError(
                f'params.yaml has no study "{name}". {suggest_closest_match(name, params.studies)}'
            )
    return [Study(name, params) for name in names or params.studies]
