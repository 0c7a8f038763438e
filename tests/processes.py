"""Real DVC, MLflow and fewsight processes, forked from a server that has imported their libraries.

The imports take longer than most commands do on a tiny study. A command that changes an
environment variable which a library reads on import starts a new interpreter instead.
"""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from fewsight import cli
from fewsight.stage_worker import start_worker

PRELOADED_COMMANDS = {
    "fewsight evaluate",
    "fewsight label",
    "fewsight predict",
    "fewsight promote",
    "fewsight rollback",
    "fewsight serve",
    "fewsight stage",
    "fewsight upgrade",
    "fewsight versions",
    "mlflow models",
    "mlflow server",
    "mlflow ui",
}
RUNTIME_VARIABLES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION",
    "MLFLOW_TRACKING_URI",
    "RAY_ADDRESS",
}


def can_fork(command, variables):
    is_preloaded = command[0] == "dvc" or " ".join(command[:2]) in PRELOADED_COMMANDS
    return sys.platform == "linux" and is_preloaded and set(variables) <= RUNTIME_VARIABLES


class ForkedProcess:
    """A command in a new session, with the parts of `subprocess.Popen` that the tests use."""

    def __init__(self, command, directory, environment, output_path=None, preexec_fn=None):
        from fewsight.report.page import FORMATS  # conftest.py limits them for some tests

        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_command,
            args=(
                command,
                Path(directory).resolve(),
                environment,
                output_path,
                preexec_fn,
                FORMATS,
            ),
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"the process was still running after {timeout} seconds"
        return self.poll()

    def kill(self):
        self._process.kill()


def kill_session(process):
    """Kill a process that leads a session, and all its children."""
    process.kill()  # a forked process may not have created its session yet
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run_uvicorn(command, extra_env, **_):
    """Replace the `python -m uvicorn` subprocess of `mlflow server`, and never return."""
    from uvicorn.main import main as run_uvicorn

    assert command[1:3] == ["-m", "uvicorn"], command
    os.environ.update(extra_env)
    run_uvicorn(command[3:])


def _run_command(command, directory, environment, output_path, preexec_fn, figure_formats):
    from fewsight.report import page

    page.FORMATS = figure_formats
    if preexec_fn:
        preexec_fn()
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    if output_path:
        descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
    sys.argv = command
    if command[0] == "fewsight":
        sys.exit(cli.launch())
    if command[0] == "mlflow":
        from mlflow import server
        from mlflow.cli import cli as run_mlflow

        server._exec_cmd = _run_uvicorn
        sys.exit(run_mlflow(command[1:]))
    from dvc.cli import main as run_dvc

    if command[1] in ("repro", "exp"):
        start_worker(cli.main, os.getpid())
    sys.exit(run_dvc(command[1:]))
