"""Training with fixed hyperparameters, for sets too small to hold out validation images."""

import math
from collections.abc import Sequence

import numpy as np

from fewsight.config.recipes import Dimension, Hyperparameters, Range
from fewsight.dataset.case import Case
from fewsight.learners import adaptation
from fewsight.tasks import Task
from fewsight.training.recipe import Member, Recipe, Weights


def fit_members(
    recipe: Recipe,
    task: Task,
    cases: Sequence[Case],
    initialisation: Weights,
    inner_steps: bool,
    seed: int = 0,
) -> list[Member]:
    """Train one member per network variant, at the midpoint of the search space.

    With `inner_steps`, the initialisation takes only the steps that it was meta-trained for.
    """
    architecture = recipe.architecture
    num_classes = len(task.classes)
    labels = task.encode_targets(cases)
    architecture.cache_inputs(cases, training=True)
    midpoints = {name: _get_midpoint(dimension) for name, dimension in recipe.space.items()}

    def fit_variant(variant: Hyperparameters) -> Member:
        hyperparameters = midpoints | variant
        if inner_steps:
            initial_network = architecture.initialize_network(
                num_classes, hyperparameters, cases, seed
            )
            learner = recipe.create_meta_learner(
                initial_network, recipe.select_initial_state(variant, initialisation)
            )
            indices = np.arange(len(labels))
            load = architecture.create_loader(cases, hyperparameters)
            return adaptation.adapt(
                learner, indices, labels, load, classes=num_classes
            ), hyperparameters
        *_, (_, network) = recipe.train_member(hyperparameters, task, cases, seed, initialisation)
        return network.eval(), hyperparameters

    return list(recipe.map_jobs(fit_variant, architecture.list_variants()))


def _get_midpoint(dimension: Dimension) -> object:
    if not isinstance(dimension, Range):
        return dimension[(len(dimension) - 1) // 2]
    low = dimension.low
    high = dimension.high
    return math.sqrt(low * high) if dimension.log else (low + high) / 2
