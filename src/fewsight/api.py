"""The Python training API. It applies a project's checks and needs none of its files."""

import logging
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

from fewsight import fitting
from fewsight.adapters import contamination
from fewsight.config.data import SplitParams
from fewsight.config.fit import (
    STUDY_NAME_PATTERN,
    ExportParams,
    FitParams,
    RecipeName,
    ReportParams,
    SearchParams,
    SelectParams,
)
from fewsight.config.recipes import (
    ComputeParams,
    FinetuneParams,
    MamlParams,
    MetaParams,
    TokensParams,
)
from fewsight.config.schema import parse_section
from fewsight.cross_validation import (
    compute_pooled_scores,
    create_outer_searches,
    pool_baseline_predictions,
)
from fewsight.dataset.dataset import BaseDataset, SplitDataset
from fewsight.dataset.issues import log_data_issues, raise_on_errors
from fewsight.errors import FewsightError
from fewsight.evaluation import external, tables
from fewsight.evaluation.graph_tokens import TokenPredictor
from fewsight.evaluation.label_issues import (
    LabelIssue,
    find_label_issues,
    format_label_issue_table,
)
from fewsight.evaluation.records import MetricsRecord
from fewsight.evaluation.scores import predict_test_cases
from fewsight.files import create_temporary_directory, write_atomically
from fewsight.inference.results import get_csv_columns
from fewsight.inference.sources import InputSource
from fewsight.outputs import check_replaceable
from fewsight.public_dataset import Dataset, ModelDataset
from fewsight.report.context import ReportContext
from fewsight.result import Result
from fewsight.search import runner
from fewsight.search.records import RulePredictions
from fewsight.search.sampling import build_optuna_study
from fewsight.search.trials import Trial
from fewsight.search.work_directory import check_work_directory
from fewsight.splitting.splits import sample_labels
from fewsight.text.names import pluralize
from fewsight.tracking.registration import (
    ModelRegistration,
    collect_training_params,
    format_registration,
)
from fewsight.validation.expectations import validate_dataset
from fewsight.validation.preparation import prepare_dataset, prepare_split_dataset
from fewsight.validation.shortcuts import ShortcutReport, find_shortcuts

if TYPE_CHECKING:
    import optuna

logger = logging.getLogger(__name__)

# A section of params.yaml: its pydantic model, a mapping of its keys, or None for the defaults.
type SectionArgument[S] = S | Mapping[str, Any] | None

MODEL_SIGNATURE = b"\x0a\x08fewsight\x12"  # the metadata key, as protobuf encodes it


def fit(
    data: Dataset,
    *,
    recipe: RecipeName = "tokens",
    split: SectionArgument[SplitParams] = None,
    tokens: SectionArgument[TokensParams] = None,
    finetune: SectionArgument[FinetuneParams] = None,
    maml: SectionArgument[MamlParams] = None,
    meta: SectionArgument[MetaParams] = None,
    search: SectionArgument[SearchParams] = None,
    select: SectionArgument[SelectParams] = None,
    export: SectionArgument[ExportParams] = None,
    report: SectionArgument[ReportParams] = None,
    compute: SectionArgument[ComputeParams] = None,
    seed: int | None = None,
    track: str | None = None,
    folder: str | PathLike[str] | None = None,
    on_trial: runner.TrialCallback | None = None,
) -> Model:
    """Train and calibrate an ensemble on every labelled case outside the dataset's test set.

    The arguments from `split` to `compute` are the sections of params.yaml with those names,
    given as dictionaries, as in `search={"trials": 5}`. Omitted keys take their defaults.

    Args:
        data: A dataset from `Dataset.read` or `Dataset.from_frame`.
        recipe: The training method: "tokens" (a head on a frozen backbone), "finetune" or "maml".
        split: Split parameters. `{"design": "holdout"}` holds out test patients, as a project does.
        tokens: Parameters of the "tokens" recipe.
        finetune: Parameters of the "finetune" recipe.
        maml: Parameters of the "maml" recipe.
        meta: Parameters for learning an initialisation from the source set.
        search: Parameters of the hyperparameter search.
        select: Parameters of checkpoint selection.
        export: The ONNX model's precision and sensitivity target.
        report: The report's prevalence, positive class and subgroups.
        compute: The device, precision and executor.
        seed: Sets both `split.seed` and `search.seed`.
        track: The name of an MLflow experiment to log to, and of the model to register
            a version of. It becomes @candidate, and @champion only if it is the first.
        folder: A directory that keeps the feature cache and the trials, so that another process
            can resume and Ray's nodes can read them. By default they are temporary.
        on_trial: Called with each trial when it finishes.

    Returns:
        The fitted model.

    Raises:
        FewsightError: If a parameter is invalid, or the data fails a check.
    """
    _check_dataset_type(data)
    params = _parse_fit_params(
        recipe,
        seed,
        split=split,
        tokens=tokens,
        finetune=finetune,
        maml=maml,
        meta=meta,
        search=search,
        select=select,
        export=export,
        report=report,
        compute=compute,
    )
    is_holdout = params.split.design == "holdout"
    if is_holdout:
        dataset = prepare_dataset(data, params.split)
    else:
        dataset = sample_labels(SplitDataset.from_dataset(data), params.split)
        dataset = prepare_split_dataset(dataset)
    model = Model(dataset, params, is_holdout, track, folder, on_trial)
    model._register_if_tracked(model.evaluate().metrics if track and dataset.test else None)
    return model


def cross_validate(
    data: Dataset,
    *,
    recipe: RecipeName = "tokens",
    split: SectionArgument[SplitParams] = None,
    tokens: SectionArgument[TokensParams] = None,
    finetune: SectionArgument[FinetuneParams] = None,
    maml: SectionArgument[MamlParams] = None,
    meta: SectionArgument[MetaParams] = None,
    search: SectionArgument[SearchParams] = None,
    select: SectionArgument[SelectParams] = None,
    export: SectionArgument[ExportParams] = None,
    report: SectionArgument[ReportParams] = None,
    compute: SectionArgument[ComputeParams] = None,
    seed: int | None = None,
    track: str | None = None,
    folder: str | PathLike[str] | None = None,
    on_trial: runner.TrialCallback | None = None,
) -> Result:
    """Run nested cross-validation by patient, and fit a final model on all patients.

    Each patient is tested once, by a complete `fit` that excludes the patient's fold. The
    arguments are those of `fit`, and `split={"folds": 10}` sets the number of folds.

    Returns:
        The metrics and predictions pooled over the folds. Its `model` is the final model.

    Raises:
        FewsightError: If a parameter is invalid, or the data fails a check.
    """
    _check_dataset_type(data)
    params = _parse_fit_params(
        recipe,
        seed,
        split=split,
        tokens=tokens,
        finetune=finetune,
        maml=maml,
        meta=meta,
        search=search,
        select=select,
        export=export,
        report=report,
        compute=compute,
    )
    dataset = prepare_dataset(data, params.split.model_copy(update={"design": "cross-validation"}))
    model = Model(dataset, params, True, track, folder, on_trial)
    searches = create_outer_searches(model._search)
    runner.run_searches(searches, title="Cross-validation")
    metadata = model._predictor.metadata
    target = params.resolve_sensitivity_target(data.task)
    scores = compute_pooled_scores(searches, metadata, target, model._positive_class)
    context = model._build_report_context(pool_baseline_predictions(searches))
    result = Result(model, scores, context, model._shortcuts.background_auroc)
    model._register_if_tracked(result.metrics)
    return result


class Model:
    """A fitted ensemble, returned by `fit`. It predicts with the ONNX model that `save` writes."""

    def __init__(
        self,
        data: SplitDataset,
        params: FitParams,
        will_be_tested: bool,
        track: str | None,
        directory: str | PathLike[str] | None,
        on_trial: runner.TrialCallback | None,
    ) -> None:
        """Validate `data` and train the ensemble. Call `fit`, which prepares these arguments."""
        if track is not None and not (
            isinstance(track, str) and re.fullmatch(STUDY_NAME_PATTERN, track)
        ):
            raise FewsightError(f"track must be a name of letters, digits, - and _, not {track!r}.")
        self.data = ModelDataset.from_dataset(data)
        self.params = params
        self.name = track or "model"
        self._experiment_name = track
        target = params.resolve_sensitivity_target(data.task)
        self._positive_class = params.resolve_positive_class(data.classes)
        params.check_recipe_supports(data)
        log_data_issues(issue for issue in data.notices if issue.kind == contamination.ISSUE_KIND)
        contamination.check_adapter(data, params, target is not None)
        self._validation = validate_dataset(data, target, will_be_tested)
        raise_on_errors(self._validation.failures)

        work_directory = None
        cache_directory = None
        if directory is not None:
            work_directory = Path(directory).absolute()
            cache_directory = work_directory / "tokens"
            check_work_directory(work_directory)
        self._search = fitting.create_search(
            data.without_test_set(), params, work_directory, cache_directory
        )

        callbacks = [on_trial] if on_trial else []
        if track:
            from fewsight.tracking.runs import log_trial  # imports MLflow

            callbacks.append(partial(log_trial, track))

        def run_callbacks(trial: Trial) -> None:
            for callback in callbacks:
                callback(trial)

        self._fitted, self._selection = fitting.fit_ensemble(self._search, target, run_callbacks)

    def predict(self, images: InputSource | Iterable[InputSource]) -> pd.DataFrame:
        """Predict a label and class probabilities for each case in `images`.

        Args:
            images: One or more files, directories, arrays or PIL images.

        Returns:
            One row per case, with the columns of `fewsight predict`.
        """
        rows = [prediction.row() for prediction in self._predictor.predict(images)]
        return pd.DataFrame(rows, columns=get_csv_columns(self._predictor.metadata))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the ONNX model, for `fewsight.Predictor`, `fewsight serve` or ONNX Runtime.

        Args:
            path: The output file. An existing file is replaced only if it is a fewsight model.
        """
        check_replaceable(Path(path), MODEL_SIGNATURE, "a fewsight model")
        with write_atomically(Path(path)) as temporary_path:
            shutil.copyfile(self._onnx_path, temporary_path)

    def evaluate(self, data: Dataset | None = None, *, separate_patients: bool = False) -> Result:
        """Score the model on its own test set, or on `data` without the training patients.

        Args:
            data: Another labelled dataset.
            separate_patients: The ids in `data` are another site's, so equal ids are different
                people. Duplicates of training images are still excluded.

        Returns:
            The metrics and predictions.
        """
        if data is None:
            return self._evaluate_test_set()
        positive_classes = data.task.positive
        training_data = replace(self._search.dataset, image_summaries=self.data.image_summaries)
        metadata = self._predictor.metadata
        test_set = external.prepare_test_set(data, metadata, training_data, separate_patients)
        context = ReportContext.from_external_set(test_set, self.params.report)
        scores = external.score_external_dataset(self._predictor, test_set, positive_classes)
        return Result(self, scores, context)

    @property
    def held_out(self) -> pd.DataFrame:
        """Each training case's out-of-fold prediction, by the members that did not train on it."""
        table = tables.build_out_of_fold_table(
            self.data, self._fitted.out_of_fold_logits, self._fitted.calibration
        )
        return self._build_traced_frame(table)

    @property
    def suspects(self) -> pd.DataFrame:
        """The training cases, in descending order of label-error score."""
        return self._build_traced_frame(format_label_issue_table(self._label_issues))

    @property
    def study(self) -> optuna.Study:
        """The hyperparameter search as an Optuna study, for Optuna's plots and tables."""
        trials = list(self._search.trials.values())
        return build_optuna_study(self._search.recipe.space, trials, self.name)

    def __repr__(self) -> str:
        """Return the ensemble's size, its classes and the number of training cases."""
        classes = ", ".join(self.data.classes)
        case_count = pluralize(len(self.data.labelled), self.data.grouping.case_noun)
        return f"An ensemble of {len(self._fitted.members)} on {classes}, from {case_count}"

    @cached_property
    def _onnx_path(self) -> Path:
        path = create_temporary_directory() / "model.onnx"
        self._fitted.export_onnx(path, self.name, self.params.export.precision)
        return path

    @cached_property
    def _predictor(self) -> TokenPredictor:
        return TokenPredictor(self._onnx_path, self.params.compute.device, bulk=True)

    @cached_property
    def _label_issues(self) -> list[LabelIssue]:
        return find_label_issues(
            self.data, self._fitted.out_of_fold_logits, self._fitted.calibration
        )

    @cached_property
    def _shortcuts(self) -> ShortcutReport:
        shortcuts = find_shortcuts(self.data)
        if shortcuts.notice and shortcuts.notice.level == "warning":
            log_data_issues([shortcuts.notice])
        return shortcuts

    def _evaluate_test_set(self) -> Result:
        test_cases = self.data.test
        if not test_cases:
            raise FewsightError("This model has no test set. Pass `data`, or use cross_validate.")
        predictor = self._predictor
        with TemporaryDirectory() as directory, predictor.cache_tokens(Path(directory)):
            predicted_cases = predict_test_cases(predictor, test_cases)
            baseline_rules = fitting.predict_selection_rules(
                self._search, self._selection, test_cases, predictor
            )
        scores = predicted_cases.compute_scores(self._positive_class)
        background_auroc = self._shortcuts.background_auroc
        return Result(self, scores, self._build_report_context(baseline_rules), background_auroc)

    def _build_report_context(self, baseline_rules: dict[str, RulePredictions]) -> ReportContext:
        return ReportContext.from_study(
            self.data,
            self.params.report,
            positive_class=self._positive_class,
            shortcut_issue=self._shortcuts.notice,
            passed_checks=self._validation.passed,
            selection=self._selection,
            baseline_rules=baseline_rules,
            label_issues=self._label_issues,
        )

    def _build_traced_frame(self, table: Sequence[Sequence[Any]]) -> pd.DataFrame:
        ood_scores = self._fitted.compute_out_of_fold_ood_scores()
        header, *rows = tables.append_trace_columns(
            table, self.data, ood_scores, self._predictor.model_id
        )
        return pd.DataFrame(rows, columns=header)

    def _register_if_tracked(self, metrics: MetricsRecord | None) -> None:
        if not self._experiment_name:
            return
        has_source = self._search.initialisation_path.exists()
        training_params = collect_training_params(self.params, has_source)
        registration = ModelRegistration(
            name=self._experiment_name, model_path=self._onnx_path, training_params=training_params
        )
        number = registration.register_model(
            self.data,
            self._fitted.provenance,
            trials=list(self._search.trials.values()),
            selection=self._selection,
            metrics=metrics,
        )
        logger.info(format_registration(self._experiment_name, number))


def _check_dataset_type(data: object) -> None:
    if not isinstance(data, BaseDataset):
        raise FewsightError(
            "data must be a Dataset, from Dataset.read or Dataset.from_frame, "
            f"not a {type(data).__name__}."
        )


def _parse_fit_params(recipe: RecipeName, seed: int | None, **sections: Any) -> FitParams:
    """Validate the arguments of `fit`. A section that is None takes its defaults."""
    values = {name: section for name, section in sections.items() if section is not None}
    if seed is not None:
        for name in ("split", "search"):
            values[name] = dict(values.get(name, {})) | {"seed": seed}
    return parse_section(FitParams, values | {"recipe": recipe}, "The settings")
