"""The stages of the pipeline that reruns Rashidisabet et al.

The paper is "Generalizable AI-based glaucoma prediction via a stable model selection method". The
pipeline trains once, stores every epoch's predictions, and selects checkpoints on validation sets
of each size.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from fewsight.config.recipes import RecipeParams
from fewsight.config.schema import Section
from fewsight.errors import FewsightError
from fewsight.files import write_text
from fewsight.learners.parallel import map_in_threads
from fewsight.search.selection_rules import SELECTION_RULES, find_best_window
from pipelines import datasets
from pipelines.paper_b.rules import compute_curves, sample_validation, score_rules
from pipelines.running import (
    dispatch_stage,
    fit_in_temporary_directory,
    format_markdown_table,
    read_params,
)

PIPELINE_DIRECTORY = Path(__file__).parent


class Params(Section):
    sets: list[str]
    training_per_class: int
    sizes: list[int]
    repeats: int
    draws: int
    trials: int
    window: int
    recipe: RecipeParams


def train_trials(name):
    """Run each repeat's search on one dataset, and store every epoch's predictions."""
    params = read_params(Params, PIPELINE_DIRECTORY, "train")
    arrays = {}
    min_class_count = min(
        Counter(case.label for case in datasets.split_dataset(name).labelled).values()
    )
    if (pool := min_class_count - params.training_per_class) < min(params.sizes):
        raise FewsightError(
            f"{name} has {min_class_count} images of its rarest class: too few for these sizes."
        )
    for repeat in range(params.repeats):
        dataset = datasets.split_dataset(
            name, labels_per_class=min_class_count, validation_per_class=pool, draw=repeat
        )
        validation = dataset.validation
        test = dataset.test
        # A trial stores each epoch's predictions for the images that it does not train on. Test
        # images are appended only for that purpose: the trials' own curves are never read.
        dataset = replace(dataset, validation=validation + test)
        with fit_in_temporary_directory(
            dataset, params.recipe, repeat, keep_all_epochs=True, trials=params.trials
        ) as (_, search):
            trials = [trial for trial in search.trials.values() if not trial.failure]
            stored = torch.stack([search.load_validation_logits(trial.number) for trial in trials])
            stored = dataset.task.compute_probabilities(stored).numpy()
            arrays |= {
                f"{repeat}/validation": stored[:, :, : len(validation)],
                f"{repeat}/labels": dataset.encode_labels(validation),
                f"{repeat}/test": stored[:, :, len(validation) :],
                f"{repeat}/averaged": _predict_with_averaged_weights(
                    search, trials, test, params.window
                ),
                f"{repeat}/truth": dataset.encode_labels(test),
            }
    (PIPELINE_DIRECTORY / "results" / name).mkdir(parents=True, exist_ok=True)
    np.savez(PIPELINE_DIRECTORY / "results" / name / "predictions.npz", **arrays)


def _predict_with_averaged_weights(search, trials, test, width):
    """Return test probabilities for each window's mean weights, if every epoch was kept."""
    if not search.recipe.architecture.is_lightweight:
        return np.empty(0)

    def predict_windows(trial):
        epochs = [search.load_weights((trial.number, e)) for e in range(len(trial.accuracy))]
        for start in range(max(1, len(epochs) - width + 1)):
            window = epochs[start : start + width]
            mean = {
                key: torch.stack([weights[key] for weights in window]).mean(0) for key in window[0]
            }
            network = search.recipe.load_member(len(search.dataset.classes), trial.settings, mean)
            logits = search.recipe.predict_logits(network, trial.settings, test)
            yield search.dataset.task.compute_probabilities(logits).numpy()

    return np.array(list(map_in_threads(lambda trial: list(predict_windows(trial)), trials)))


def write_table(name):
    """Score every selection rule at each validation size, and write the table and plot."""
    params = read_params(Params, PIPELINE_DIRECTORY, "table")
    directory = PIPELINE_DIRECTORY / "results" / name
    saved = dict(np.load(directory / "predictions.npz"))
    rng = np.random.default_rng(0)
    pool = min(np.bincount(saved[f"{r}/labels"]).min() for r in range(params.repeats))
    sizes = [size for size in params.sizes if size <= pool]
    scores = defaultdict(lambda: defaultdict(list))
    for repeat in range(params.repeats):
        keys = ("validation", "labels", "test", "averaged", "truth")
        validation, labels, *tested = (saved[f"{repeat}/{key}"] for key in keys)
        for size in sizes * params.draws:
            rows = sample_validation(labels, size, rng)
            by_rule = score_rules(validation[:, :, rows], labels[rows], *tested, params.window)
            for rule, pair in by_rule.items():
                scores[rule][size].append(pair)
    cell = "{:.1f} ({:.1f})".format
    rows = [[r, *(cell(*100 * np.mean(by[s], 0)) for s in sizes)] for r, by in scores.items()]
    text = (
        f"# Rashidisabet et al. on {name}\n\n"
        "Test balanced accuracy (AUC), %, by validation images per class. "
        f"Mean of {params.repeats} searches with {params.draws} validation draws each, from a "
        f"pool of {pool} per class.\n\n" + format_markdown_table(["Rule", *sizes], rows)
    )
    write_text(directory / "table.md", text)
    print(text)
    size = sizes[len(sizes) // 2]
    rows = sample_validation(saved["0/labels"], size, rng)
    curves = compute_curves(saved["0/validation"][:, :, rows], saved["0/labels"][rows])
    _plot_curve(curves, params.window, f"{name}, {size} validation images per class", directory)


def _plot_curve(curves, width, title, directory):
    """Plot the trial on which the window and best-epoch rules differ most."""
    curve = max(
        curves.values(),
        key=lambda c: abs(
            SELECTION_RULES["window"](c, width) - SELECTION_RULES["first_best"](c, 1)
        ),
    )
    window = find_best_window(curve.accuracy, width)
    figure = Figure(figsize=(6, 3.2), layout="tight")
    axes = figure.subplots()
    axes.plot(curve.accuracy, ".-", color="0.35")
    axes.axvspan(window[0] - 0.4, window[-1] + 0.4, alpha=0.15, label="best window")
    for rule, label, style in (
        ("first_best", "best epoch", "C1s"),
        ("window", "window rule", "C0o"),
    ):
        epoch = SELECTION_RULES[rule](curve, width)
        axes.plot(epoch, curve.accuracy[epoch], style, markersize=9, label=label)
    axes.set(xlabel="epoch", ylabel="validation accuracy", title=title)
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower right")
    figure.savefig(directory / "figure.png", dpi=110)


if __name__ == "__main__":
    dispatch_stage({"train": train_trials, "table": write_table})
