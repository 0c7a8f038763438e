"""A synthetic OCT study that is small enough to run many times."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch
from urllib.request import urlopen

from ruamel.yaml import YAML

from fewsight.cli import main
from fewsight.data import phantoms
from fewsight.files import create_temporary_directory
from tests.processes import ForkedProcess, can_fork, kill_session

TIMEOUT_SECONDS = 600
PATIENT_PATTERN = r"-(p\d+)-"
TOKENS_PARAMS = {"size": 56, "epochs": 6, "hidden": 16, "space": {"block": [1, 2]}}
META_PARAMS = {"epochs": 3, "steps": 2, "shots": 2, "queries": 1}
STAGES = ["catalog", "split", "embed", "meta_train", "search", "select", "export"]
STAGES += ["folds", "shortcuts", "evaluate"]


def write_synthetic_images(directory):
    return shutil.copytree(_render_synthetic_images(), directory, dirs_exist_ok=True)


@cache
def _render_synthetic_images():
    phantoms.write_set(directory := create_temporary_directory(), "oct", 0, 6, 3)
    return directory


def init_project(project, *options, design="holdout"):
    def add_to_dvc(directory, data_path):  # tests/commands/test_init.py starts a new interpreter
        run_process(directory, "dvc", "add", data_path.as_posix())

    arguments = ["init", str(project), "--patient-pattern", PATIENT_PATTERN, *map(str, options)]
    with patch("fewsight.project.creation.add_to_dvc", add_to_dvc):
        assert main(arguments) == 0
    search = {"trials": 4, "folds": 2}
    set_params(
        project, tokens=TOKENS_PARAMS, meta=META_PARAMS, search=search, split={"design": design}
    )
    return project


def copy_empty_store(project):
    """Give `project` a new MLflow database without running the schema migrations again."""
    shutil.copy(_create_empty_store(), project / "mlflow.db")


@cache
def _create_empty_store():
    from fewsight.tracking.schema import prepare_project_database

    with chdir(directory := create_temporary_directory()):
        prepare_project_database(directory / "mlflow.db")
    return directory / "mlflow.db"


def set_params(project, **sections):
    yaml = YAML()
    params = yaml.load(project / "params.yaml")
    for name, values in sections.items():
        params[name].update(values)
    yaml.dump(params, project / "params.yaml")


def build_environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | variables


def run_process(project, *command, expect_failure=False, env=None, preexec_fn=None):
    command = list(map(str, command))
    environment = build_environment(**env or {})
    if can_fork(command, env or {}):
        with NamedTemporaryFile("r", encoding="utf-8") as output_file:
            process = ForkedProcess(command, project, environment, output_file.name, preexec_fn)
            try:
                status = process.wait(TIMEOUT_SECONDS)
            finally:
                kill_session(process)
            output = output_file.read()
    else:
        completed = subprocess.run(
            command,
            cwd=project,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
            preexec_fn=preexec_fn,
        )
        status = completed.returncode
        output = completed.stdout
    assert bool(status) == expect_failure, output
    assert "Traceback" not in output, output
    return output


def parse_executed_stages(output):
    return re.findall(r"Running stage '([\w-]+)", output)


def run_stages(*names):
    """Run stages in this process, on the study `eyes` in the working directory."""
    for name in names or STAGES:
        assert main(["stage", name, "eyes"]) == 0


def run_pipeline(project, last_stage="report"):
    """Run dvc.yaml's stages up to `last_stage` in this process, and commit them to DVC."""
    stages = YAML(typ="safe").load(project / "dvc.yaml")["stages"]
    names = list(stages)[list(stages).index("catalog") : list(stages).index(last_stage) + 1]
    with chdir(project):
        assert main(["stage", "inputs"]) == 0
        run_stages(*(stages[name]["do"]["cmd"].split()[2] for name in names))
    run_process(project, "dvc", "commit", "--force", "inputs", *(f"{name}@eyes" for name in names))


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_json_file(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_server_healthy(port):
    with suppress(OSError):
        return urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while True:
        start_cpu_seconds = time.thread_time()
        if condition():
            return
        assert time.monotonic() < deadline, (
            f"condition was still false after {timeout_seconds} seconds"
        )
        # A costly condition is polled less often, which leaves the CPU to the awaited work.
        time.sleep(min(0.02 + 30 * (time.thread_time() - start_cpu_seconds), 0.25))


@contextmanager
def run_in_background(directory, *command, env=None):
    """Start `command`, and kill it and all its children when the context exits."""
    command = list(map(str, command))
    environment = build_environment(**env or {})
    if can_fork(command, env or {}):
        process = ForkedProcess(command, directory, environment)
    else:
        process = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        kill_session(process)


@contextmanager
def run_mlflow_server(directory, command="server", port=None):
    if not (directory / "mlflow.db").exists():
        copy_empty_store(directory)
    port = port or find_free_port()
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with run_in_background(directory, "mlflow", command, "--port", port, "--workers", 1, env=env):
        wait_until(lambda: is_server_healthy(port))
        yield f"http://127.0.0.1:{port}"
