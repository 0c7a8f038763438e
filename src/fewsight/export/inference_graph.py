"""The module that is traced to ONNX: ensemble, decision rule, heat map and OOD score."""

import numpy as np
import torch
from torch import Tensor, nn

from fewsight.inference.metadata import OUTPUT_NAMES, ModelMetadata
from fewsight.inference.ood import compute_row_norms
from fewsight.models.pooling import compute_pooled_logits, exponentiate_logits
from fewsight.tasks.task import Calibration


class InferenceGraph(nn.Module):
    """The graph of a per-image model. `inference.metadata` documents its tensors.

    `constants` are traced as inputs, so that they become named initializers that calibration for
    another site can replace.

    Args:
        ensemble: Maps images to member logits, evidence maps and descriptors.
        metadata: The model's task and calibration.
        centre: The mean training descriptor, shape (features,).
        whitening: The OOD detector's whitening matrix, shape (features, features).
    """

    def __init__(
        self,
        ensemble: nn.Module,
        metadata: ModelMetadata,
        centre: np.ndarray,
        whitening: np.ndarray,
    ) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.task = metadata.task_definition
        self.calibration = metadata.calibration
        # One sum per member and class, then the sum of OOD scores and the frame count.
        self.pool_width = metadata.members * len(metadata.classes) + 2
        self.centre = nn.Buffer(torch.tensor(centre, dtype=torch.float32))
        self.whitening = nn.Buffer(torch.tensor(whitening, dtype=torch.float32))
        self.constants = (
            torch.from_numpy(metadata.calibration.to_array(len(metadata.classes))),
            torch.tensor([0.0] * len(centre) + [1.0]),
        )

    def forward(
        self, images: Tensor, calibration_array: Tensor, ood_reference: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the tensors of `OUTPUT_NAMES`, followed by those of `INTERMEDIATE_NAMES`.

        Args:
            images: uint8, shape (batch, size, size, 3).
            calibration_array: The result of `Calibration.to_array`.
            ood_reference: The in-distribution centre and radius, shape (features + 1,).
        """
        calibration = self.calibration.bind_to_array(calibration_array)
        logits, whitened, ood_scores, heatmaps = self._compute_image_outputs(
            images, calibration, ood_reference
        )
        return *self.task.decide_cases(logits, calibration), heatmaps, ood_scores, logits, whitened

    def predict_images(self, images: Tensor) -> dict[str, np.ndarray]:
        """Return the outputs for uint8 (batch, size, size, 3) `images`, without case pooling."""
        with torch.no_grad():
            outputs = InferenceGraph.forward(self, images, *self.constants)
        return {name: output.numpy() for name, output in zip(OUTPUT_NAMES, outputs, strict=False)}

    def _compute_image_outputs(
        self, images: Tensor, calibration: Calibration, ood_reference: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the member logits, whitened descriptors, OOD scores and heat maps."""
        logits, evidence, descriptors = self.ensemble(images)
        whitened = (descriptors - self.centre) @ self.whitening
        labels = self.task.decide_cases(logits, calibration).label
        evidence_maps = self.task.compute_evidence_maps(evidence, labels)
        heatmaps = (evidence_maps - evidence_maps.mean((-2, -1), keepdim=True)).relu()
        heatmaps = heatmaps / heatmaps.amax((-2, -1), keepdim=True).clamp_min(1e-6)
        ood_scores = compute_row_norms(whitened - ood_reference[:-1]) / ood_reference[-1]
        return logits, whitened, ood_scores, heatmaps


class CaseInferenceGraph(InferenceGraph):
    """The graph of a case model, whose batch is one case or the last chunk of one."""

    def forward(  # type: ignore[override]
        self, images: Tensor, calibration_array: Tensor, ood_reference: Tensor, earlier_pool: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the tensors of `OUTPUT_NAMES`, `CASE_OUTPUT_NAMES` and `INTERMEDIATE_NAMES`.

        Args:
            images: uint8, shape (batch, size, size, 3).
            calibration_array: The result of `Calibration.to_array`.
            ood_reference: The in-distribution centre and radius, shape (features + 1,).
            earlier_pool: The sum of the `pool` outputs of the case's other chunks, shape
                (pool_width,).
        """
        calibration = self.calibration.bind_to_array(calibration_array)
        logits, whitened, ood_scores, heatmaps = self._compute_image_outputs(
            images, calibration, ood_reference
        )
        ood_sum = ood_scores.sum()[None]
        frame_count = torch.ones_like(ood_scores).sum()[None]
        pool = torch.cat([exponentiate_logits(logits).sum(1).flatten(), ood_sum, frame_count])
        means = (earlier_pool + pool)[:-1] / (earlier_pool + pool)[-1]
        case_logits = compute_pooled_logits(means[:-1]).reshape(-1, 1, len(self.task.classes))
        decision = self.task.decide_cases(case_logits, calibration)
        frame_probabilities = self.task.compute_probabilities(logits).mean(0)
        return *decision, heatmaps, means[-1:], frame_probabilities, pool, logits, whitened
