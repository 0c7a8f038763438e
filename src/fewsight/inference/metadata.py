"""A model file's metadata, stored as JSON under the ONNX metadata key "fewsight".

The graph takes `image`, uint8 (batch, size, size, 3), and returns:

    label          int64   (batch,)                the deployed decision, an index into `classes`
    probabilities  float32 (batch, classes)        calibrated mean over the ensemble's members
    votes          int64   (batch, classes)        number of members that predict each class
    heatmap        float32 (batch, rows, columns)  evidence for `label`, 0 to 1, over the input
    unfamiliarity  float32 (batch,)                out-of-distribution (OOD) score; above 1 is OOD

For a multilabel task, `label` is 0 or 1 with shape (batch, findings), and each finding has its own
heat map.

A case model treats the batch as the images of one case, and returns one row of `label`,
`probabilities`, `votes` and `unfamiliarity`. It returns a heat map for each image, and also:

    frame_probabilities  float32 (batch, classes)  per-image probabilities
    pool                 float32 (width,)          this batch's contribution to the case's sums

The optional input `earlier` is the sum of the `pool` outputs of the case's other batches.

Everything that depends on the site is computed from two intermediate tensors and two constants:

    logits       float32 (members, batch, classes)
    position     float32 (batch, features)  whitened descriptors, centred on the training images
    calibration  float32                    `Calibration.to_array`
    familiar     float32 (features + 1,)    the in-distribution centre of `position`, and a radius

A frozen backbone's tokens are also named, for each block that the model reads:

    tokens_<block>  float32 (batch, positions, embed_dim)
"""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from fewsight.errors import FewsightError
from fewsight.imaging.decoding import DecodeOptions
from fewsight.imaging.grouping import Grouping
from fewsight.imaging.preprocessing import Modality, Preprocessing
from fewsight.inference.drift_reference import DriftReference
from fewsight.migrations import migrate_model_metadata
from fewsight.tasks import TASKS, Task
from fewsight.tasks.task import Calibration, OperatingPoint

METADATA_FORMAT = 4
METADATA_KEY = "fewsight"
INPUT_NAME = "image"
OUTPUT_NAMES = ("label", "probabilities", "votes", "heatmap", "unfamiliarity")
EARLIER_POOL_NAME = "earlier"
CASE_OUTPUT_NAMES = ("frame_probabilities", "pool")
INTERMEDIATE_NAMES = ("logits", "position")
TOKENS_PREFIX = "tokens_"
CONSTANT_NAMES = ("calibration", "familiar")


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The task, preprocessing and calibration of a model. The field names are stored JSON keys."""

    study: str
    task: str = "classes"
    classes: list[str]
    positive: list[str] = field(default_factory=list)
    grouping: Grouping = field(default_factory=Grouping)
    members: int
    reading: DecodeOptions = field(default_factory=DecodeOptions)
    preprocessing: Preprocessing
    image_kind: Modality | None = None
    offsets: list[float] = field(default_factory=list)  # these six fields form `calibration`
    temperature: float = 1.0
    stretch: float = 1.0
    operating_point: OperatingPoint | None = None
    voting: bool = True
    findings: list[Calibration] = field(default_factory=list)
    synthetic: bool = False  # trained on synthetic images
    provenance: dict[str, Any] = field(default_factory=dict)  # version, recipe, data_hash, ...
    drift_reference: DriftReference | None = None  # None with too few training patients
    model_id: str = ""  # a digest of the graph and all fields but `study`; set by the export
    format: int = METADATA_FORMAT

    @property
    def task_definition(self) -> Task:
        """The `Task` that the field `task` names, with this model's classes."""
        return TASKS[self.task](self.classes, self.positive)

    @property
    def calibration(self) -> Calibration:
        """The calibration fields, as one record."""
        names = [calibration_field.name for calibration_field in fields(Calibration)]
        return Calibration(**{name: getattr(self, name) for name in names})

    def get_disease_indices(self, positive: str | None = None) -> list[int]:
        """Return the indices of the positive classes. `positive` overrides the stored classes."""
        task = self.task_definition
        return task.get_positive_indices(
            [positive] if positive else task.get_configured_positive_classes(self.operating_point)
        )

    def get_positive_classes(self, label: np.ndarray) -> tuple[str, ...]:
        """Return the names of the diseases in one row of the graph's `label` output."""
        disease_indices = self.get_disease_indices()
        return tuple(
            self.classes[index]
            for index in self.task_definition.get_predicted_indices(label)
            if index in disease_indices
        )

    def to_json(self) -> str:
        """Return JSON in the current format, omitting a pattern that could identify patients."""
        stored = replace(self, grouping=self.grouping.redact_pattern(), format=METADATA_FORMAT)
        return json.dumps(asdict(stored), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the result of `to_json`, in the current or an older format."""
        return cls.from_dict(json.loads(text))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Build the metadata from parsed JSON."""
        if stored["format"] > METADATA_FORMAT:
            raise FewsightError(
                f"This model has format {stored['format']}; this fewsight reads up to "
                f"{METADATA_FORMAT}. Upgrade fewsight."
            )
        stored = migrate_model_metadata(stored)
        stored |= vars(Calibration.from_json(stored))
        stored["preprocessing"] = Preprocessing(**stored["preprocessing"])
        stored["grouping"] = Grouping(**stored["grouping"])
        stored["reading"] = DecodeOptions(**stored["reading"])
        if reference := stored["drift_reference"]:
            stored["drift_reference"] = DriftReference.from_dict(reference)
        return cls(**stored)
