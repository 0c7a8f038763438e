"""One hyperparameter search: sampling its trials, training them and loading their results."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fewsight.config.fit import FitParams
from fewsight.dataset.case import Case, compute_data_hash
from fewsight.dataset.dataset import SplitDataset
from fewsight.errors import FewsightError
from fewsight.files import (
    compute_code_digest,
    compute_file_digest,
    compute_json_digest,
    write_atomically,
)
from fewsight.search.records import CheckpointRef
from fewsight.search.sampling import derive_trial_seed, sample_hyperparameters
from fewsight.search.selection_rules import ValidationCurve, find_selectable_epochs
from fewsight.search.trials import Trial
from fewsight.splitting.folds import assign_validation_folds
from fewsight.tasks.task import OutOfFoldLogits
from fewsight.training.initialisation import Initialisation
from fewsight.training.pseudo_labels import generate_pseudo_labels
from fewsight.training.recipe import PseudoLabels, Recipe, Weights

_TRAINING_CODE_GLOBS = (
    "features/pruning.py",
    "learners/*.py",
    "models/*.py",
    "models/kernels/*.py",
    "training/*.py",
    "config/fit.py",
    "config/recipes.py",
    "search/*.py",
    "tasks/*.py",
)


@dataclass(frozen=True, kw_only=True)
class Search:
    """A hyperparameter search over one dataset, with its trials stored in `trial_directory`."""

    dataset: SplitDataset  # its test cases are never read
    params: FitParams
    recipe: Recipe
    trial_directory: Path
    initialisation_path: Path  # may not exist
    keep_all_epochs: bool = False  # also keep head checkpoints that no rule can select

    @property
    def unlabelled(self) -> list[Case]:
        """The unlabelled cases that the recipe uses for pseudo-labelling."""
        return self.dataset.unlabelled if self.recipe.params.uses_pseudo_labels else []

    @property
    def trains_adapter(self) -> bool:
        """Whether the backbone's adapter is trained on the study's source set."""
        return self.recipe.params.uses_tokens and self.params.tokens.adapter == "source"

    def prepare_features(self) -> int:
        """Cache the trials' inputs, and return the number of images that were not yet cached."""
        processed_count = self.recipe.architecture.cache_inputs(
            self.dataset.labelled, training=True
        )
        return processed_count + self.recipe.architecture.cache_inputs(
            self.unlabelled, training=False
        )

    def resume_trials(self) -> list[Trial]:
        """Return the stored trials that belong to this search, and delete any others."""
        resumed_trials = []
        for trial in Trial.load_all(self.trial_directory):
            if trial.search == self._search_digest and trial.number < self.params.search.trials:
                resumed_trials.append(trial)
            else:
                trial.get_record_path(self.trial_directory).unlink()
                trial.get_checkpoint_path(self.trial_directory).unlink(missing_ok=True)
        return resumed_trials

    def sample_next_trials(self, finished: Sequence[Trial]) -> list[Trial]:
        """Return the trials that can train in parallel now, or none if the search is complete.

        An adaptive sampler receives results in rounds of `search.folds` trials, so that its samples
        depend neither on the number of cores nor on where a run was interrupted.
        """
        params = self.params.search
        finished_by_number = {trial.number: trial for trial in finished}
        round_size = params.trials if params.sampler == "random" else params.folds
        for first_number in range(0, params.trials, round_size):
            numbers = range(first_number, min(first_number + round_size, params.trials))
            if any(number not in finished_by_number for number in numbers):
                history = [finished_by_number[number] for number in range(first_number)]
                samples = sample_hyperparameters(
                    self.recipe.space, params.sampler, params.seed, history, len(numbers)
                )
                return [
                    Trial(
                        search=self._search_digest,
                        inputs=self._input_digest,
                        measure=self.dataset.task.measure,
                        number=number,
                        settings=hyperparameters,
                        validation=self._validation_folds[number % len(self._validation_folds)],
                    )
                    for number, hyperparameters in zip(numbers, samples, strict=True)
                    if number not in finished_by_number
                ]
        return []

    def predict_pseudo_labels(self, fold: Sequence[int]) -> PseudoLabels:
        """Return pseudo-labels for the trials that validate on the indices in `fold`.

        The fold's labels and patients are excluded, so that its predictions stay out-of-fold.
        """
        training, validation = self._split_cases(fold)
        validation_groups = {case.group for case in validation}
        candidates = [case for case in self.unlabelled if case.group not in validation_groups]
        task = self.dataset.task
        seed = self.params.search.seed
        return generate_pseudo_labels(
            self.recipe, task, training, candidates, self._initial_weights, seed
        )

    def train_trial(self, trial: Trial, pseudo_labels: PseudoLabels) -> Trial:
        """Train and save one trial. The record is written last, and marks the trial finished."""
        try:
            trial, tensors = self._run_epochs(trial, pseudo_labels)
        except FloatingPointError as error:
            trial = replace(trial, failure=str(error))
        else:
            with write_atomically(
                trial.get_checkpoint_path(self.trial_directory)
            ) as temporary_path:
                temporary_path.write_bytes(save(tensors))
        trial.save_record(self.trial_directory)
        return trial

    @cached_property
    def trials(self) -> dict[int, Trial]:
        """The trials by number. The value is cached, so read it only after the search has run."""
        return {trial.number: trial for trial in Trial.load_all(self.trial_directory)}

    def load_weights(self, checkpoint: CheckpointRef) -> Weights:
        """Return the weights that were saved for `checkpoint`."""
        number, epoch = checkpoint
        trial = self.trials[number]
        prefixes = (f"{epoch}/", "all/")
        if trial.inputs != self._input_digest:
            raise FewsightError(
                "The trials were trained on other pretrained weights, or by another release of "
                "fewsight. Train them again with `dvc repro --force`."
            )
        with safe_open(trial.get_checkpoint_path(self.trial_directory), "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            return {name.partition("/")[2]: file.get_tensor(name) for name in names}

    def load_member(self, checkpoint: CheckpointRef) -> nn.Module:
        """Return the network with the weights of `checkpoint`."""
        hyperparameters = self.trials[checkpoint[0]].settings
        return self.recipe.load_member(
            len(self.dataset.classes), hyperparameters, self.load_weights(checkpoint)
        )

    def load_validation_logits(self, number: int) -> Tensor:
        """Return the validation logits of trial `number`, of shape (epochs, cases, classes)."""
        with safe_open(self.trials[number].get_checkpoint_path(self.trial_directory), "pt") as file:
            return file.get_tensor("validation")

    def load_out_of_fold_logits(self, checkpoints: Sequence[CheckpointRef]) -> OutOfFoldLogits:
        """Return each checkpoint's validation indices and logits, of shape (cases, classes)."""
        return [
            (self.trials[number].validation, self.load_validation_logits(number)[epoch])
            for number, epoch in checkpoints
        ]

    @cached_property
    def _validation_folds(self) -> list[list[int]]:
        dataset = self.dataset
        params = self.params.search
        if dataset.validation:
            return [list(range(len(dataset.train), len(dataset.labelled)))]
        return assign_validation_folds(dataset.train, params.folds, params.seed)

    @cached_property
    def _input_digest(self) -> str:
        return compute_json_digest(self.recipe.architecture.identity)

    @cached_property
    def _initial_weights(self) -> Weights:
        if not self.initialisation_path.exists():
            return {}
        return Initialisation.from_file(self.initialisation_path).weights

    @cached_property
    def _search_digest(self) -> str:
        has_initialisation = self.initialisation_path.exists()
        params = self.params.search
        return compute_json_digest(
            [
                compute_data_hash(self.dataset.labelled + self.unlabelled),
                [self.dataset.task.name, self.dataset.classes, self._validation_folds],
                self._input_digest,
                self.recipe.params.dump_active_sections(has_initialisation),
                [
                    self.recipe.architecture.view_count,
                    self.recipe.architecture.augmentation_interval,
                ],
                self.params.compute.precision,
                [params.seed, params.sampler, params.folds],
                has_initialisation and compute_file_digest(self.initialisation_path),
                compute_code_digest(*_TRAINING_CODE_GLOBS),
            ]
        )

    def _split_cases(self, fold: Sequence[int]) -> tuple[list[Case], list[Case]]:
        """Return the training cases and the validation cases for the indices in `fold`."""
        labelled = self.dataset.labelled
        validation_indices = set(fold)
        training = [case for index, case in enumerate(labelled) if index not in validation_indices]
        return training, [labelled[index] for index in fold]

    def _run_epochs(self, trial: Trial, pseudo_labels: PseudoLabels) -> tuple[Trial, Weights]:
        training, validation = self._split_cases(trial.validation)
        task = self.dataset.task
        targets = self.dataset.encode_labels(validation)
        seed = derive_trial_seed(self.params.search.seed, trial.number)
        epochs = self.recipe.train_member(
            trial.settings, task, training, seed, self._initial_weights, pseudo_labels
        )
        accuracy = []
        loss = []
        train_loss = []
        validation_logits = []
        weights_by_epoch: dict[int, Weights] = {}
        # A lightweight network's buffers never change, so they are stored once.
        is_lightweight = self.recipe.architecture.is_lightweight
        for epoch, (mean_loss, network) in enumerate(epochs):
            validation_logits.append(
                self.recipe.predict_logits(network, trial.settings, validation)
            )
            accuracy.append(task.compute_validation_score(validation_logits[-1], targets))
            loss.append(float(task.compute_loss(validation_logits[-1], torch.from_numpy(targets))))
            train_loss.append(mean_loss)
            if not math.isfinite(loss[-1]):
                raise FloatingPointError(f"the validation loss diverged in epoch {epoch + 1}")
            weights_by_epoch[epoch] = _copy_to_cpu(
                network.named_parameters() if is_lightweight else network.state_dict().items()
            )
            if not is_lightweight:
                selectable = find_selectable_epochs(ValidationCurve(accuracy, loss))
                weights_by_epoch = {index: weights_by_epoch[index] for index in selectable}
        if self.keep_all_epochs:
            saved_epochs = list(weights_by_epoch)
        else:
            saved_epochs = sorted(find_selectable_epochs(ValidationCurve(accuracy, loss)))
        tensors = {
            f"{epoch}/{name}": tensor
            for epoch in saved_epochs
            for name, tensor in weights_by_epoch[epoch].items()
        }
        if is_lightweight:
            buffers = _copy_to_cpu(network.named_buffers())
            tensors |= {f"all/{name}": tensor for name, tensor in buffers.items()}
        finished_trial = replace(
            trial, guessed=len(pseudo_labels), accuracy=accuracy, loss=loss, train_loss=train_loss
        )
        return finished_trial, tensors | {"validation": torch.stack(validation_logits)}


def _copy_to_cpu(tensors: Iterable[tuple[str, Tensor]]) -> Weights:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors
    }
