"""MAML (Finn et al. 2017) and MAML++ (Antoniou et al. 2019), as one learner over any network.

The network is an ordinary module whose last layer is an `nn.Linear` named `classifier`. Inside
the learner, every adapted tensor has a leading axis of tasks.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fewsight.learners.episodes import Episode
from fewsight.learners.maml_settings import MamlSettings

InputLoader = Callable[[np.ndarray], Tensor]  # indices (n,) to network inputs (n, ...)
TensorDict = dict[str, Tensor]

HEAD_KEYS = ("classifier.weight", "classifier.bias")
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
BATCH_NORM_MOMENTUM = 0.1


@dataclass(frozen=True, kw_only=True)
class MetaGradients:
    """The contribution of a group of tasks to a meta-batch. Every field is summed over tasks."""

    loss: Tensor
    accuracy: Tensor
    gradients: Sequence[Tensor]  # in the order of `Maml.parameters()`
    # Batch norm means and variances after 0, 1, ... inner steps, each (steps + 1, channels).
    statistics: TensorDict


class Maml:
    """A meta-learned initialisation. It takes its device and precision from `network`."""

    def __init__(self, network: nn.Module, settings: MamlSettings) -> None:
        """Copy `network` as the initialisation, and add the parameters that `settings` enable."""
        self.settings = settings
        self.network = copy.deepcopy(network).requires_grad_(False)
        norms = [
            name for name, module in network.named_modules() if isinstance(module, BATCH_NORMS)
        ]
        initial_weights: TensorDict = dict(self.network.named_parameters())
        if settings.head == "shared":
            # Softmax is invariant to a shared vector, so this acts as a head of zeros.
            initial_weights |= {
                name: initial_weights[name][:1] for name in HEAD_KEYS if name in initial_weights
            }
        affine = [f"{norm}.{part}" for norm in norms for part in ("weight", "bias")]
        self.affine = {
            name: _make_trainable(initial_weights.pop(name).repeat(settings.steps, 1))
            for name in affine
            if settings.per_step_affine and name in initial_weights
        }
        self.weights = {name: _make_trainable(weight) for name, weight in initial_weights.items()}
        self.learning_rates = {
            name: _make_trainable(weight.new_full((settings.steps,), settings.inner_rate))
            for name, weight in initial_weights.items()
            if settings.learned_rates
        }
        statistics_count = settings.steps + 1 if settings.per_step_statistics else 1
        moments = [f"{norm}.running_{moment}" for norm in norms for moment in ("mean", "var")]
        self.statistics = {
            name: network.get_buffer(name).repeat(statistics_count, 1) for name in moments
        }

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.weights[HEAD_KEYS[0]].device

    def parameters(self) -> list[Tensor]:
        """Return every tensor that the outer loop optimises."""
        return [*self.weights.values(), *self.affine.values(), *self.learning_rates.values()]

    def state_dict(self) -> TensorDict:
        """Return a flat CPU copy of the learner's tensors, suitable for safetensors."""
        return {
            name: value.detach().cpu().clone().contiguous()
            for name, value in self._list_named_tensors()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy in the tensors of `state`. Raises ValueError if a key or shape differs."""
        current = dict(self._list_named_tensors())
        for name in sorted(current.keys() | state.keys()):
            if name not in current or name not in state or current[name].shape != state[name].shape:
                raise ValueError(
                    f'The initialisation does not fit this network and these settings at "{name}".'
                )
        for name, value in current.items():
            value.detach().copy_(state[name])

    def compute_meta_gradients(
        self, episodes: Sequence[Episode], load: InputLoader, epoch: int
    ) -> MetaGradients:
        """Adapt to each support set, and differentiate the query loss through the inner steps."""
        network = self.copy_network().train()
        support, support_labels = self._load_task_batch(
            [episode.support for episode in episodes], load
        )
        query, query_labels = self._load_task_batch([episode.query for episode in episodes], load)
        second_order = self.settings.is_second_order(epoch)
        weights = self.expand_initial_weights(classes=len(episodes[0].classes), tasks=len(episodes))
        losses = []
        step_statistics = []
        for step, loss_coefficient in enumerate(self.settings.compute_step_weights(epoch)):
            logits, statistics = self.forward(network, weights, step, support)
            step_statistics.append(statistics)
            loss = _sum_task_losses(logits, support_labels)
            gradients = compute_gradients(loss, list(weights.values()), create_graph=second_order)
            weights = self.apply_inner_step(weights, gradients, step)
            if loss_coefficient:
                logits, statistics = self.forward(network, weights, step, query)
                losses.append(loss_coefficient * _sum_task_losses(logits, query_labels))
        step_statistics.append(statistics)
        loss = torch.stack(losses).sum()
        return MetaGradients(
            loss=loss.detach(),
            accuracy=(logits.argmax(2) == query_labels).float().mean(1).sum(),
            gradients=compute_gradients(loss, self.parameters()),
            statistics={
                name: torch.stack([s[name].sum(0) for s in step_statistics]) for name in statistics
            },
        )

    def expand_initial_weights(self, classes: int, tasks: int = 1) -> TensorDict:
        """Return the weights before any inner step, each with a leading axis of `tasks`.

        A shared head is copied to each of the `classes` outputs.
        """
        head_size = len(self.weights[HEAD_KEYS[0]])
        if self.settings.head == "per_class" and head_size != classes:
            raise ValueError(
                f"This initialisation has a per-class head for {head_size} classes, "
                f"not {classes}. Meta-train with a shared head, which fits any number."
            )
        return {
            name: weight.expand(tasks, classes if name in HEAD_KEYS else -1, *weight.shape[1:])
            if weight.ndim
            else weight.expand(tasks)
            for name, weight in self.weights.items()
        }

    def apply_inner_step(
        self, weights: TensorDict, gradients: Sequence[Tensor], step: int
    ) -> TensorDict:
        """Return `weights` after inner gradient descent step number `step`."""
        learning_rates = {
            name: learning_rate[step] for name, learning_rate in self.learning_rates.items()
        }
        return {
            name: weight - learning_rates.get(name, self.settings.inner_rate) * gradient
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }

    def forward(
        self, network: nn.Module, weights: TensorDict, step: int, inputs: Tensor
    ) -> tuple[Tensor, TensorDict]:
        """Run `network` with each task's weights.

        Args:
            network: The result of `copy_network`.
            weights: Adapted tensors, each of shape (tasks, ...).
            step: Index of the inner step, which selects the batch norm scale and shift.
            inputs: Shape (tasks, batch, ...).

        Returns:
            Logits of shape (tasks, batch, classes), and the batch statistics that were used.
        """
        tasks = len(inputs)
        statistics = {n: s.new_zeros(tasks, s.shape[1]) for n, s in self.statistics.items()}
        affine = {name: value[step].expand(tasks, -1) for name, value in self.affine.items()}
        state = weights | affine | statistics
        call = partial(functional_call, network)
        if tasks > 1:
            return vmap(call, randomness="different")(state, inputs), statistics
        task_state = {name: value.squeeze(0) for name, value in state.items()}
        return call(task_state, inputs[0])[None], statistics

    def copy_network(self) -> nn.Module:
        """Return a copy for `forward`, with dropout off. A functional call is not thread-safe."""
        network = copy.deepcopy(self.network).eval()
        for module in network.modules():
            if isinstance(module, BATCH_NORMS):
                # With momentum 1, a pass leaves exactly its own statistics in the buffers.
                module.train().momentum = 1.0
        return network

    def update_running_statistics(self, statistics: TensorDict) -> None:
        """Move the running statistics toward a meta-batch's means, (steps + 1, channels)."""
        for name, running in self.statistics.items():
            batch_statistics = statistics[name]
            running.lerp_(
                batch_statistics if self.settings.per_step_statistics else batch_statistics.mean(0),
                BATCH_NORM_MOMENTUM,
            )

    def load_inputs(self, indices: np.ndarray, load: InputLoader) -> Tensor:
        """Return `load(indices)` on the learner's device and in its dtype."""
        inputs = load(indices)
        return inputs.to(self.device, self.weights[HEAD_KEYS[0]].dtype)

    def _load_task_batch(
        self, task_indices: Sequence[np.ndarray], load: InputLoader
    ) -> tuple[Tensor, Tensor]:
        """Return inputs (tasks, ways * shots, ...) and labels (ways * shots,).

        Each of `task_indices` has the shape (ways, shots). All tasks share the labels.
        """
        ways, shots = task_indices[0].shape
        inputs = self.load_inputs(np.ravel(task_indices), load).unflatten(
            0, (len(task_indices), -1)
        )
        return inputs, torch.arange(ways * shots, device=self.device) // shots

    def _list_named_tensors(self) -> list[tuple[str, Tensor]]:
        buffers = {n: b for n, b in self.network.named_buffers() if n not in self.statistics}
        groups = {
            "weights": self.weights,
            "affine": self.affine,
            "rates": self.learning_rates,
            "statistics": self.statistics,
            "buffers": buffers,
        }
        return [(f"{g}.{name}", value) for g in groups for name, value in groups[g].items()]


def compute_gradients(
    loss: Tensor, tensors: Sequence[Tensor], create_graph: bool = False
) -> Sequence[Tensor]:
    """Return the gradient of `loss` for each of `tensors`, with zeros for an unused tensor."""
    return torch.autograd.grad(loss, tensors, create_graph=create_graph, materialize_grads=True)


def _sum_task_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum each task's mean cross-entropy, so that each task's weights get their own gradient."""
    return F.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits))) * len(logits)


def _make_trainable(value: Tensor) -> Tensor:
    return value.detach().clone().requires_grad_()
