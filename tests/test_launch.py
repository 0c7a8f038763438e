"""The `fewsight` process's start-up and exit."""

import os
import sys

import pytest

from fewsight import cli, cpu_limits
from tests import tiny

LAUNCH_WITH_TRITON = """
import triton
from fewsight import cli
cli.main = lambda: 0
raise SystemExit(cli.launch())
"""


@pytest.mark.slow
def test_exit_is_silent_after_triton_import(tmp_path):
    pytest.importorskip("triton")
    assert tiny.run_process(tmp_path, sys.executable, "-c", LAUNCH_WITH_TRITON) == ""


def test_cpu_quota_sets_openmp_threads_before_command_runs(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(cpu_limits, "_read_process_quota", lambda _: 3)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)
    monkeypatch.setattr(cli, "main", lambda: os.environ["OMP_NUM_THREADS"])
    assert cli.launch() == "3"
