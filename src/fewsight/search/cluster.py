"""Running jobs as Ray tasks. Every node must mount the project directory at the same path."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fewsight.errors import FewsightError
from fewsight.workspace import ROOT_VARIABLE, get_project_root

MAX_RETRIES = 5  # for a job whose worker or node failed


def map_on_ray[T, R](function: Callable[[T], R], jobs: Sequence[T], device: str) -> Iterator[R]:
    """Apply `function` to each job on a Ray cluster, and yield the results in completion order.

    The cluster is the one that RAY_ADDRESS names, or else the one that runs on this machine.

    Args:
        function: A picklable function of one job.
        jobs: The function's arguments.
        device: Unless it is "cpu", each task takes one GPU if the cluster has any.
    """
    try:
        import ray
    except ModuleNotFoundError:
        raise FewsightError('compute.executor is "ray": install the `ray` extra.') from None
    try:  # "auto" joins a cluster and never starts one
        ray.init(
            os.environ.get("RAY_ADDRESS", "auto"), ignore_reinit_error=True, logging_level="ERROR"
        )
    except ConnectionError:
        raise FewsightError(
            "No Ray cluster is reachable. Start one, set RAY_ADDRESS, and copy its "
            "~/.ray/auth_token to this machine."
        ) from None
    gpu_count = int(device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0)
    task = ray.remote(num_cpus=1, num_gpus=gpu_count, max_retries=MAX_RETRIES)(_run_in_project)
    function_ref = ray.put(ray.cloudpickle.dumps(function))
    pending_refs = [task.remote(function_ref, job, Path.cwd(), get_project_root()) for job in jobs]
    while pending_refs:
        (finished_ref,), pending_refs = ray.wait(pending_refs)
        try:
            yield ray.get(finished_ref)
        except ray.exceptions.RayError as error:
            raise FewsightError(
                f"A job failed on the cluster: {getattr(error, 'cause', error)}\n"
                "Finished jobs are kept; `dvc repro` resumes from them."
            ) from None


def _run_in_project(
    serialized_function: bytes, job: object, working_directory: Path, workspace_root: Path
) -> Any:
    if not working_directory.is_dir():
        raise FewsightError(
            f"This node cannot access {working_directory}. Mount the project on every node."
        )
    os.chdir(working_directory)
    os.environ[ROOT_VARIABLE] = str(workspace_root)
    torch.set_num_threads(1)
    # Deserializing a recipe reads its local weights, whose path can be relative to the project.
    return pickle.loads(serialized_function)(job)
