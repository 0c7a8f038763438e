"""Hyperparameter sampling with Optuna. The Optuna study is rebuilt from the stored trials."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from fewsight.config.recipes import Dimension, Hyperparameters, Range
from fewsight.files import write_atomically
from fewsight.search.trials import Trial

SearchSpace = Mapping[str, Dimension]
SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "random": optuna.samplers.RandomSampler,
    "tpe": partial(optuna.samplers.TPESampler, n_startup_trials=1),
    "gp": partial(optuna.samplers.GPSampler, n_startup_trials=1),
}
OBJECTIVE_EPOCH_COUNT = (
    5  # a trial's value is its mean validation score over this many final epochs
)


def sample_hyperparameters(
    space: SearchSpace, sampler: str, seed: int, history: Sequence[Trial], count: int
) -> list[Hyperparameters]:
    """Sample hyperparameters for the `count` trials that follow those in `history`.

    Each sample is seeded by its trial's number, so a resumed or extended search repeats none.
    """
    study = build_optuna_study(space, history)
    samples = []
    for number in range(len(history), len(history) + count):
        study.sampler = SAMPLERS[sampler](seed=derive_trial_seed(seed, number))
        samples.append(study.ask(_build_distributions(space)).params)
    return samples


def build_optuna_study(
    space: SearchSpace,
    trials: Sequence[Trial],
    name: str | None = None,
    storage: optuna.storages.BaseStorage | None = None,
) -> optuna.Study:
    """Return an Optuna study that contains `trials`. It is in memory unless `storage` is given."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", study_name=name, storage=storage)
    study.add_trials(
        optuna.trial.create_trial(
            state=TrialState.FAIL if trial.failure else TrialState.COMPLETE,
            params=trial.settings,
            distributions=_build_distributions(space),
            value=None if trial.failure else fmean(trial.accuracy[-OBJECTIVE_EPOCH_COUNT:]),
            intermediate_values=dict(enumerate(trial.accuracy, 1)),
        )
        for trial in trials
    )
    return study


def save_optuna_study(path: Path, name: str, space: SearchSpace, trials: Sequence[Trial]) -> None:
    """Write the Optuna study to `path` as a SQLite database, which Optuna's tools can open."""
    with write_atomically(path) as temporary_path:

        def connect_without_journal() -> sqlite3.Connection:
            connection = sqlite3.connect(temporary_path)  # which is synced once, when complete
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
            return connection

        storage = optuna.storages.RDBStorage(
            f"sqlite:///{quote(temporary_path.as_posix())}", {"creator": connect_without_journal}
        )
        try:
            build_optuna_study(space, trials, name, storage)
        finally:  # Windows cannot rename or delete an open file
            storage.remove_session()
            storage.engine.dispose()


def derive_trial_seed(seed: int, number: int) -> int:
    """Return the random seed of trial `number` in a search with `seed`."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def _build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    return {
        name: FloatDistribution(dimension.low, dimension.high, log=dimension.log)
        if isinstance(dimension, Range)
        else CategoricalDistribution(dimension)
        for name, dimension in sorted(space.items())
    }
