"""The stages of one DVC run share a worker process, which ends with the run."""

import os
import re
import signal
import sys
from importlib.util import find_spec

import psutil
import pytest

from fewsight.files import write_json
from fewsight.stage_worker import TRAINING_MODULES, VALIDATION_MODULES
from tests import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the worker needs Linux"),
]

CLIENT_SCRIPT = """
import os, signal, sys, time
from pathlib import Path
from fewsight.stage_worker import run_in_worker

def run_command(argv):
    (action,) = argv
    stage = os.environ.get("DVC_STAGE")
    print("ran", stage, os.getpid(), Path.cwd().name, os.environ.get("SETTING"))
    print("experiment", os.environ.get("DVC_EXP_NAME"))
    if action == "raise":
        raise ValueError("a defect")
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "sleep":
        try:
            Path("pids").write_text(f"{sys.argv[2]} {os.getpid()}\\n")
            time.sleep(600)
        except KeyboardInterrupt:
            return 130
    return int(action)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv.append(str(os.getpid()))
raise SystemExit(run_in_worker(run_command, sys.argv[1:2]))
"""
# The worker fails before it accepts the request, so the client runs the stage.
BROKEN_SOCKET_SCRIPT = """
import os
from fewsight import stage_worker

def raise_broken_pipe(*arguments):
    raise BrokenPipeError

def run_command(argv):
    with open("runs", "a") as stream:
        stream.write("run\\n")
    return 0

stage_worker._run_request = raise_broken_pipe
stage_worker.run_in_worker(run_command, [])
os.wait()
"""
# Two modules of the standard library stand for the slow ones.
PRELOAD_SCRIPT = """
import os, sys
from fewsight import stage_worker

stage_worker.VALIDATION_MODULES = ("colorsys",)
stage_worker.TRAINING_MODULES = ("graphlib", "a_missing_module")
stage_worker.count_usable_cpus = lambda: int(os.environ["CPU_COUNT"])

def run_command(argv):
    print("ran", os.getpid(), *sorted({"colorsys", "graphlib"} & set(sys.modules)))
    return 0

raise SystemExit(stage_worker.run_in_worker(run_command, ["stage", sys.argv[1]]))
"""


@pytest.fixture
def client(tmp_path):
    """The shell command of a client, to which a test appends an action or an exit status."""
    (tmp_path / "client.py").write_text(CLIENT_SCRIPT)
    return f"python {tmp_path / 'client.py'}"


def parse_records(output):
    return [line.split()[1:] for line in output.splitlines() if line.startswith("ran ")]


def has_exited(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_stages_with_equal_settings_share_a_worker_that_exits_with_dvc(tmp_path, client):
    for directory in (".dvc", "other"):
        (tmp_path / directory).mkdir()
    (tmp_path / ".dvc/config").write_text("[core]\nno_scm = true\ncheck_update = false\n")
    stages = {
        "a": {"cmd": f"{client} 0"},
        "b": {"cmd": f"{client} 0; true", "wdir": "other"},  # the shell stays its parent
        "c": {"cmd": f"SETTING=special {client} 0"},
    }
    write_json(tmp_path / "dvc.yaml", {"stages": stages})
    output = tiny.run_process(tmp_path, "dvc", "repro", env={"SETTING": "default"})
    names, pids, directories, settings = zip(*sorted(parse_records(output)), strict=True)
    assert names == ("a", "b", "c")
    assert pids[0] == pids[1] != pids[2]
    assert directories == (tmp_path.name, "other", tmp_path.name)
    assert settings == ("default", "default", "special")
    tiny.wait_until(lambda: all(map(has_exited, pids)), timeout_seconds=20)


@pytest.mark.parametrize(
    ("cpu_count", "worker_count", "preloaded"),
    [(1, 1, [[], [], [], []]), (2, 2, [[], [], ["colorsys"], ["graphlib"]])],
)
def test_second_cpu_imports_libraries_before_their_stages(
    tmp_path, cpu_count, worker_count, preloaded
):
    (tmp_path / "client.py").write_text(PRELOAD_SCRIPT)
    stages = ("catalog", "split", "validate", "embed")
    script = "".join(f"DVC_STAGE={name} python client.py {name}; " for name in stages) + "true"
    output = tiny.run_process(tmp_path, "sh", "-c", script, env={"CPU_COUNT": str(cpu_count)})
    records = parse_records(output)
    pids = [record[0] for record in records]
    assert [record[1:] for record in records] == preloaded
    assert pids[0] == pids[1] == pids[3]
    assert len(set(pids)) == worker_count
    tiny.wait_until(lambda: all(map(has_exited, pids)), timeout_seconds=20)


def test_preloaded_modules_exist():
    assert all(map(find_spec, [*VALIDATION_MODULES, *TRAINING_MODULES]))


def test_failure_reaches_the_client_and_the_next_stage_gets_a_new_worker(tmp_path, client):
    script = "".join(
        f"DVC_STAGE=a {client} {action}; echo status $?\n" for action in (3, "crash", "raise", 0)
    )
    output = tiny.run_process(
        tmp_path, "sh", "-c", f"({script}) 2>errors", env={"PYTHONUNBUFFERED": "1"}
    )
    assert [line[7:] for line in output.splitlines() if line.startswith("status")] == [*"3110"]
    assert len({pid for _, pid, *_ in parse_records(output)}) == 4
    errors = (tmp_path / "errors").read_text()
    assert "The process of stage a was killed" in errors
    assert "ValueError: a defect" in errors


def test_stage_does_not_inherit_an_earlier_stages_dvc_variables(tmp_path, client):
    script = f"DVC_STAGE=a DVC_EXP_NAME=wide {client} 0; DVC_STAGE=b {client} 0; true"
    output = tiny.run_process(tmp_path, "sh", "-c", script)
    assert len({pid for _, pid, *_ in parse_records(output)}) == 1
    assert re.findall(r"experiment (\w+)", output) == ["wide", "None"]


def test_worker_exits_after_a_socket_error_without_running_the_first_stage_again(tmp_path):
    (tmp_path / "client.py").write_text(BROKEN_SOCKET_SCRIPT)
    tiny.run_process(tmp_path, "sh", "-c", "DVC_STAGE=a python client.py; true")
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, 137)])
def test_signal_to_the_client_stops_its_stage(tmp_path, client, signal_number, status):
    script = f"DVC_STAGE=a {client} sleep; exit $?"
    with tiny.run_in_background(tmp_path, "sh", "-c", script) as shell:
        pids_path = tmp_path / "pids"
        tiny.wait_until(lambda: pids_path.exists() and pids_path.read_text().endswith("\n"))
        client_pid, worker_pid = map(int, pids_path.read_text().split())
        assert client_pid != worker_pid
        os.kill(client_pid, signal_number)
        assert shell.wait(60) == status
        tiny.wait_until(lambda: has_exited(worker_pid), timeout_seconds=20)
