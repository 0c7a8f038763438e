import copy
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load as from_bytes
from safetensors.torch import save as to_bytes
from torch import nn

from benchmarks.meta_step import IMPLEMENTATIONS
from fewsight.learners.episodes import EpisodeSampler
from fewsight.learners.maml import Maml
from fewsight.learners.maml_settings import MAML, MAML_PLUS_PLUS, MamlSettings
from fewsight.learners.meta_training import fine_tune, meta_train, run_meta_step
from fewsight.models.conv4 import Conv4
from fewsight.models.head import TokenHead

LABELS = np.arange(30) % 3
GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.rand(30, 1, 18, 18, dtype=torch.float64, generator=GENERATOR)
TOKENS = torch.randn(30, 256, 8, dtype=torch.float64, generator=GENERATOR)
SMALL = {"steps": 3, "inner_rate": 0.05, "outer_rate": 0.01, "epochs": 5, "tasks": 2}
PLAIN = replace(MAML, **SMALL)
PLUS = replace(MAML_PLUS_PLUS, **SMALL)
SECOND_ORDER_EPOCH = 4  # an epoch after the first-order phase

FLAGS = (
    "multi_step_loss",
    "order_annealing",
    "per_step_statistics",
    "per_step_affine",
    "learned_rates",
    "cosine_annealing",
)


def build_conv4(fast=True):
    torch.manual_seed(0)
    return Conv4(3, 1, 18, filters=4, fast=fast).double()


def build_token_head():
    torch.manual_seed(0)
    return TokenHead(embed_dim=8, num_classes=3).double()


def create_sampler():
    return EpisodeSampler(LABELS, np.arange(30), ways=3, shots=2, queries=2)


def run_step(learner, epoch=0, inputs=IMAGES, tasks=2, **options):
    """Return the loss and the flattened meta-gradient on fixed episodes."""
    loss, _ = run_meta_step(
        learner, list(create_sampler().sample_episodes(tasks)), inputs.__getitem__, epoch, **options
    )
    return loss, torch.cat([p.grad.flatten() for p in learner.parameters()])


def train_learner(settings, network=None, inputs=IMAGES, seed=0):
    learner = Maml(network or build_conv4(), settings)
    return learner, list(meta_train(learner, create_sampler(), inputs.__getitem__, seed=seed))


@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("peer", ["higher", "torchopt"])
@pytest.mark.slow
def test_meta_gradient_matches_peer_library(peer, second_order):
    pytest.importorskip(peer)
    settings = replace(PLAIN, steps=5, head="per_class", second_order=second_order)
    results = []
    for name in ("fewsight", peer):
        parameters, run = IMPLEMENTATIONS[name](build_conv4(), settings, IMAGES)
        run(list(create_sampler().sample_episodes(2)))
        # The peers list the same tensors in another order; their starting values identify them.
        results.append(
            sorted((p.detach().sum().item(), p.grad.flatten().tolist()) for p in parameters)
        )
    actual, expected = (np.concatenate([gradient for _, gradient in result]) for result in results)
    assert np.abs(actual).max() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("network", "inputs"), [(build_conv4, IMAGES), (build_token_head, TOKENS)])
@pytest.mark.slow
def test_maml_plus_plus_gradient_matches_finite_differences(network, inputs):
    learner = Maml(network(), PLUS)
    run_step(learner, SECOND_ORDER_EPOCH, inputs, tasks=1)
    gradients = [parameter.grad for parameter in learner.parameters()]
    assert learner.learning_rates["classifier.weight"].grad.abs().min() > 1e-6
    for parameter, gradient in zip(learner.parameters(), gradients, strict=True):
        direction = torch.randn_like(parameter)
        start = parameter.detach().clone()
        losses = []
        for distance in (1e-7, -1e-7):
            parameter.data = start + distance * direction
            losses.append(run_step(learner, SECOND_ORDER_EPOCH, inputs, tasks=1)[0])
        parameter.data = start
        slope = (losses[0] - losses[1]) / 2e-7
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-5, abs=1e-7)


def test_maml_disables_and_maml_plus_plus_enables_all_flags():
    assert [getattr(MAML, flag) for flag in FLAGS] == [False] * 6
    assert [getattr(MAML_PLUS_PLUS, flag) for flag in FLAGS] == [True] * 6


def test_step_weights_follow_reference_schedule():
    assert MAML_PLUS_PLUS.compute_step_weights(5) == pytest.approx([0.1, 0.1, 0.1, 0.1, 0.6])
    assert MAML_PLUS_PLUS.compute_step_weights(99) == pytest.approx([0.006] * 4 + [0.976])
    assert [MAML_PLUS_PLUS.is_second_order(epoch) for epoch in (49, 50)] == [False, True]


def test_multi_step_loss_is_weighted_sum_of_shorter_inner_loops():
    after = [run_step(Maml(build_conv4(), replace(PLAIN, steps=steps)))[0] for steps in (1, 2, 3)]
    loss, _ = run_step(Maml(build_conv4(), replace(PLAIN, multi_step_loss=True)), epoch=4)
    assert loss == pytest.approx(np.dot([0.2, 0.2, 0.6], after), abs=1e-12)
    assert abs(loss - after[-1]) > 1e-6


def test_order_annealing_is_first_order_early_and_second_order_late():
    first, second = (
        run_step(Maml(build_conv4(), replace(PLAIN, second_order=o)))[1] for o in (False, True)
    )
    learner = Maml(build_conv4(), replace(PLAIN, order_annealing=True))
    assert not torch.allclose(first, second)
    torch.testing.assert_close(run_step(learner, epoch=0)[1], first)
    torch.testing.assert_close(run_step(learner, epoch=1)[1], second)


def test_per_step_statistics_keep_one_set_per_step():
    per_step, shared = (
        Maml(build_conv4(), replace(PLAIN, per_step_statistics=on)) for on in (True, False)
    )
    for learner in (per_step, shared):
        run_step(learner, tasks=1)
    means = per_step.statistics["norms.0.running_mean"]
    before = (
        build_conv4()
        .convs[0](IMAGES[create_sampler().sample_episode().support.ravel()])
        .mean((0, 2, 3))
    )
    torch.testing.assert_close(means[0], 0.1 * before)
    assert not torch.allclose(means[0], means[2])
    torch.testing.assert_close(
        shared.statistics["norms.0.running_mean"], means.mean(0, keepdim=True)
    )


@pytest.mark.slow
def test_per_step_affine_is_learned_separately_in_outer_loop_only():
    learner, _ = train_learner(replace(PLAIN, per_step_affine=True))
    assert learner.affine["norms.1.weight"].unique(dim=0).shape == (3, 4)
    assert "norms.1.weight" not in learner.expand_initial_weights(3)
    assert "norms.1.weight" in Maml(build_conv4(), PLAIN).expand_initial_weights(3)


@pytest.mark.slow
def test_learned_rates_differ_by_step_and_may_be_negative():
    learner, _ = train_learner(replace(PLAIN, learned_rates=True))
    assert len(learner.learning_rates["classifier.weight"].unique()) == 3
    assert not Maml(build_conv4(), PLAIN).learning_rates
    learner.learning_rates["convs.0.weight"].data[1] = -2.0
    weights = learner.expand_initial_weights(3)
    updated = learner.apply_inner_step(
        weights, [torch.ones_like(w) for w in weights.values()], step=1
    )
    torch.testing.assert_close(updated["convs.0.weight"], weights["convs.0.weight"] + 2)


@pytest.mark.slow
def test_cosine_annealing_halves_second_of_two_outer_steps():
    def train_filters(**changes):
        return train_learner(replace(PLAIN, **changes))[0].weights["convs.0.weight"]

    first = train_filters(epochs=1)
    constant = train_filters(epochs=2)
    assert (constant - first).abs().max() > 1e-3
    torch.testing.assert_close(
        train_filters(epochs=2, cosine_annealing=True), (first + constant) / 2
    )


@pytest.mark.parametrize(
    ("network", "inputs"), [(lambda: build_conv4(fast=False), IMAGES), (build_token_head, TOKENS)]
)
def test_batched_tasks_match_serial_tasks(network, inputs):
    batched, serial = (Maml(network(), replace(PLUS, gpu_tasks=3)) for _ in range(2))
    torch.testing.assert_close(
        run_step(batched, SECOND_ORDER_EPOCH, inputs, tasks=5, batched=True),
        run_step(serial, SECOND_ORDER_EPOCH, inputs, tasks=5),
        rtol=0,
        atol=1e-10,
    )
    torch.testing.assert_close(batched.statistics, serial.statistics)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_gpu_meta_gradient_matches_cpu():
    on_gpu = run_step(Maml(build_conv4().cuda(), PLUS), SECOND_ORDER_EPOCH)[1]
    torch.testing.assert_close(
        on_gpu.cpu(), run_step(Maml(build_conv4(), PLUS), SECOND_ORDER_EPOCH)[1]
    )


def test_threaded_tasks_preserve_gradient_and_thread_count():
    before = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            results.append(run_step(Maml(build_conv4(), PLUS), SECOND_ORDER_EPOCH, tasks=4))
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_seed_determines_training_with_dropout():
    def train_losses(seed, unrelated_sample_count):
        torch.manual_seed(0)
        layers = OrderedDict(flat=nn.Flatten(), drop=nn.Dropout(), classifier=nn.Linear(2048, 3))
        network = nn.Sequential(layers).double()
        torch.rand(unrelated_sample_count)
        return [epoch.loss for epoch in train_learner(PLUS, network, TOKENS, seed)[1]]

    assert train_losses(1, 0) == train_losses(1, 100) != train_losses(2, 0)


@pytest.mark.slow
def test_state_dict_round_trip_restores_learner():
    learner, _ = train_learner(PLUS)
    restored = Maml(Conv4(7, 1, 18, filters=4).double(), PLUS)
    restored.load_state_dict(from_bytes(to_bytes(learner.state_dict())))
    torch.testing.assert_close(restored.statistics, learner.statistics, rtol=0, atol=0)
    torch.testing.assert_close(
        run_step(restored, SECOND_ORDER_EPOCH),
        run_step(learner, SECOND_ORDER_EPOCH),
        rtol=0,
        atol=0,
    )
    with pytest.raises(ValueError, match="does not fit"):
        Maml(build_conv4(), PLAIN).load_state_dict(learner.state_dict())


@pytest.mark.slow
def test_fine_tuning_stays_second_order_and_preserves_input_network():
    network = build_conv4()
    original = copy.deepcopy(network.state_dict())
    learner, history = train_learner(PLUS, network)
    before = learner.state_dict()["weights.convs.0.weight"]
    tuning = list(fine_tune(learner, create_sampler(), IMAGES.__getitem__, epochs=2, tasks=1))
    assert [epoch.second_order for epoch in history + tuning] == [False] + [True] * 6
    assert not torch.equal(before, learner.weights["convs.0.weight"])
    torch.testing.assert_close(network.state_dict(), original, rtol=0, atol=0)


def test_divergence_raises_with_remedy():
    with pytest.raises(FloatingPointError, match="Lower the inner or outer rate"):
        train_learner(replace(PLAIN, inner_rate=1e300))


@pytest.mark.parametrize(
    "invalid",
    [{"steps": 0}, {"inner_rate": float("nan")}, {"head": "x"}, {"first_order_fraction": 2}],
)
def test_invalid_setting_is_named_in_error(invalid):
    with pytest.raises(ValueError, match=next(iter(invalid))):
        MamlSettings(**invalid)
