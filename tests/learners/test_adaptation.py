import weakref
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from fewsight.learners.adaptation import adapt, evaluate, get_initial_weights
from fewsight.learners.episodes import Episode, EpisodeSampler
from fewsight.learners.maml import Maml
from fewsight.learners.maml_settings import MAML, MAML_PLUS_PLUS
from fewsight.learners.meta_training import meta_train
from fewsight.models.conv4 import Conv4
from fewsight.models.head import TokenHead

LABELS = np.array([2, 0, 1, 0, 0, 0, 1, 2, 0, 0, 1, 0])
INDICES = np.arange(len(LABELS))
GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.rand(12, 1, 32, 32, generator=GENERATOR)
TOKENS = torch.randn(12, 256, 8, generator=GENERATOR)
SETTINGS = replace(MAML_PLUS_PLUS, steps=2, inner_rate=0.1, outer_rate=0.01, epochs=2, tasks=1)


def build_conv4(classes=2):
    torch.manual_seed(0)
    return Conv4(classes, 1, 32, filters=4)


def build_token_head(classes=2):
    torch.manual_seed(0)
    return TokenHead(embed_dim=8, num_classes=classes)


def train_learner(network, inputs):
    learner = Maml(network, SETTINGS)
    list(meta_train(learner, EpisodeSampler(LABELS, INDICES, ways=2), inputs.__getitem__))
    return learner


@pytest.mark.slow
def test_chunked_adaptation_matches_sgd_on_class_balanced_loss():
    learner = Maml(build_token_head(), replace(MAML, inner_rate=0.5))
    sizes = []

    def load(indices):
        sizes.append(len(indices))
        return TOKENS[indices]

    adapted = adapt(learner, INDICES, LABELS, load, classes=3, chunk_size=5)
    expected = build_token_head(3).eval()
    expected.load_state_dict(get_initial_weights(learner, 3))
    optimiser = torch.optim.SGD(expected.parameters(), lr=0.5)
    for _ in range(5):
        optimiser.zero_grad()
        losses = F.cross_entropy(expected(TOKENS), torch.tensor(LABELS), reduction="none")
        (sum(losses[label == LABELS].mean() for label in range(3)) / 3).backward()
        optimiser.step()
    torch.testing.assert_close(adapted(TOKENS), expected(TOKENS))
    assert max(sizes) <= 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("network", "inputs"), [(build_conv4, IMAGES), (build_token_head, TOKENS)])
@pytest.mark.slow
def test_adapted_classifier_is_batch_independent_and_exports(network, inputs, tmp_path):
    learner = train_learner(network(), inputs)
    before = learner.state_dict()
    adapted = adapt(learner, INDICES, LABELS, inputs.__getitem__, classes=3)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    batch_logits = adapted(inputs)
    torch.testing.assert_close(torch.cat([adapted(image[None]) for image in inputs]), batch_logits)
    path = tmp_path / "model.onnx"
    axes = {"x": {0: "batch"}}
    torch.onnx.export(adapted, inputs[:2], path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": inputs.numpy()})[0], batch_logits, atol=1e-4)


@pytest.mark.slow
def test_frozen_classifier_loss_matches_meta_training_loss():
    learner = train_learner(build_conv4(), IMAGES)
    rows = INDICES.reshape(2, 6)
    learner.settings = replace(SETTINGS, multi_step_loss=False)
    episode = Episode(classes=np.arange(2), support=rows, query=rows)
    meta_loss = learner.compute_meta_gradients([episode], IMAGES.__getitem__, epoch=0).loss
    adapted = adapt(learner, INDICES, INDICES // 6, IMAGES.__getitem__, classes=2)
    # Not exact: batch norm stores the unbiased variance.
    frozen_loss = F.cross_entropy(adapted(IMAGES), torch.tensor(INDICES // 6))
    assert frozen_loss.item() == pytest.approx(meta_loss.item(), rel=0.01)


@pytest.mark.slow
def test_running_statistics_come_from_last_step():
    learner = train_learner(build_conv4(), IMAGES)
    adapted = adapt(learner, INDICES, LABELS, IMAGES.__getitem__, classes=3, statistics="running")
    assert torch.equal(adapted.norms[2].running_var, learner.statistics["norms.2.running_var"][2])
    assert torch.equal(adapted.norms[2].weight, learner.affine["norms.2.weight"][1])


@pytest.mark.slow
def test_only_shared_head_supports_any_class_count():
    learner = train_learner(build_conv4(), IMAGES)
    network = build_conv4(5)
    network.load_state_dict(get_initial_weights(learner, 5))
    assert torch.equal(
        network.classifier.weight, learner.weights["classifier.weight"].expand(5, -1)
    )
    with pytest.raises(ValueError, match="for 2 classes, not 5"):
        get_initial_weights(Maml(build_conv4(), replace(MAML, head="per_class")), 5)


def test_adapt_rejects_query_statistics_and_empty_class():
    learner = Maml(build_conv4(), MAML)
    load = IMAGES.__getitem__
    with pytest.raises(ValueError, match='not "query"'):
        adapt(learner, INDICES, LABELS, load, classes=3, statistics="query")
    with pytest.raises(ValueError, match="every label from 0 to 3"):
        adapt(learner, INDICES, LABELS, load, classes=4)


def test_only_query_statistics_make_predictions_batch_dependent():
    learner = Maml(build_conv4(), replace(MAML, inner_rate=0.1))
    images = torch.cat([IMAGES, 50 * IMAGES])

    def predict_first_class(other_queries, statistics):
        query = np.array([[0, 1, 2, 3, 4, 5], other_queries])
        episode = Episode(classes=np.arange(2), support=INDICES.reshape(2, 6), query=query)
        score = evaluate(learner, [episode], images.__getitem__, classes=2, statistics=statistics)
        return score.confusion[0].tolist()

    assert predict_first_class(range(6, 12), "support") == predict_first_class(
        range(18, 24), "support"
    )
    assert predict_first_class(range(6, 12), "query") != predict_first_class(range(18, 24), "query")


def test_evaluation_releases_images_after_each_episode():
    loaded = []
    live_counts = []

    def load(indices):
        live_counts.append(sum(reference() is not None for reference in loaded))
        images = IMAGES[indices]
        loaded.append(weakref.ref(images.untyped_storage()))
        return images

    episodes = EpisodeSampler(LABELS, INDICES).sample_episodes(10)
    score = evaluate(Maml(build_conv4(), SETTINGS), episodes, load, classes=3)
    assert max(live_counts) <= 2
    assert score.confusion.sum(1).tolist() == [30, 30, 30]
    assert score.accuracy == pytest.approx(np.trace(score.confusion) / 90)


def create_grating_dataset(classes, generator):
    """Synthetic gratings: a class is an angle and a spacing; phase and noise vary by image."""
    labels = np.arange(classes).repeat(12)
    angle, frequency = torch.rand(2, classes, 1, 1, generator=generator)[:, labels]
    rows, columns = torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij")
    along = rows * (torch.pi * angle).cos() + columns * (torch.pi * angle).sin()
    phase = 2 * torch.pi * torch.rand(len(labels), 1, 1, generator=generator)
    images = ((0.6 + 1.6 * frequency) * along + phase).sin()
    images += 0.5 * torch.randn(images.shape, generator=generator)
    return EpisodeSampler(labels, np.arange(len(labels))), images[:, None].__getitem__


@pytest.mark.parametrize("preset", [MAML, MAML_PLUS_PLUS], ids=["maml", "maml++"])
@pytest.mark.slow
def test_meta_training_improves_accuracy_on_unseen_classes(preset):
    generator = torch.manual_seed(0)
    settings = replace(preset, steps=2, inner_rate=0.05, outer_rate=0.02, epochs=70, tasks=1)
    learner = Maml(Conv4(4, 1, 16, filters=16), settings)
    source = create_grating_dataset(40, generator)
    unseen, load = create_grating_dataset(20, generator)
    episodes = list(unseen.sample_episodes(25))
    before = evaluate(learner, episodes, load, classes=20).accuracy
    list(meta_train(learner, *source))
    after = evaluate(learner, episodes, load, classes=20).accuracy
    print(f"random initialisation {before:.3f}, meta-trained {after:.3f}")
    assert after > max(0.65, before + 0.25)
