"""An exported graph, split into a feature subgraph and a decision subgraph.

The decision subgraph is cheap to run, so any calibration can be evaluated with the deployed rule.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx
from onnx.utils import Extractor

from fewsight.console import track_progress
from fewsight.errors import FewsightError
from fewsight.inference.checksum import serialize_with_checksum
from fewsight.inference.frames import read_case
from fewsight.inference.grading import FrameAssessment
from fewsight.inference.inputs import ModelInput
from fewsight.inference.metadata import (
    CONSTANT_NAMES,
    INPUT_NAME,
    INTERMEDIATE_NAMES,
    ModelMetadata,
)
from fewsight.inference.predictor import Predictor
from fewsight.inference.results import GraphOutputs
from fewsight.inference.session import open_session
from fewsight.tasks.task import Calibration

if TYPE_CHECKING:
    from fewsight.dataset.case import Case

_DECISION_OUTPUT_NAMES = ["label", "probabilities", "unfamiliarity"]
_LOGITS_NAME, _WHITENED_NAME = INTERMEDIATE_NAMES
_CALIBRATION_NAME = CONSTANT_NAMES[0]


class CaseFeatures(NamedTuple):
    """The feature subgraph's outputs for the frames of one case."""

    logits: np.ndarray  # (members, frames, classes)
    position: np.ndarray  # whitened descriptors, (frames, features)
    frames: Sequence[FrameAssessment] = ()

    def select_frames(self, indices: list[int]) -> CaseFeatures:
        """Return the features of the frames with these `indices`."""
        frames = [self.frames[index] for index in indices]
        return CaseFeatures(self.logits[:, indices], self.position[indices], frames)


class SplitGraph:
    """Runs the two subgraphs of a model file separately.

    Args:
        model_path: An exported model of format 2 or later.
        device: The feature subgraph's device. The decision subgraph always runs on the CPU.
    """

    def __init__(self, model_path: Path, device: str = "auto") -> None:
        self.metadata = Predictor(model_path, "cpu").metadata
        self._model = onnx.load_model_from_string(model_path.read_bytes())
        self._constants = {
            tensor.name: tensor
            for tensor in self._model.graph.initializer
            if tensor.name in CONSTANT_NAMES
        }
        if not self._constants:
            raise FewsightError(
                f"{model_path} is from an earlier release, whose files cannot be calibrated. "
                "Export it again with `fewsight upgrade` and `dvc repro` in its project."
            )
        extractor = Extractor(self._model)
        feature_model = extractor.extract_model([INPUT_NAME], list(INTERMEDIATE_NAMES))
        self._feature_session = open_session(feature_model.SerializeToString(), device)
        decision_model = extractor.extract_model(
            [*INTERMEDIATE_NAMES, _CALIBRATION_NAME], _DECISION_OUTPUT_NAMES
        )
        # The calibration is an input of the decision subgraph, so its initializer is removed.
        initializers = [
            tensor
            for tensor in decision_model.graph.initializer
            if tensor.name != _CALIBRATION_NAME
        ]
        decision_model.graph.ClearField("initializer")
        decision_model.graph.initializer.extend(initializers)
        self._decision_session = open_session(decision_model.SerializeToString(), "cpu")

    def extract_features(self, cases: Sequence[Case]) -> list[CaseFeatures]:
        """Run the feature subgraph on every frame of `cases`, usable or not."""
        features = []
        for case in track_progress(cases, "Scoring"):
            images = read_case(case, self.metadata.grouping.is_pooled)
            inputs = (
                ModelInput.from_image(name, image, self.metadata, origin)
                for name, image, origin in images
            )
            frames = [self._extract_frame_features(model_input) for model_input in inputs]
            features.append(_concatenate_features(frames))
        return features

    def run_decision_subgraph(
        self, features: Sequence[CaseFeatures], calibration: Calibration | None = None
    ) -> GraphOutputs:
        """Return `label`, `probabilities` and `unfamiliarity`, each with one row per case.

        Args:
            features: The result of `extract_features`.
            calibration: Replaces the model's own calibration.
        """
        class_count = len(self.metadata.classes)
        calibration_array = (calibration or self.metadata.calibration).to_array(class_count)
        if not self.metadata.grouping.is_pooled:
            features = [_concatenate_features(features)]
        feeds = (
            {
                _LOGITS_NAME: case_features.logits,
                _WHITENED_NAME: case_features.position,
                _CALIBRATION_NAME: calibration_array,
            }
            for case_features in features
        )
        outputs = (self._decision_session.run(_DECISION_OUTPUT_NAMES, feed) for feed in feeds)
        arrays = map(np.concatenate, zip(*outputs, strict=True))
        return dict(zip(_DECISION_OUTPUT_NAMES, arrays, strict=True))

    def serialize_with_constants(self, metadata: ModelMetadata, ood_reference: np.ndarray) -> bytes:
        """Return the whole model file with new metadata and constants.

        Args:
            metadata: Its calibration replaces the graph's.
            ood_reference: The in-distribution centre and radius, shape (features + 1,).
        """
        values = metadata.calibration.to_array(len(metadata.classes)), ood_reference
        for name, value in zip(CONSTANT_NAMES, values, strict=True):
            self._constants[name].CopyFrom(onnx.numpy_helper.from_array(value, name))
        return serialize_with_checksum(self._model, metadata)

    def _extract_frame_features(self, image: ModelInput) -> CaseFeatures:
        logits, whitened = self._feature_session.run(
            list(INTERMEDIATE_NAMES), {INPUT_NAME: image.pixels[None]}
        )
        output = self.run_decision_subgraph([CaseFeatures(logits, whitened)])
        assessment = FrameAssessment(
            name=image.name,
            unfamiliarity=float(output["unfamiliarity"][0]),
            positive_classes=self.metadata.get_positive_classes(output["label"][0]),
            quality=image.quality,
            origin=image.origin,
        )
        return CaseFeatures(logits, whitened, [assessment])


def _concatenate_features(chunks: Sequence[CaseFeatures]) -> CaseFeatures:
    return CaseFeatures(
        np.concatenate([chunk.logits for chunk in chunks], axis=1),
        np.concatenate([chunk.position for chunk in chunks]),
        [frame for chunk in chunks for frame in chunk.frames],
    )
