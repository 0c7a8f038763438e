"""Time one MAML meta-batch on Conv4 against torchopt and higher.

Each implementation runs in its own process, with the same device, float32 weights and images. The
peers take one task at a time and call backward after each, as their own examples do, which is
also their lowest-memory form. The time covers the inner loops, the meta-gradient and Adam's step.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsight.learners.episodes import Episode, EpisodeSampler
from fewsight.learners.maml import Maml
from fewsight.learners.maml_settings import MAML, MamlSettings
from fewsight.learners.meta_training import run_meta_step
from fewsight.models.conv4 import Conv4

PEERS = ("torchopt", "higher")

Step = Callable[[list[Episode]], float]  # sets the meta-gradient, and returns the mean query loss
Implementation = tuple[list[Tensor], Step]


def build_fewsight_step(network: Conv4, settings: MamlSettings, images: Tensor) -> Implementation:
    learner = Maml(network, settings)
    return learner.parameters(), lambda tasks: run_meta_step(learner, tasks, images.__getitem__, 0)[
        0
    ]


def build_torchopt_step(network: Conv4, settings: MamlSettings, images: Tensor) -> Implementation:
    import torchopt

    model = _build_sequential_conv4(network)

    def run_step(episodes: list[Episode]) -> float:
        start = torchopt.extract_state_dict(model, by="reference", detach_buffers=True)
        total = 0.0
        for episode in episodes:
            inner = torchopt.MetaSGD(model, lr=settings.inner_rate)
            for _ in range(settings.steps):
                loss = _compute_loss(model, images, episode.support)
                if settings.second_order:
                    inner.step(loss)
                else:
                    _apply_first_order_step(model, loss, settings.inner_rate)
            loss = _compute_loss(model, images, episode.query) / len(episodes)
            loss.backward()
            total += loss.item()
            torchopt.recover_state_dict(model, start)
        return total

    return list(model.parameters()), run_step


def build_higher_step(network: Conv4, settings: MamlSettings, images: Tensor) -> Implementation:
    import higher

    model = _build_sequential_conv4(network)
    sgd = torch.optim.SGD(model.parameters(), lr=settings.inner_rate)

    def run_step(episodes: list[Episode]) -> float:
        total = 0.0
        for episode in episodes:
            with higher.innerloop_ctx(
                model, sgd, copy_initial_weights=False, track_higher_grads=settings.second_order
            ) as (adapted, inner):
                for _ in range(settings.steps):
                    inner.step(_compute_loss(adapted, images, episode.support))
                loss = _compute_loss(adapted, images, episode.query) / len(episodes)
                if settings.second_order:
                    loss.backward()
                else:
                    last = torch.autograd.grad(loss, list(adapted.parameters()))
                    torch.autograd.backward(list(model.parameters()), last)
                total += loss.item()
        return total

    return list(model.parameters()), run_step


IMPLEMENTATIONS = {
    "fewsight": build_fewsight_step,
    "torchopt": build_torchopt_step,
    "higher": build_higher_step,
}


def _build_sequential_conv4(network: Conv4) -> nn.Sequential:
    """Return the same layers and weights in the form that meta-learning examples use."""
    layers: list[nn.Module] = []
    for conv, norm in zip(network.convs, network.norms, strict=True):
        layers += [conv, norm, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), network.classifier)


def _compute_loss(model: nn.Module, images: Tensor, rows: np.ndarray) -> Tensor:
    labels = torch.arange(len(rows), device=images.device).repeat_interleave(rows.shape[1])
    return F.cross_entropy(model(images[rows.ravel()]), labels)


def _apply_first_order_step(model: nn.Module, loss: Tensor, learning_rate: float) -> None:
    """Step with torchopt's functional API, because MetaSGD keeps the second-order graph."""
    import torchopt

    slots = [(m._parameters, name) for m in model.modules() for name in m._parameters]
    slots = [(owner, name) for owner, name in slots if owner[name] is not None]
    weights = [owner[name] for owner, name in slots]
    sgd = torchopt.sgd(learning_rate)
    updates, _ = sgd.update(list(torch.autograd.grad(loss, weights)), sgd.init(weights))
    updated_weights = torchopt.apply_updates(weights, updates, inplace=False)
    for (owner, name), weight in zip(slots, updated_weights, strict=True):
        owner[name] = weight


def measure_step(args: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    labels = np.arange(args.ways).repeat(args.shots + args.queries)
    images = torch.rand(len(labels), args.channels, args.size, args.size).to(args.device)
    sampler = EpisodeSampler(
        labels, np.arange(len(labels)), ways=args.ways, shots=args.shots, queries=args.queries
    )
    settings = replace(MAML, head="per_class", second_order=not args.first_order)
    network = Conv4(args.ways, args.channels, args.size).to(args.device)
    parameters, run_step = IMPLEMENTATIONS[args.only](network, settings, images)
    optimiser = torch.optim.Adam(parameters, settings.outer_rate)
    # The warm-up step's loss shows that all implementations compute the same value.
    loss = run_step(list(sampler.sample_episodes(1)))
    seconds = []
    for _ in range(args.repeats):
        episodes = list(sampler.sample_episodes(args.tasks))
        started = time.perf_counter()
        optimiser.zero_grad()
        run_step(episodes)
        optimiser.step()
        parameters[0].sum().item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return {
        "seconds": round(statistics.median(seconds), 3),
        "peak_mib": round(_get_peak_bytes(args.device) / 2**20),
        "first_loss": round(loss, 4),
    }


def _get_peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"size": 84, "channels": 1, "ways": 4, "shots": 5, "queries": 3, "tasks": 10}
    for name, default in (defaults | {"repeats": 1, "threads": torch.get_num_threads()}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--first-order", action="store_true")
    parser.add_argument(
        "--only", choices=IMPLEMENTATIONS, help="time one implementation, in this process"
    )
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure_step(args)))
        return
    results = {}
    for name in IMPLEMENTATIONS:
        command = [sys.executable, "-m", "benchmarks.meta_step", *sys.argv[1:], "--only", name]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        results[name] = json.loads(output.splitlines()[-1])
        print(
            f"{name:10}{results[name]['seconds']:9.2f} s{results[name]['peak_mib']:8} MiB",
            flush=True,
        )
    peer = min(PEERS, key=lambda name: results[name]["seconds"])
    ratio = round(results[peer]["seconds"] / results["fewsight"]["seconds"], 2)
    shape = {name: value for name, value in vars(args).items() if name != "only"}
    print(json.dumps({"ratio": ratio, "peer": peer, **results, **shape}))


if __name__ == "__main__":
    main()
