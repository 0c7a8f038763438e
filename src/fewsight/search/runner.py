"""Running the trials of one or more searches. The same function trains them locally or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fewsight.console import track_progress
from fewsight.search.search import Search
from fewsight.search.trials import Trial
from fewsight.training.recipe import PseudoLabels

Job = tuple[int, Trial, PseudoLabels]  # the int is the index of the trial's search
TrialCallback = Callable[[Trial], object]


def run_searches(
    searches: Sequence[Search], on_trial: TrialCallback | None = None, title: str = "Trials"
) -> None:
    """Train every trial that is not already stored in its search's trial directory.

    Args:
        searches: Searches that share one recipe.
        on_trial: Called with each finished trial, including resumed ones.
        title: The progress bar's label.
    """
    trial_count = sum(search.params.search.trials for search in searches)
    for trial in track_progress(_iter_finished_trials(searches), title, trial_count):
        if on_trial:
            on_trial(trial)


def _iter_finished_trials(searches: Sequence[Search]) -> Iterator[Trial]:
    finished = [search.resume_trials() for search in searches]
    yield from (trial for trials in finished for trial in trials)
    pseudo_labels_by_fold: dict[tuple[int, tuple[int, ...]], PseudoLabels] = {}
    while pending := [
        (search_index, trial)
        for search_index, search in enumerate(searches)
        for trial in search.sample_next_trials(finished[search_index])
    ]:
        for search_index in dict(pending):
            searches[search_index].prepare_features()
        jobs: list[Job] = []
        for search_index, trial in pending:
            if (fold := (search_index, tuple(trial.validation))) not in pseudo_labels_by_fold:
                pseudo_labels_by_fold[fold] = searches[search_index].predict_pseudo_labels(
                    trial.validation
                )
            jobs.append((search_index, trial, pseudo_labels_by_fold[fold]))
        for search_index, trial in _execute_jobs(searches, jobs):
            finished[search_index].append(trial)
            yield trial


def _execute_jobs(searches: Sequence[Search], jobs: Sequence[Job]) -> Iterator[tuple[int, Trial]]:
    compute = searches[0].params.compute
    if compute.executor == "local":
        return searches[0].recipe.map_jobs(partial(_train_job, searches), jobs)
    from fewsight.search.cluster import map_on_ray

    return map_on_ray(partial(_train_job_on_node, searches), jobs, compute.device)


def _train_job(searches: Sequence[Search], job: Job) -> tuple[int, Trial]:
    search_index, trial, pseudo_labels = job
    return search_index, searches[search_index].train_trial(trial, pseudo_labels)


def _train_job_on_node(searches: Sequence[Search], job: Job) -> tuple[int, Trial]:
    searches[job[0]].prepare_features()  # the node's precision may differ from the driver's
    return _train_job(searches, job)
