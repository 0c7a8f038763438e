"""The records of checkpoint selection, stored as JSON. The module does not import PyTorch."""

from typing import Literal, TypedDict

from fewsight.config.fit import RuleName
from fewsight.config.recipes import Hyperparameters

CheckpointRef = tuple[int, int]  # (trial number, epoch); a list after JSON parsing


class FailedTrial(TypedDict):
    """A trial that was excluded from the selection."""

    number: int
    reason: str


class TrialSummary(TypedDict):
    """A trial's hyperparameters, validation curves and selected epoch."""

    number: int
    settings: Hyperparameters
    accuracy: list[float]
    loss: list[float]
    window: list[int] | None  # the first and last epoch of the best window, for the "window" rule
    pick: int  # the selected epoch


class SelectionRecord(TypedDict):
    """The content of selection.json. `rule`, `window` and `vote` are the `select` section."""

    rule: RuleName
    window: int
    vote: bool
    validation: Literal["fixed", "folds"]
    folds: int  # the number of distinct validation sets
    members: list[CheckpointRef]
    rivals: dict[str, list[CheckpointRef]]  # the members of each baseline rule
    failed: list[FailedTrial]
    trials: list[TrialSummary]


class RulePredictions(TypedDict):
    """One selection rule's test predictions: a value of rivals.json."""

    members: int  # the ensemble's size
    is_deployed: bool
    predicted: list[int]  # a class index per case
    probabilities: list[list[float]]  # (cases, classes)
