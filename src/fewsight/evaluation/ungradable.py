"""Ungradable cases in an evaluation, where they count as errors, and in a site's calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fewsight.dataset.case import Case
from fewsight.errors import FewsightError
from fewsight.inference.grading import FrameSelection, format_exclusions, select_frames
from fewsight.inference.metadata import ModelMetadata
from fewsight.inference.ood import compute_row_norms, fit_site_ood_reference
from fewsight.tasks import MultilabelTask

if TYPE_CHECKING:
    from fewsight.inference.results import Prediction
    from fewsight.inference.split_graph import CaseFeatures, SplitGraph


def penalize_ungradable(prediction: Prediction, case: Case, metadata: ModelMetadata) -> Prediction:
    """Return the worst possible prediction if `prediction` is ungradable, or else `prediction`.

    Declining the difficult cases then improves no metric. The copy keeps its `ungradable` reason.
    """
    if not prediction.ungradable:
        return prediction
    if metadata.task == MultilabelTask.name:
        classes = tuple(name for name in metadata.classes if not case.findings.get(name))
    else:
        classes = (_select_wrong_class(case.label, metadata),)
    return replace(
        prediction,
        label=";".join(classes),
        classes=classes,
        probabilities={name: float(name in classes) for name in metadata.classes},
    )


def _select_wrong_class(label: str, metadata: ModelMetadata) -> str:
    """Return the farthest class from `label`, preferring those across the positive endpoint."""
    if label not in metadata.classes:  # a site's own binary label
        return metadata.classes[0]
    target_index = metadata.classes.index(label)
    diseases = metadata.get_disease_indices()
    wrong_index = max(
        range(len(metadata.classes)),
        key=lambda index: (
            (index in diseases) != (target_index in diseases),
            abs(index - target_index),
        ),
    )
    return metadata.classes[wrong_index]


@dataclass(frozen=True, kw_only=True)
class GradableSite:
    """The part of a site's data that a calibration may use."""

    cases: list[Case]
    features: list[CaseFeatures]  # of each case's usable frames
    ood_reference: np.ndarray  # the site's OOD centre and radius, as in `inference.metadata`
    ungradable: dict[str, str]  # each other case's path, and the reason
    messages: list[str]  # one for each case with an excluded frame


def select_gradable_cases(split_graph: SplitGraph, cases: Sequence[Case]) -> GradableSite:
    """Grade `cases` as the calibrated model will, by their distance from the site's own centre."""
    metadata = split_graph.metadata
    features = split_graph.extract_features(cases)
    usable = [select_frames(case_features.frames, metadata).usable for case_features in features]
    groups = [case.group for case, indices in zip(cases, usable, strict=True) for _ in indices]
    if len(set(groups)) < 2:
        raise FewsightError(
            f"Only {len(set(groups))} of the patients in --images has a usable frame. "
            "Give images of the modality that the model was trained on."
        )
    positions = [
        case_features.position[indices]
        for case_features, indices in zip(features, usable, strict=True)
    ]
    ood_reference = fit_site_ood_reference(np.concatenate(positions), groups)

    site = GradableSite(
        cases=[], features=[], ood_reference=ood_reference, ungradable={}, messages=[]
    )
    for case, case_features in zip(cases, features, strict=True):
        selection = _select_site_frames(case_features, ood_reference, metadata)
        usable_features = case_features.select_frames(selection.usable)
        positive_classes: Sequence[str] = ()
        if selection.usable and selection.exclusions:
            positive_classes = metadata.get_positive_classes(
                split_graph.run_decision_subgraph([usable_features])["label"][0]
            )
        clauses = []
        if reason := selection.find_ungradable_reason(positive_classes, metadata):
            site.ungradable[case.path] = reason
            clauses.append(f"ungradable: {reason}")
        else:
            site.cases.append(case)
            site.features.append(usable_features)
        if selection.exclusions:
            clauses.append(f"excluded: {format_exclusions(list(selection.exclusions.values()))}")
            site.messages.append(f"{case.path}: {'; '.join(clauses)}.")
    return site


def _select_site_frames(
    features: CaseFeatures, ood_reference: np.ndarray, metadata: ModelMetadata
) -> FrameSelection:
    scores = compute_row_norms(features.position - ood_reference[:-1]) / ood_reference[-1]
    frames = [
        replace(frame, unfamiliarity=float(score))
        for frame, score in zip(features.frames, scores, strict=True)
    ]
    return select_frames(frames, metadata)
