"""Measure how many labels active learning saves, with the true labels as the annotator.

The unlabelled pool is a dataset's development patients, and the labelling page's proxy model is
scored on its test patients. Budgets count training labels: the page requests a third more, for
testing.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

from fewsight.config.fit import FitParams
from fewsight.labelling.acquisition import select_queries
from fewsight.labelling.learner import ProxyModel
from fewsight.labelling.score import compute_running_score
from fewsight.tasks.metrics import compute_balanced_accuracy
from pipelines import datasets
from pipelines.running import CACHE_DIRECTORY, format_markdown_table

BUDGETS = (12, 20, 32, 40, 60, 100)
QUERY_BATCH_SIZE = 4  # labels between two rankings
HELD_OUT_PATIENT_COUNT = 50
COVERAGE_REPEATS = 20  # samples of held-out patients per model
POOL_FRACTION = 0.75  # of the development patients, as if the rest were held out
BINARY_TASKS = {  # (positive classes, negative classes)
    "kermany": (["DME"], ["NORMAL"]),
    "octdl": (["erm"], ["no"]),
    "idrid": (["2", "3", "4"], ["0", "1"]),
}


def simulate_acquisition(learner, cases, budget):
    """Return `budget` cases, in the order in which the labelling page would query them."""
    embeddings = learner.embed_cases(cases)
    order = []
    while len(order) < budget:
        labelled = [cases[k] for k in order]
        is_pending = ~np.isin(np.arange(len(cases)), order)
        pool = [
            replace(c, label="") if new else c for c, new in zip(cases, is_pending, strict=True)
        ]
        predictions = learner.fit_predict(labelled, pool)
        order += select_queries(
            learner.task, pool, is_pending, embeddings, predictions, QUERY_BATCH_SIZE
        )
    return [cases[k] for k in order[:budget]]


def sample_pool(dataset, seed, tuning):
    """Return the shuffled pool, and the cases on which to score the model."""
    rng = np.random.default_rng(seed)
    groups = sorted({case.group for case in dataset.train})
    pool_groups = set(rng.permutation(groups)[: round(POOL_FRACTION * len(groups))])
    cases = [case for case in dataset.train if case.group in pool_groups]
    scored = (
        [case for case in dataset.train if case.group not in pool_groups]
        if tuning
        else dataset.test
    )
    return [cases[k] for k in rng.permutation(len(cases))], scored


def measure_coverage(task, scored, predictions, labels, rng):
    """Return how often the running score's interval contains the score on all of `scored`."""
    true_score = compute_balanced_accuracy(task.encode_targets(scored), predictions)
    groups = np.array([case.group for case in scored])
    patients = np.unique(groups)
    hits = []
    for _ in range(COVERAGE_REPEATS):
        held_out = [
            (replace(scored[k], group=str(number)), predictions[k])
            for number, group in enumerate(rng.choice(patients, HELD_OUT_PATIENT_COUNT))
            for k in np.flatnonzero(groups == group)
        ]
        tested, tested_predictions = zip(
            *(held_out[k] for k in rng.permutation(len(held_out))[:labels]), strict=True
        )
        score = compute_running_score(task, tested, np.array(tested_predictions))
        hits.append(score["low"] <= true_score <= score["high"])
    return np.mean(hits)


def measure_learning_curves(name, seed, tuning):
    """Return the scores of random and active acquisition, and the latter's interval coverage."""
    dataset = datasets.split_dataset(name)
    learner = ProxyModel(dataset, FitParams(), CACHE_DIRECTORY)
    cases, scored = sample_pool(dataset, seed, tuning)

    def predict_labels(labelled):
        if fitted := learner.fit(labelled, calibrated=True):
            return fitted.predict_cases(scored).label.numpy()
        return dataset.encode_labels(labelled[:1] * len(scored))

    orders = (cases, simulate_acquisition(learner, cases, max(BUDGETS)))
    rng = np.random.default_rng(seed)
    predictions = [
        {budget: predict_labels(order[:budget]) for budget in BUDGETS} for order in orders
    ]
    scores = [
        [compute_balanced_accuracy(dataset.encode_labels(scored), values[n]) for n in BUDGETS]
        for values in predictions
    ]
    hits = [measure_coverage(dataset.task, scored, predictions[1][n], n // 3, rng) for n in BUDGETS]
    return 100 * np.array([*scores, hits])


def count_positives_found(name, seed):
    """Count the positives that 40 labels find in a pool with 5% prevalence.

    Returns the expected count with random acquisition, the count with active learning, and the
    total in the pool.
    """
    dataset = datasets.load_binary_dataset(name, *BINARY_TASKS[name])
    rng = np.random.default_rng(seed)
    healthy, positive = (
        [c for c in dataset.train if c.label == label] for label in ("healthy", "ill")
    )
    cases = healthy + list(rng.choice(positive, round(len(healthy) / 19), replace=False))
    cases = [cases[k] for k in rng.permutation(len(cases))]
    queried = simulate_acquisition(ProxyModel(dataset, FitParams(), CACHE_DIRECTORY), cases, 40)
    count = len(cases) - len(healthy)
    return 40 * count / len(cases), sum(case.label == "ill" for case in queried), count


def count_labels_to_match(random_scores, active_scores):
    """Return the label count at which `active_scores` first reaches the last random score."""
    budgets = np.arange(BUDGETS[0], BUDGETS[-1] + 1)
    reached = np.interp(budgets, BUDGETS, active_scores) >= random_scores[-1]
    return int(budgets[reached.argmax()]) if reached.any() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tuning", action="store_true", help="score on development patients")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    runs = {
        name: np.array([measure_learning_curves(name, s, arguments.tuning) for s in seeds])
        for name in BINARY_TASKS
    }
    runs["all"] = np.concatenate(list(runs.values()))
    rows = [
        [name, strategy, *values.mean(0)[k].round(1)]
        for name, values in runs.items()
        for k, strategy in enumerate(("random", "chosen"))
    ]
    print(format_markdown_table(["Set", "Picks", *BUDGETS], rows), flush=True)
    differences = runs["all"][:, 1] - runs["all"][:, 0]
    rare = {
        name: np.mean([count_positives_found(name, seed) for seed in seeds], 0).round(1)
        for name in BINARY_TASKS
    }
    total = np.sum(list(rare.values()), 0)
    summary = {
        "labels_to_match_100_random": {
            name: count_labels_to_match(*values.mean(0)[:2]) for name, values in runs.items()
        },
        "interval_covers": {
            name: values.mean(0)[2].round(1).tolist() for name, values in runs.items()
        },
        "lead": differences.mean(0).round(1).tolist(),
        "its_standard_error": (differences.std(0, ddof=1) / len(differences) ** 0.5)
        .round(1)
        .tolist(),
        "found_by_chance_and_chosen_and_present": {
            k: values.tolist() for k, values in rare.items()
        },
        "times_as_many_found": round(total[1] / total[0], 2),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
