"""Test whether a MAML++ initialisation improves token heads, on development patients only."""

from pathlib import Path

import numpy as np

from fewsight.config.recipes import ComputeParams, RecipeParams
from fewsight.config.schema import Section
from fewsight.files import write_text
from fewsight.tasks.metrics import compute_balanced_accuracy
from fewsight.training.fixed_hyperparameters import fit_members
from fewsight.training.initialisation import learn_initialisation
from fewsight.training.recipe import Recipe
from pipelines import datasets
from pipelines.running import (
    CACHE_DIRECTORY,
    dispatch_stage,
    format_markdown_table,
    format_paired_difference,
    predict_majority_vote,
    read_params,
)

PIPELINE_DIRECTORY = Path(__file__).parent


class Pair(Section):
    source: str
    target: str


class Params(Section):
    pairs: list[Pair]
    shots: list[int]
    draws: int
    recipe: RecipeParams


def compare_initialisations():
    """Score each source and target pair at each shot count, and write the table."""
    params = read_params(Params, PIPELINE_DIRECTORY, "compare")
    rows = []
    for pair in params.pairs:
        recipe = Recipe(
            params.recipe,
            ComputeParams(),
            CACHE_DIRECTORY,
            0,
            datasets.load_dataset(pair.target).kind,
        )
        weights = learn_initialisation(
            recipe, datasets.split_dataset(pair.source).labelled, seed=0
        )[0].weights
        for shots in params.shots:
            runs = [
                [*_score_arms(recipe, weights, pair.target, shots, draw)]
                for draw in range(params.draws)
            ]
            random, inner, both = np.array(runs).T
            means = [f"{100 * arm.mean():.1f}" for arm in (random, inner, both)]
            rows.append(
                [
                    f"{pair.source} → {pair.target}",
                    shots,
                    *means,
                    format_paired_difference(both - random),
                ]
            )
            print(*rows[-1], flush=True)
    header = ["Source → target", "Shots", "Random start", "MAML++, inner steps only"]
    table = format_markdown_table([*header, "MAML++ start", "MAML++ start less random"], rows)
    write_text(PIPELINE_DIRECTORY / "results" / "table.md", table)


def _score_arms(recipe, weights, target, shots, draw):
    dataset, others = datasets.create_tuning_split(
        target, labels_per_class=max(shots, 3), draw=draw
    )
    by_class = ([case for case in dataset.labelled if case.label == c] for c in dataset.classes)
    support = [case for cases in by_class for case in cases[:shots]]
    for initial_weights, inner_steps in (({}, False), (weights, True), (weights, False)):
        members = fit_members(recipe, dataset.task, support, initial_weights, inner_steps, draw)
        predicted = predict_majority_vote(
            dataset.task, recipe.predict_member_logits(members, others)
        )
        yield compute_balanced_accuracy(dataset.encode_labels(others), predicted)


if __name__ == "__main__":
    dispatch_stage({"compare": compare_initialisations})
