import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fewsight.learners.supervised import TrainingSchedule, sample_balanced_batches, train_network


@pytest.mark.slow
def test_training_matches_plain_adamw_loop():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 2)
    network = torch.nn.Sequential(*layers)
    reference = copy.deepcopy(network)
    labels = np.arange(12) % 2
    images = torch.randn(12, 4, 4, 3).permute(0, 3, 1, 2)  # channels last, as loaders give them
    schedule = TrainingSchedule(
        epochs=2, steps_per_epoch=4, batch_size=6, learning_rate=0.01, weight_decay=0.5
    )
    list(train_network(network, images.__getitem__, labels, schedule, np.random.default_rng(0)))

    optimiser = torch.optim.AdamW(reference.parameters(), weight_decay=0.5)
    batches = sample_balanced_batches(labels, 6, np.random.default_rng(0))
    for step, indices in zip(range(8), batches, strict=False):
        optimiser.param_groups[0]["lr"] = schedule.compute_learning_rate(step)
        optimiser.zero_grad()
        F.cross_entropy(
            reference(images[indices]), torch.tensor(labels[indices]), label_smoothing=0.1
        ).backward()
        optimiser.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_batches_are_class_balanced():
    labels = np.array([0] * 100 + [1] * 5)
    assert labels[next(sample_balanced_batches(labels, 16, np.random.default_rng(0)))].sum() == 8
