import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.learners.episodes import EpisodeSampler

IMAGE_COUNTS = st.lists(st.lists(st.integers(1, 6), min_size=2, max_size=6), min_size=2, max_size=5)


@given(IMAGE_COUNTS, st.integers(2, 6), st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_episodes_have_full_shape_and_disjoint_patients(image_counts, ways, shots, queries, seed):
    rows = [
        (f"class {c}", f"{c}/{p}")
        for c, counts in enumerate(image_counts)
        for p, count in enumerate(counts)
        for _ in range(count)
    ]
    labels, patients = np.random.default_rng(seed).permutation(rows).T
    sampler = EpisodeSampler(labels, patients, ways=ways, shots=shots, queries=queries, seed=seed)
    ways = min(ways, len(image_counts))
    for episode in sampler.sample_episodes(3):
        assert (episode.support.shape, episode.query.shape) == ((ways, shots), (ways, queries))
        assert len(set(episode.classes)) == ways
        for class_index, support, query in zip(
            episode.classes, episode.support, episode.query, strict=True
        ):
            assert {*labels[support], *labels[query]} == {f"class {class_index}"}
        assert not set(patients[episode.support].flat) & set(patients[episode.query].flat)


def test_patient_in_two_classes_stays_in_one_pool():
    labels = np.array([0, 0, 1, 1, 2, 2, 2, 2])
    patients = np.array(list("abcdabcd"))
    for episode in EpisodeSampler(labels, patients, shots=2, queries=2).sample_episodes(100):
        assert not set(patients[episode.support].flat) & set(patients[episode.query].flat)


def test_single_patient_class_has_disjoint_images():
    for episode in EpisodeSampler([0, 0, 0, 1, 1], list("aaabb")).sample_episodes(20):
        assert not set(episode.support.flat) & set(episode.query.flat)


def test_images_do_not_repeat_with_exactly_enough_patients():
    for episode in EpisodeSampler(np.arange(16) % 2, np.arange(16)).sample_episodes(20):
        assert sorted([*episode.support.flat, *episode.query.flat]) == list(range(16))


def test_fixed_pools_are_respected():
    index = np.arange(40)
    for episode in EpisodeSampler(index % 2, index, is_query=index >= 30).sample_episodes(20):
        assert episode.support.max() < 30 <= episode.query.min()


def test_seed_determines_episodes():
    def sample_supports(seed):
        sampler = EpisodeSampler(np.arange(90) % 6, np.arange(90), seed=seed)
        return [episode.support.tolist() for episode in sampler.sample_episodes(3)]

    assert sample_supports(1) == sample_supports(1) != sample_supports(2)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("aaaa", {}, "two classes"),
        ("aaab", {}, '"b" has one image'),
        ("aab", {}, "one entry for each image"),
        ("aabb", {"shots": 0}, "1 shot"),
        ("aabb", {"is_query": [True, False, True, True]}, '"b" needs images in both'),
    ],
)
def test_invalid_arguments_are_rejected_with_cause(labels, options, message):
    with pytest.raises(ValueError, match=message):
        EpisodeSampler(list(labels), range(4), **options)
