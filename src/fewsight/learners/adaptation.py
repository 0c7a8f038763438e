"""Adaptation of a meta-learned initialisation to a frozen classifier, and episodic evaluation."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsight.learners.episodes import Episode
from fewsight.learners.maml import HEAD_KEYS, InputLoader, Maml, TensorDict, compute_gradients

CHUNK_SIZE = 64  # images in memory at once


@dataclass(frozen=True, kw_only=True)
class EpisodeScore:
    """Accuracy and confusion matrix over the query images of all episodes."""

    accuracy: float
    confusion: np.ndarray  # (true class, predicted class)


def get_initial_weights(learner: Maml, num_classes: int) -> TensorDict:
    """Return the unadapted weights as a state dict for a network with `num_classes` outputs."""
    running = {name: value[0] for name, value in learner.statistics.items()}
    network = _freeze_network(learner, learner.expand_initial_weights(num_classes), 0, running)
    return {name: value.cpu().contiguous() for name, value in network.state_dict().items()}


def adapt(
    learner: Maml,
    indices: Sequence[int] | np.ndarray,
    labels: Sequence[int] | np.ndarray,
    load: InputLoader,
    *,
    classes: int,
    statistics: Literal["support", "running"] = "support",
    chunk_size: int = CHUNK_SIZE,
) -> nn.Module:
    """Run the inner loop on labelled images and return a frozen classifier.

    Every class has equal weight in the loss. Batch norm is frozen, so a prediction depends only on
    its own image.

    Args:
        learner: The meta-learned initialisation. It is not modified.
        indices: Indices of the labelled images, as `load` takes them.
        labels: The label of each image. Every label from 0 to `classes` - 1 must occur.
        load: Maps indices of shape (n,) to network inputs of shape (n, ...).
        classes: Number of classes.
        statistics: Batch norm statistics: "support" computes them from these images, and "running"
            uses the running statistics of meta-training.
        chunk_size: Maximum number of images in memory at once.

    Returns:
        A network in evaluation mode whose output i is the logit of label i.
    """
    indices = np.asarray(indices)
    labels = np.asarray(labels)
    if statistics not in ("support", "running"):
        raise ValueError(f'statistics must be "support" or "running", not "{statistics}".')
    if len(indices) != len(labels) or not np.array_equal(np.unique(labels), np.arange(classes)):
        raise ValueError(f"Give each image a label, and use every label from 0 to {classes - 1}.")
    class_weights = 1 / (classes * np.bincount(labels))
    # Round-robin assignment gives each chunk's batch statistics the same mix of classes.
    order = np.argsort(labels, kind="stable")
    chunk_count = math.ceil(len(labels) / chunk_size)
    chunks = [order[offset::chunk_count] for offset in range(chunk_count)]
    network = learner.copy_network()
    weights = learner.expand_initial_weights(classes)

    def forward_chunk(step: int, rows: np.ndarray) -> tuple[Tensor, TensorDict]:
        return learner.forward(
            network, weights, step, learner.load_inputs(indices[rows], load)[None]
        )

    for step in range(learner.settings.steps):
        weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        total_gradients = [torch.zeros_like(weight) for weight in weights.values()]
        for rows in chunks:
            with torch.enable_grad():
                logits = forward_chunk(step, rows)[0][0]
                target = torch.as_tensor(labels[rows], dtype=torch.long, device=logits.device)
                loss = F.cross_entropy(
                    logits, target, logits.new_tensor(class_weights), reduction="sum"
                )
            for total, chunk_result in zip(
                total_gradients, compute_gradients(loss, [*weights.values()]), strict=True
            ):
                total += chunk_result
        weights = learner.apply_inner_step(weights, total_gradients, step)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise FloatingPointError("Adaptation diverged. Meta-train with a lower inner rate.")

    frozen_statistics = {name: running[-1] for name, running in learner.statistics.items()}
    if frozen_statistics and statistics == "support":
        with torch.no_grad():
            chunk_statistics = [forward_chunk(step, rows)[1] for rows in chunks]
        frozen_statistics = {
            name: torch.cat([chunk_result[name] for chunk_result in chunk_statistics]).mean(0)
            for name in frozen_statistics
        }
    return _freeze_network(learner, weights, step, frozen_statistics)


def evaluate(
    learner: Maml,
    episodes: Iterable[Episode],
    load: InputLoader,
    *,
    classes: int,
    statistics: Literal["support", "running", "query"] = "support",
) -> EpisodeScore:
    """Adapt to each episode's support set and classify its query set.

    Only running totals are kept, so memory does not grow with the number of episodes.

    Args:
        learner: The meta-learned initialisation. It is not modified.
        episodes: At least one episode.
        load: Maps indices of shape (n,) to network inputs of shape (n, ...).
        classes: Number of classes in the set that the episodes were sampled from.
        statistics: As for `adapt`, or "query", which normalises each query batch with its own
            statistics, as the MAML++ reference code does. Predictions then depend on the batch, so
            use it only to compare with published results.
    """
    confusion = np.zeros((classes, classes), dtype=np.int64)
    for episode in episodes:
        ways, shots = episode.support.shape
        network = adapt(
            learner,
            episode.support.ravel(),
            np.arange(ways).repeat(shots),
            load,
            classes=ways,
            statistics="support" if statistics == "query" else statistics,
        )
        query = episode.query.ravel()
        batches = np.array_split(query, math.ceil(len(query) / CHUNK_SIZE))
        if statistics == "query":
            batches = [query]
            for module in network.modules():
                module.training = hasattr(module, "running_mean")
        logits = torch.cat([network(learner.load_inputs(batch, load)) for batch in batches])
        targets = episode.classes.repeat(episode.query.shape[1])
        predicted = episode.classes[logits.argmax(1).cpu().numpy()]
        np.add.at(confusion, (targets, predicted), 1)
    if not confusion.any():
        raise ValueError("Evaluation needs at least one episode.")
    accuracy = float(confusion.trace() / confusion.sum())
    return EpisodeScore(accuracy=accuracy, confusion=confusion)


def _freeze_network(
    learner: Maml, weights: TensorDict, step: int, statistics: TensorDict
) -> nn.Module:
    state = {name: weight[0] for name, weight in weights.items()} | statistics
    state |= {name: value[step] for name, value in learner.affine.items()}
    network = copy.deepcopy(learner.network)
    classifier = network.get_submodule("classifier")
    classifier.out_features = len(state[HEAD_KEYS[0]])  # type: ignore[assignment]
    for name, value in state.items():
        tensor = network.get_buffer(name) if name in statistics else network.get_parameter(name)
        tensor.data = value.detach().clone(memory_format=torch.contiguous_format)
    return network.eval()
