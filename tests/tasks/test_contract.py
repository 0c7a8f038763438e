"""The contract of every task."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from fewsight.tasks import TASKS, MulticlassTask, MultilabelTask, OrdinalTask
from fewsight.tasks.calibration import SensitivityTarget
from fewsight.tasks.metrics import compute_kappa
from fewsight.tasks.task import Calibration
from tests.cases import make_case

NAMES = ["a", "b", "c"]
for_each_task = pytest.mark.parametrize(
    "task", [task_class(NAMES) for task_class in TASKS.values()], ids=TASKS
)


def create_cases(labels):
    return [
        make_case(n, c, str(n), findings={k: k == c for k in NAMES}) for n, c in enumerate(labels)
    ]


def sample_member_logits(labels, members, seed=0, bias=(0, 0, 0), margin=2):
    noise = np.random.default_rng(seed).normal(size=(members, len(labels), len(bias)))
    is_target = np.array(list(labels))[:, None] == NAMES[: len(bias)]
    return torch.tensor(margin * (is_target - 0.5) + noise + bias, dtype=torch.float32)


def fit_calibration(task, labels, target=None, **options):
    out_of_fold = [(range(len(labels)), sample_member_logits(labels, 1, **options)[0])]
    return task.calibrate_out_of_fold(
        out_of_fold,
        task.encode_targets(create_cases(labels)),
        list(map(str, range(len(labels)))),
        target,
    )


def predict_labels(task, logits, calibration):
    return np.array(
        [task.format_label(label) for label in task.decide_cases(logits, calibration).label.numpy()]
    )


@for_each_task
@given(seed=st.integers(0, 99), members=st.integers(1, 6))
def test_prediction_is_independent_of_batch_and_member_order(task, seed, members):
    logits = sample_member_logits("abcabc", members, seed)
    calibration = fit_calibration(task, "abc" * 8)
    batched, single = (task.decide_cases(x, calibration) for x in (logits, logits.flip(0)[:, 4:5]))
    for batched_field, single_field in zip(batched, single, strict=True):
        torch.testing.assert_close(batched_field[4:5], single_field)


@for_each_task
def test_better_logits_have_lower_loss_and_higher_validation_score(task):
    targets = task.encode_targets(create_cases("abc" * 30))
    good, poor = (sample_member_logits("abc" * 30, 1, margin=margin)[0] for margin in (3, 0))
    assert task.compute_loss(good, torch.tensor(targets)) < task.compute_loss(
        poor, torch.tensor(targets)
    )
    assert (
        0
        <= task.compute_validation_score(poor, targets)
        < 0.6
        < 0.8
        < task.compute_validation_score(good, targets)
        <= 1
    )


@for_each_task
def test_calibration_corrects_member_class_bias(task):
    new = "abc" * 300
    options = {"bias": (3, -3, -3), "margin": 3}
    calibration = fit_calibration(task, "a" * 200 + "bc" * 20, **options)
    before, after = (
        predict_labels(task, sample_member_logits(new, 5, 9, **options), c)
        for c in (Calibration(), calibration)
    )
    assert (before == list(new)).mean() < 0.5 < 0.9 < (after == list(new)).mean()


@for_each_task
@pytest.mark.parametrize("logit_scale", [0.3, 3])
def test_calibrated_probabilities_match_frequencies_and_are_invertible(task, logit_scale):
    labels = "abc" * 1500
    out_of_fold = [(range(4500), logit_scale * sample_member_logits(labels, 1)[0])]
    fitted = task.calibrate_out_of_fold(
        out_of_fold, task.encode_targets(create_cases(labels)), list(map(str, range(4500))), None
    )
    logits = logit_scale * sample_member_logits(labels, 1, seed=1)
    probabilities = task.decide_cases(logits, fitted).probabilities.numpy()
    is_b = np.array(list(labels)) == "b"
    weights = np.where(
        is_b, 2 if isinstance(task, MultilabelTask) else 1, 1
    )  # positives and negatives have equal weight
    for low in (0.1, 0.4, 0.7):
        near = (low < probabilities[:, 1]) & (probabilities[:, 1] < low + 0.2)
        assert np.average(is_b[near], weights=weights[near]) == pytest.approx(low + 0.1, abs=0.07)
    plain = Calibration(
        offsets=fitted.offsets, findings=[Calibration(offsets=f.offsets) for f in fitted.findings]
    )
    assert task.undo_temperature(probabilities, fitted) == pytest.approx(
        task.decide_cases(logits, plain).probabilities.numpy(), abs=1e-3
    )


@for_each_task
@pytest.mark.parametrize("positive", ["c", "bc"])
def test_target_sensitivity_is_reached(task, positive):
    labels = np.array(list("abc" * 1000))
    calibration = fit_calibration(task, labels, SensitivityTarget(list(positive), 0.95), margin=1)
    predicted = predict_labels(task, sample_member_logits(labels, 1, 1, margin=1), calibration)
    positive_classes = (
        "c" if isinstance(task, MultilabelTask) else positive
    )  # findings each have the target
    detected = [
        bool(set(label) & set(positive_classes))
        for label in predicted[np.isin(labels, list(positive_classes))]
    ]
    assert np.mean(detected) == pytest.approx(0.95, abs=0.025)


@for_each_task
def test_out_of_fold_row_uses_only_members_that_held_it_out(task):
    member_logits = [18 * torch.eye(3)[[k] * 2] - 9 for k in (0, 1, 1)]
    out_of_fold = list(zip([[5, 2], [2, 0], [0, 2]], member_logits, strict=True))
    rows, decision = task.decide_out_of_fold(out_of_fold, Calibration())
    assert rows == [0, 2, 5]
    assert decision.votes.tolist() == [[0, 2, 0], [1, 2, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("members", "label"),
    [([[0.51, 0.49], [0.51, 0.49], [0.01, 0.99]], 0), ([[0.6, 0.4], [0.1, 0.9]], 1)],
)
def test_votes_outrank_confidence_except_in_ties(members, label):
    logits = torch.tensor(members).log()[:, None]
    assert MulticlassTask(["a", "b"]).decide_cases(logits, Calibration()).label.item() == label


def test_ordinal_loss_and_decision_use_grade_order():
    task = OrdinalTask(NAMES)
    targets = torch.tensor([0])
    near, far = (torch.tensor([row]).log() for row in ([0.3, 0.6, 0.1], [0.3, 0.1, 0.6]))
    assert task.compute_loss(near, targets) < task.compute_loss(far, targets)
    assert predict_labels(task, torch.tensor([[[0.42, 0.18, 0.4]]]).log(), Calibration()) == ["b"]


def test_ordinal_scale_lets_uncertain_model_predict_extreme_grades():
    task = OrdinalTask(NAMES)
    labels = "abc" * 5  # too few for a temperature
    low_confidence_logits = 0.1 * sample_member_logits(labels, 1, margin=6)
    fitted = task.calibrate_out_of_fold(
        [(range(15), low_confidence_logits[0])],
        task.encode_targets(create_cases(labels)),
        range(15),
        None,
    )
    assert set(predict_labels(task, low_confidence_logits, Calibration())) == {"b"}
    assert "".join(predict_labels(task, low_confidence_logits, fitted)) == labels


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_kappa_matches_scikit_learn_with_missing_grade(pairs):
    actual, predictions = np.transpose([*pairs, (0, 4)])
    expected = cohen_kappa_score(actual, predictions, labels=range(5), weights="quadratic")
    assert compute_kappa(actual, predictions) == pytest.approx(expected)


def test_unknown_finding_has_zero_gradient():
    task = MultilabelTask(["a", "b"])
    logits = torch.ones(2, 2, requires_grad=True)
    targets = task.encode_targets(
        [make_case(0, "a", "0", findings={"a": True}), make_case(1, "", "1", findings={"b": False})]
    )
    task.compute_loss(logits, torch.tensor(targets)).backward()
    assert (logits.grad != 0).tolist() == [[True, False], [False, True]]
