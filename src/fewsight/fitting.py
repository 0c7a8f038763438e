"""Training a calibrated ensemble from a dataset. Every training entry point calls this module.

`fit_ensemble` runs all the steps. The stages of a project run the same steps one at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fewsight.adapters.packaged import select_adapter
from fewsight.config.fit import DEFAULT_DECISION_RULE, DecisionRule, FitParams, Precision
from fewsight.config.recipes import ComputeParams
from fewsight.dataset.case import Case, expand_to_frames
from fewsight.dataset.dataset import SplitDataset
from fewsight.errors import FewsightError
from fewsight.evaluation.graph_tokens import TokenPredictor
from fewsight.export import provenance
from fewsight.export.graph import MAX_FRAMES_PER_CASE, export_ensemble
from fewsight.files import create_temporary_directory
from fewsight.inference.drift_reference import DriftReference
from fewsight.inference.metadata import ModelMetadata
from fewsight.inference.ood import compute_out_of_fold_scores
from fewsight.learners.parallel import map_in_threads
from fewsight.models.ensemble import MergedHeads
from fewsight.models.pooling import pool_cases
from fewsight.search import runner
from fewsight.search.checkpoint_selection import BASELINE_RULES, build_selection_record
from fewsight.search.records import CheckpointRef, RulePredictions, SelectionRecord
from fewsight.search.search import Search
from fewsight.splitting.folds import assign_validation_folds
from fewsight.splitting.groups import MIN_TRAIN_GROUPS, GroupIndex
from fewsight.tasks import MultilabelTask, OrdinalTask
from fewsight.tasks.calibration import SensitivityTarget
from fewsight.tasks.task import Calibration, Decision, OutOfFoldLogits
from fewsight.training.adapter import train_source_adapter
from fewsight.training.fixed_hyperparameters import fit_members
from fewsight.training.initialisation import Initialisation, learn_initialisation
from fewsight.training.recipe import Member, Recipe, Weights
from fewsight.workspace import WorkPaths

CALIBRATION_FOLD_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class FittedEnsemble:
    """The members of an ensemble, with the calibration of their combined output."""

    dataset: SplitDataset
    recipe: Recipe
    members: list[Member]
    calibration: Calibration = field(default_factory=Calibration)
    out_of_fold_logits: OutOfFoldLogits = ()  # indexes `dataset.labelled`
    provenance: dict[str, object] = field(default_factory=dict)

    @classmethod
    def from_search(
        cls,
        search: Search,
        checkpoints: Sequence[CheckpointRef],
        target: SensitivityTarget | None = None,
    ) -> Self:
        """Load checkpoints from a finished search, and calibrate them on out-of-fold logits.

        Args:
            search: A finished search.
            checkpoints: The (trial number, epoch) of each member.
            target: The sensitivity that the decision threshold must reach, if any.
        """
        dataset = search.dataset
        out_of_fold_logits = search.load_out_of_fold_logits(checkpoints)
        source = dataset.source if search.initialisation_path.exists() else []
        pseudo_label_counts = [search.trials[number].guessed for number, _ in checkpoints]
        members = [
            (search.load_member(checkpoint), search.trials[checkpoint[0]].settings)
            for checkpoint in checkpoints
        ]
        return cls(
            dataset=dataset,
            recipe=search.recipe,
            members=members,
            calibration=fit_ensemble_calibration(
                dataset,
                out_of_fold_logits,
                search.params.export.decision,
                target,
                any(pseudo_label_counts),
            ),
            out_of_fold_logits=out_of_fold_logits,
            provenance=provenance.build_provenance(
                search.recipe,
                members,
                dataset.labelled,
                provenance.describe_source_set(source),
            )
            | {
                "search": provenance.describe_search(
                    search.recipe.space, search.params.search.sampler
                )
            }
            | provenance.describe_self_training(
                dataset.labelled, search.unlabelled, pseudo_label_counts
            ),
        )

    def compute_member_logits(self, cases: Sequence[Case]) -> Tensor:
        """Return logits of shape (members, cases, classes), by the PyTorch path of training."""
        return self.recipe.predict_member_logits(self.members, cases)

    def predict_cases(self, cases: Sequence[Case]) -> Decision:
        """Return the ensemble's calibrated predictions for `cases`."""
        return self.dataset.task.decide_cases(self.compute_member_logits(cases), self.calibration)

    def compute_out_of_fold_ood_scores(self) -> np.ndarray:
        """Return the OOD score of each of `dataset.labelled`, as if its patient were new."""
        frames_by_case = [
            expand_to_frames([case], MAX_FRAMES_PER_CASE) for case in self.dataset.labelled
        ]
        frames = [frame for case_frames in frames_by_case for frame in case_frames]
        self.recipe.architecture.cache_inputs(frames, training=False)
        scores = compute_out_of_fold_scores(
            self.recipe.architecture.compute_descriptors(self.members, frames),
            [frame.group for frame in frames],
        )
        boundaries = np.cumsum([*map(len, frames_by_case)])[:-1]
        return np.array([case_scores.mean() for case_scores in np.split(scores, boundaries)])

    def build_drift_reference(self) -> DriftReference | None:
        """Summarise the training cases' out-of-fold scores and predictions.

        A case that no member held out counts with its label.
        """
        cases = self.dataset.labelled
        task = self.dataset.task
        labels = [case.label for case in cases]
        if self.out_of_fold_logits:
            rows, decision = task.decide_out_of_fold(self.out_of_fold_logits, self.calibration)
            for row, label in zip(rows, decision.label.numpy(), strict=True):
                labels[row] = task.format_label(label)
        groups = [case.group for case in cases]
        scores = self.compute_out_of_fold_ood_scores()
        return DriftReference.from_scores(scores, labels, groups, task.classes)

    def build_metadata(self, name: str) -> ModelMetadata:
        """Return the metadata of the exported model, with `name` as its study name."""
        return ModelMetadata(
            study=name,
            task=self.dataset.task.name,
            classes=self.dataset.classes,
            positive=self.dataset.task.positive,
            grouping=self.dataset.grouping,
            members=len(self.members),
            preprocessing=self.recipe.architecture.preprocessing,
            image_kind=self.recipe.modality,
            reading=self.dataset.decode_options,
            synthetic=any(case.synthetic for case in self.dataset.labelled),
            provenance=self.provenance,
            **vars(self.calibration),
        )

    def export_onnx(self, path: Path, name: str, precision: Precision = "auto") -> str:
        """Write the ONNX model to `path`, and return a summary of its verification."""
        return export_ensemble(
            path,
            replace(self.build_metadata(name), drift_reference=self.build_drift_reference()),
            self.recipe,
            self.members,
            self.dataset.labelled,
            precision,
        )


def fit_ensemble(
    search: Search,
    target: SensitivityTarget | None = None,
    on_trial: runner.TrialCallback | None = None,
) -> tuple[FittedEnsemble, SelectionRecord]:
    """Learn the initialisation, run the search, select checkpoints and calibrate them.

    Args:
        search: The result of `create_search`.
        target: The sensitivity that the decision threshold must reach, if any.
        on_trial: Called with each trial when it finishes.

    Returns:
        The ensemble and its selection record.
    """
    train_initialisation(search)
    runner.run_searches([search], on_trial)
    selection = select_members(search)
    return FittedEnsemble.from_search(search, selection["members"], target), selection


def create_search(
    dataset: SplitDataset,
    params: FitParams,
    work_directory: Path | None = None,
    cache_directory: Path | None = None,
) -> Search:
    """Create a hyperparameter search without running it.

    Args:
        dataset: The training data. Its test cases are never read.
        params: The parameters of the fit.
        work_directory: Holds the trials and the initialisation. Temporary by default.
        cache_directory: Holds the feature cache. By default, one temporary directory per process.
    """
    paths = WorkPaths(work_directory or create_temporary_directory())
    cache_directory = cache_directory or _get_process_cache_directory()
    image_count = len(expand_to_frames(dataset.labelled))
    params = params.resolve_image_size(dataset)
    adapter = select_adapter(params.recipe_params, dataset)
    if params.tokens.adapter == "source":
        adapter = str(paths.adapter_path)  # `train_initialisation` writes it
    recipe_params = params.recipe_params.with_adapter(adapter)
    return Search(
        dataset=dataset,
        params=params,
        recipe=Recipe(recipe_params, params.compute, cache_directory, image_count, dataset.kind),
        trial_directory=paths.trial_directory,
        initialisation_path=paths.initialisation_path,
    )


def train_initialisation(search: Search) -> list[float]:
    """Learn any adapter and initial weights from the source set, and return each epoch's loss."""
    source = search.dataset.source
    if search.trains_adapter:
        train_source_adapter(search.recipe, source, search.params.search.seed)
    elif not source or search.recipe.params.method == "none":
        search.initialisation_path.unlink(missing_ok=True)
        return []
    initialisation, losses = learn_initialisation(search.recipe, source, search.params.search.seed)
    initialisation.write_file(search.initialisation_path)
    return losses


def select_members(search: Search) -> SelectionRecord:
    """Return the selection record for a finished search, from the curves in its trial records.

    A project's `select` stage reads the curves from MLflow instead.
    """
    trials = list(search.trials.values())
    curves = {trial.number: trial.curve for trial in trials if not trial.failure}
    return build_selection_record(
        trials, curves, search.params.select, has_fixed_validation=bool(search.dataset.validation)
    )


def fit_ensemble_calibration(
    dataset: SplitDataset,
    out_of_fold_logits: OutOfFoldLogits,
    decision_rule: DecisionRule,
    target: SensitivityTarget | None = None,
    uses_pseudo_labels: bool = False,
) -> Calibration:
    """Fit the calibration of an ensemble on its members' out-of-fold logits.

    Args:
        dataset: The training data.
        out_of_fold_logits: Per member, indices into `dataset.labelled` and the logits of those
            cases, of shape (cases, classes).
        decision_rule: The value of `export.decision`.
        target: The sensitivity that the decision threshold must reach, if any.
        uses_pseudo_labels: Whether any member trained on pseudo-labels.
    """
    groups = [case.group for case in dataset.labelled]
    calibration = dataset.task.calibrate_out_of_fold(
        out_of_fold_logits,
        dataset.encode_labels(dataset.labelled),
        groups,
        target,
        uses_pseudo_labels,
    )
    return replace(calibration, voting=decision_rule == "vote")


def predict_selection_rules(
    search: Search,
    selection: SelectionRecord,
    cases: Sequence[Case],
    predictor: TokenPredictor | None = None,
) -> dict[str, RulePredictions]:
    """Return each selection rule's predictions for `cases`, including the deployed rule's.

    All run in PyTorch, and none has a sensitivity target, which one member's fold may be too small
    to support. Only their differences are comparable with the test metrics.

    Args:
        search: A finished search.
        selection: The result of `select_members`.
        cases: The test cases.
        predictor: The exported model, within its `cache_tokens`. If it has every block that the
            rules need, they read its tokens, and PyTorch's backbone does not run.
    """
    # The report compares the rules on a single label per case.
    if isinstance(search.dataset.task, MultilabelTask):
        return {}
    deployed_rule = (selection["rule"], selection["vote"])
    deployed_name = next(
        (name for name, rule in BASELINE_RULES.items() if rule == deployed_rule), "This study's"
    )
    checkpoints_by_rule = selection["rivals"] | {deployed_name: selection["members"]}
    checkpoints = sorted(
        {
            (number, epoch)
            for rule_checkpoints in checkpoints_by_rule.values()
            for number, epoch in rule_checkpoints
        }
    )
    blocks = {search.trials[number].settings.get("block") for number, _ in checkpoints}
    if predictor and blocks <= predictor.token_blocks:
        all_logits = _predict_from_exported_tokens(search, checkpoints, cases, predictor)
    else:
        all_logits = _predict_from_training_inputs(search, checkpoints, cases)
    logits_by_checkpoint = dict(zip(checkpoints, all_logits, strict=True))
    predictions_by_rule: dict[str, RulePredictions] = {}
    for name, rule_checkpoints in checkpoints_by_rule.items():
        member_logits = torch.stack(
            [logits_by_checkpoint[number, epoch] for number, epoch in rule_checkpoints]
        )
        uses_pseudo_labels = any(search.trials[number].guessed for number, _ in rule_checkpoints)
        calibration = fit_ensemble_calibration(
            search.dataset,
            search.load_out_of_fold_logits(rule_checkpoints),
            search.params.export.decision,
            uses_pseudo_labels=uses_pseudo_labels,
        )
        label, probabilities, _ = search.dataset.task.decide_cases(member_logits, calibration)
        predictions_by_rule[name] = {
            "members": len(rule_checkpoints),
            "is_deployed": name == deployed_name,
            "predicted": label.tolist(),
            "probabilities": np.round(probabilities.tolist(), 6).tolist(),
        }
    return predictions_by_rule


def _predict_from_training_inputs(
    search: Search, checkpoints: Sequence[CheckpointRef], cases: Sequence[Case]
) -> list[Tensor]:
    """Return each checkpoint's logits (cases, classes), from the cache that training uses."""
    search.recipe.architecture.cache_inputs(cases, training=False)

    def predict_checkpoint_logits(checkpoint: CheckpointRef) -> Tensor:
        # Each job loads its own network, since fine-tuned networks are large.
        return search.recipe.predict_logits(
            search.load_member(checkpoint), search.trials[checkpoint[0]].settings, cases
        )

    return list(search.recipe.map_jobs(predict_checkpoint_logits, checkpoints))


def _predict_from_exported_tokens(
    search: Search,
    checkpoints: Sequence[CheckpointRef],
    cases: Sequence[Case],
    predictor: TokenPredictor,
) -> list[Tensor]:
    """Return each checkpoint's logits (cases, classes), from the tokens of `predictor`."""
    blocks = sorted(predictor.token_blocks)
    heads = MergedHeads(
        [search.load_member(checkpoint).cpu() for checkpoint in checkpoints],
        [blocks.index(search.trials[number].settings["block"]) for number, _ in checkpoints],
    )
    frames = expand_to_frames(cases)
    logits = torch.empty(len(checkpoints), len(frames), heads.class_count)

    @torch.no_grad()
    def predict_frame(index: int) -> None:
        [pixels] = search.recipe.architecture.load_pixels([frames[index]]).numpy()
        tokens = predictor.load_tokens(pixels)
        inputs = [torch.from_numpy(tokens[block]).float()[None] for block in blocks]
        logits[:, index] = heads(inputs)[:, 0]

    list(map_in_threads(predict_frame, range(len(frames))))
    if len(frames) == len(cases):
        return list(logits)
    return [pool_cases(rows, [len(case.images) for case in cases]) for rows in logits]


def adapt_initialisation(
    dataset: SplitDataset, initialisation: Initialisation, compute: ComputeParams, inner_steps: bool
) -> FittedEnsemble:
    """Adapt an initialisation to a few labelled images, without a hyperparameter search.

    Args:
        dataset: The labelled images.
        initialisation: The initial weights and the recipe that learned them.
        compute: The device and precision.
        inner_steps: Adapt with the meta-learner's inner-loop steps, in place of full training.
    """
    FitParams(recipe=initialisation.params.name).check_recipe_supports(dataset)
    if inner_steps:
        FitParams(recipe="maml").check_recipe_supports(dataset)
    if len(dataset.task.strata) < 2:
        raise FewsightError(
            "A classifier needs images of at least two classes, one directory each."
        )
    if inner_steps and initialisation.params.method == "pretrain":
        raise FewsightError("This initialisation was pretrained, so it has no --inner-steps.")
    has_initial_weights = initialisation.params.method != "none"
    if inner_steps and not has_initial_weights:
        raise FewsightError(
            'This initialisation holds only an adapter, because its meta.method was "none". '
            "Omit --inner-steps, which would start from random weights."
        )
    labelled_strata = {stratum for case in dataset.labelled for stratum in case.strata}
    if missing_classes := set(dataset.task.strata) - labelled_strata:
        raise FewsightError(
            f'No image is labelled "{min(missing_classes)}". Add some, or leave it out.'
        )
    cases = dataset.labelled
    inner_steps = inner_steps or (initialisation.params.name == "maml" and has_initial_weights)
    recipe = Recipe(
        initialisation.params,
        compute,
        _get_process_cache_directory(),
        len(expand_to_frames(cases)),
        dataset.kind,
    )

    fitted = fit_fixed_hyperparameters(dataset, recipe, initialisation.weights, inner_steps)
    source = "synthetic images" if initialisation.synthetic else "a source set"
    model_provenance = provenance.build_provenance(
        recipe, fitted.members, cases, source, inner_steps
    )
    return replace(fitted, provenance=model_provenance)


def fit_fixed_hyperparameters(
    dataset: SplitDataset,
    recipe: Recipe,
    initial_weights: Weights | None = None,
    inner_steps: bool = False,
    with_calibration: bool = True,
) -> FittedEnsemble:
    """Train one member per network shape, without a hyperparameter search.

    Args:
        dataset: The training data.
        recipe: The training recipe.
        initial_weights: The weights that each member starts from.
        inner_steps: Adapt with the meta-learner's inner-loop steps, in place of full training.
        with_calibration: Where the task or class imbalance needs calibration, run additional
            cross-validated fits, whose only use is to give out-of-fold logits.
    """
    cases = dataset.labelled
    task = dataset.task

    def train_members(training_cases: Sequence[Case]) -> list[Member]:
        try:
            return fit_members(recipe, task, training_cases, initial_weights or {}, inner_steps)
        except FloatingPointError as error:
            raise FewsightError(f"Training failed: {error}") from None

    group_counts = [len(groups) for groups in GroupIndex(cases).groups_by_class.values()]
    out_of_fold_logits = []
    # Inner steps weight the classes equally, and are too few to overfit a rare class.
    is_imbalanced = max(group_counts) > 1.5 * min(group_counts) and not inner_steps
    needs_calibration = with_calibration and (
        is_imbalanced or task.positive or isinstance(task, OrdinalTask)
    )
    if (
        needs_calibration
        and min(group_counts) >= MIN_TRAIN_GROUPS
        and len(group_counts) == len(task.strata)
    ):
        for indices in assign_validation_folds(cases, CALIBRATION_FOLD_COUNT, seed=0):
            fold_members = train_members([case for i, case in enumerate(cases) if i not in indices])
            out_of_fold_logits += [
                (indices, logits)
                for logits in recipe.predict_member_logits(
                    fold_members, [cases[i] for i in indices]
                )
            ]
    return FittedEnsemble(
        dataset=dataset,
        recipe=recipe,
        members=train_members(cases),
        calibration=fit_ensemble_calibration(dataset, out_of_fold_logits, DEFAULT_DECISION_RULE)
        if out_of_fold_logits
        else Calibration(voting=DEFAULT_DECISION_RULE == "vote"),
    )


@cache
def _get_process_cache_directory() -> Path:
    return create_temporary_directory()
