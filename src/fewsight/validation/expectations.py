"""The Great Expectations checks that a split dataset must pass before training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations import expectations as gxe
from great_expectations.data_context.types.base import ProgressBarsConfig

from fewsight.dataset.dataset import LABELLED_SPLITS, SplitDataset
from fewsight.dataset.issues import DataIssue
from fewsight.splitting.groups import MIN_TRAIN_GROUPS
from fewsight.tasks import MultilabelTask
from fewsight.tasks.calibration import SensitivityTarget
from fewsight.text.names import join_with_or

MIN_PATIENTS = 3  # per class: one each for training, validation and testing
MIN_IMAGES = 3
_FILE_CHECK_NAMES = {  # by `DataIssue.kind`
    "unreadable": "images are readable",
    "blank": "images are not blank",
    "unlabelled": "images have labels",
}


@dataclass(frozen=True)
class Check:
    """One expectation, and the rows that it is evaluated on."""

    name: str
    rows: pd.DataFrame
    expectation: Any
    failure_message: str  # "{labels}" is replaced with the labels of the failing rows
    kind: str = "expectation"


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The result of `validate_dataset`."""

    passed: list[str]  # the names of the checks that were evaluated and passed
    failures: list[DataIssue]


def validate_dataset(
    dataset: SplitDataset, target: SensitivityTarget | None = None, tested: bool = True
) -> Validation:
    """Evaluate every expectation on a split dataset.

    Args:
        dataset: The dataset, after splitting.
        target: If given, there must be enough positive patients to fit its threshold.
        tested: If False, the dataset needs neither a test set nor folds.
    """
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("dataset").add_dataframe_asset("images")
    definition = asset.add_batch_definition_whole_dataframe("rows")
    outcomes: dict[str, bool] = {}
    failures = []
    for chain in _generate_check_chains(dataset, target, tested):
        for check in chain:
            # Great Expectations hashes every column that it is given.
            column = getattr(check.expectation, "column", "path")
            batch = definition.get_batch({"dataframe": check.rows[[column]]})
            outcome = batch.validate(check.expectation, result_format="COMPLETE")
            if outcome.result.get("element_count") == 0:  # vacuously true
                continue
            outcomes[check.name] = outcomes.get(check.name, True) and outcome.success
            if not outcome.success:
                failures.append(_create_failure_issue(check, outcome.result))
                break
    return Validation(passed=[name for name in outcomes if outcomes[name]], failures=failures)


def _create_failure_issue(check: Check, result: dict[str, Any]) -> DataIssue:
    rows = check.rows.loc[result.get("unexpected_index_list", check.rows.index)]
    labels = ", ".join(f'"{label}"' for label in sorted(set(rows.label.dropna()))) or "none"
    return DataIssue(
        kind=check.kind,
        level="error",
        message=check.failure_message.replace("{labels}", labels),
        paths=list(dict.fromkeys(rows.path)),
    )


def _build_case_table(dataset: SplitDataset) -> pd.DataFrame:
    """Return a table with a row for each case and stratum, and for each rejected file."""
    rows: list[list[str | None]] = []
    for split_name, case in dataset.list_split_assignments():
        path = case.path if split_name in LABELLED_SPLITS else f"{split_name}/{case.path}"
        for label in case.strata or [""]:
            rows.append([path, label, case.group, case.digest, split_name, ""])
    for issue in dataset.notices:
        if issue.kind in _FILE_CHECK_NAMES:
            rows += [[path, None, None, None, None, issue.kind] for path in issue.paths]
    columns = ["path", "label", "group", "digest", "split", "defect"]
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _select_splits(table: pd.DataFrame, *split_names: str) -> pd.DataFrame:
    return table[table.split.isin(split_names)]


def _generate_check_chains(
    dataset: SplitDataset, target: SensitivityTarget | None, tested: bool
) -> Iterator[list[Check]]:
    """Yield lists of checks. Each stops at its first failure, so a cause is reported once."""
    table = _build_case_table(dataset)
    messages = {issue.kind: issue.message for issue in dataset.notices}
    for kind, name in _FILE_CHECK_NAMES.items():
        expectation = gxe.ExpectColumnValuesToNotBeInSet(column="defect", value_set=[kind])
        yield [Check(name, table, expectation, messages.get(kind, ""), kind)]

    labelled = _select_splits(table, "train", "validation", "unused", "test")
    development = _select_splits(table, "train", "validation")
    yield [
        Check(
            "there are two classes or more",
            labelled[labelled.label.isin(dataset.task.strata)].drop_duplicates("label"),
            _expect_distinct_values("label", 2),
            "A classifier needs two classes or more, and there is only {labels}.",
        )
    ]
    for label in dataset.task.strata:
        remedy = f'Add to, merge or remove "{label}".'
        if isinstance(dataset.task, MultilabelTask):
            remedy = f'Too few are known to have "{label}"; an empty cell is unknown, not absent.'
        yield _build_class_checks(
            labelled[labelled.label == label],
            development[development.label == label],
            label,
            remedy,
        )

    test = _select_splits(table, "test")
    test_checks = []
    if tested:
        test_checks.append(
            Check(
                "there are test images",
                labelled[labelled.group.isin(dataset.folds)] if dataset.folds else test,
                _expect_row_count(1),
                "No patient can be spared for the test. Add patients.",
            )
        )
    test_checks.append(
        Check(
            "test classes occur in training",
            test,
            gxe.ExpectColumnValuesToBeInSet(column="label", value_set=dataset.task.strata or [""]),
            "No training image has the test label {labels}. Correct it, or remove these images.",
        )
    )
    yield test_checks

    source = _select_splits(table, "source")
    if len(source):
        name = "a source set can form tasks"
        message = "A source set needs two classes or more, of two images or more; see {labels}."
        yield [Check(name, source, _expect_distinct_values("label", 2), message)] + [
            Check(name, rows, _expect_row_count(2), message) for _, rows in source.groupby("label")
        ]
    non_test = _select_splits(table, "train", "validation", "unused", "source", "unlabelled")
    yield _build_leakage_checks(non_test, test)
    yield _build_leakage_checks(_select_splits(table, "train"), _select_splits(table, "validation"))
    yield _build_leakage_checks(source, development)
    if target:
        calibration = _select_splits(table, "validation") if dataset.validation else development
        yield from _generate_sensitivity_checks(dataset, calibration, target)


def _build_class_checks(
    labelled: pd.DataFrame, development: pd.DataFrame, label: str, remedy: str
) -> list[Check]:
    return [
        Check(
            "each class has enough images",
            labelled,
            _expect_row_count(MIN_IMAGES),
            f"A class needs at least {MIN_IMAGES} images. {remedy}",
        ),
        Check(
            "each class has enough patients",
            labelled,
            _expect_distinct_values("group", MIN_PATIENTS),
            f"A class needs at least {MIN_PATIENTS} patients, and those joined by an id, a paired "
            f"name or a duplicate image count as one. {remedy}",
        ),
        Check(
            "each class has patients to train on",
            development,
            _expect_distinct_values("group", MIN_TRAIN_GROUPS),
            f'Fewer than {MIN_TRAIN_GROUPS} patients are left to train on in "{label}". Add some.',
        ),
    ]


def _build_leakage_checks(rows: pd.DataFrame, other_rows: pd.DataFrame) -> list[Check]:
    if not len(other_rows):
        return []
    return [
        Check(
            "no patient is in two splits",
            rows,
            gxe.ExpectColumnValuesToNotBeInSet(column=key, value_set=sorted(set(other_rows[key]))),
            "A patient, or a duplicate image, is in two splits. Run `dvc repro --force`.",
        )
        for key in ("group", "digest")
    ]


def _generate_sensitivity_checks(
    dataset: SplitDataset, calibration: pd.DataFrame, target: SensitivityTarget
) -> Iterator[list[Check]]:
    """Yield checks that the `calibration` rows have enough positive patients for `target`."""
    if isinstance(dataset.task, MultilabelTask):
        endpoints = [[name] for name in target.positive]
    else:
        endpoints = [list(target.positive)]
    folds = sorted(set(dataset.folds.values()))
    for positive_classes in endpoints:
        positives = calibration[calibration.label.isin(positive_classes)].drop_duplicates("group")
        message = target.format_shortage_message(len(positives), join_with_or(positive_classes))
        if folds:
            # Each fold's model must fit the threshold without that fold's patients.
            total = math.ceil(target.min_patient_count * len(folds) / max(len(folds) - 1, 1))
            message += (
                f" Under cross-validation that takes {total} in all, as each fit leaves a fold out."
            )
        fold_positives = [positives[positives.group.map(dataset.folds) != fold] for fold in folds]
        yield [
            Check(
                "enough patients support the target sensitivity",
                rows,
                _expect_distinct_values("group", target.min_patient_count),
                message,
            )
            for rows in [positives, *fold_positives]
        ]


def _expect_distinct_values(column: str, min_count: int) -> Any:
    return gxe.ExpectColumnUniqueValueCountToBeBetween(column=column, min_value=min_count)


def _expect_row_count(min_count: int) -> Any:
    return gxe.ExpectTableRowCountToBeBetween(min_value=min_count)
