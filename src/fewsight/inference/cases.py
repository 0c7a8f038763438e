"""Frame-by-frame inference with a case model, so that any subset of frames can be pooled."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from fewsight.inference.inputs import ModelInput
from fewsight.inference.metadata import EARLIER_POOL_NAME, INPUT_NAME, OUTPUT_NAMES, ModelMetadata
from fewsight.inference.results import FramePrediction, GraphOutputs, Prediction
from fewsight.inference.volumes import grade_case

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def run_frame(
    session: InferenceSession, image: ModelInput, earlier_pool: np.ndarray | None = None
) -> GraphOutputs:
    """Return the graph's outputs, without a batch axis, for one frame and any `earlier_pool`.

    Frames run one at a time, because the graph returns only a batch's mean `unfamiliarity`.
    """
    feed = {INPUT_NAME: image.pixels[None]}
    if earlier_pool is not None:
        feed[EARLIER_POOL_NAME] = earlier_pool
    *outputs, pool = session.run([*OUTPUT_NAMES, "pool"], feed)
    # Without copies, each small array would keep part of ONNX Runtime's memory arena allocated.
    rows = {name: values[0].copy() for name, values in zip(OUTPUT_NAMES, outputs, strict=True)}
    return rows | {"pool": pool.copy()}


class CaseAccumulator:
    """Collects the outputs of `run_frame`, and keeps the pixels of only a few frames."""

    def __init__(self, session: InferenceSession, metadata: ModelMetadata, name: str) -> None:
        self._session = session
        self._metadata = metadata
        self._name = name
        self._frames: list[FramePrediction] = []
        self._pools: list[np.ndarray] = []
        # The graph needs an image to pool with. If any frame of a stratum is usable, the one with
        # the lowest OOD score is, so only its index and pixels are kept.
        self._anchors: dict[Hashable, tuple[int, ModelInput]] = {}

    def add_frame(self, image: ModelInput, output: GraphOutputs) -> None:
        """Record `output`, the result of `run_frame` for `image`."""
        frame = FramePrediction.from_output(image, self._metadata, output)
        stratum = frame.assessment.stratum
        anchor = self._anchors.get(stratum)
        lowest_score = self._frames[anchor[0]].assessment.unfamiliarity if anchor else np.nan
        if np.isnan(lowest_score) or frame.assessment.unfamiliarity < lowest_score:
            self._anchors[stratum] = (len(self._frames), image)
        self._frames.append(frame)
        self._pools.append(output["pool"])

    def predict(self) -> Prediction:
        """Return the case's prediction from the usable frames among those added."""
        return grade_case(self._name, self._frames, self._metadata, self._pool_frames)

    def _pool_frames(self, indices: list[int]) -> Prediction:
        if len(indices) == 1:
            return self._frames[indices[0]].prediction
        usable_indices = set(indices)
        anchor, image = next(pair for pair in self._anchors.values() if pair[0] in usable_indices)
        earlier_pool = np.sum([self._pools[index] for index in indices if index != anchor], axis=0)
        return Prediction.from_output(
            self._name, self._metadata, run_frame(self._session, image, earlier_pool)
        )
