"""Trial records on disk. They are authoritative: the MLflow store can be rebuilt from them."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from fewsight.config.recipes import Hyperparameters
from fewsight.files import read_json, write_json
from fewsight.search.selection_rules import ValidationCurve


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One trial's hyperparameters and per-epoch results. The fields are its record's JSON keys."""

    search: str  # digest of the data, parameters and code that the trial came from
    inputs: str = ""  # digest of the ROI extraction and pretrained weights that it was trained on
    number: int
    settings: Hyperparameters
    validation: list[int]  # indices into the study's labelled images
    guessed: int = 0  # number of pseudo-labelled images that it trained on
    measure: str = "accuracy"  # name of the validation score in `accuracy`
    accuracy: list[float] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    train_loss: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def curve(self) -> ValidationCurve:
        """The validation score and loss after each epoch."""
        return ValidationCurve(self.accuracy, self.loss)

    def get_record_path(self, directory: Path) -> Path:
        """Return the path of the trial's JSON record in `directory`."""
        return directory / f"{self.number:03}.json"

    def get_checkpoint_path(self, directory: Path) -> Path:
        """Return the path of the trial's safetensors file in `directory`.

        It holds weights named "<epoch or all>/<weight>", and the logits named "validation".
        """
        return directory / f"{self.number:03}.safetensors"

    def save_record(self, directory: Path) -> None:
        """Write the trial's JSON record to `directory`."""
        write_json(self.get_record_path(directory), asdict(self))

    @classmethod
    def load_all(cls, directory: Path) -> list[Self]:
        """Load every trial record in `directory`, in order of number."""
        return [cls(**read_json(path)) for path in sorted(directory.glob("*.json"))]
