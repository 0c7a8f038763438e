"""The CPU quota is read from cgroup v1 and v2, and limits training and inference."""

import os

import pytest
import torch

from fewsight import cpu_limits
from fewsight.config.recipes import ComputeParams
from fewsight.inference.session import open_session
from fewsight.learners import parallel
from fewsight.training.hardware import Hardware
from tests.toy_model import write_toy_model

V2_MOUNT = "31 22 0:27 / {root} rw,nosuid shared:9 - cgroup2 cgroup2 rw"
V1_MOUNT = "33 32 0:30 {mount_root} {{root}}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"


def build_v1_files(directory, quota):
    return {
        f"cpu,cpuacct/{directory}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{directory}/cpu.cfs_period_us": 100_000,
    }


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_cgroups(membership, mounts, files):
        root = tmp_path / "cgroupfs"
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        mount_lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]
        (tmp_path / "mountinfo").write_text("\n".join(mount_lines).format(root=root) + "\n")

    monkeypatch.setattr(cpu_limits, "PROCESS_DIRECTORY", tmp_path)
    return write_cgroups


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "expected_quota"),
    [
        pytest.param("0::/", [V2_MOUNT], {"cpu.max": "150000 100000"}, 2, id="v2 container"),
        pytest.param("0::/", [V2_MOUNT], {"cpu.max": "max 100000"}, None, id="v2 unlimited"),
        pytest.param(
            "0::/job/step/task",
            [V2_MOUNT],
            {"job/cpu.max": "150000 50000", "job/step/cpu.max": "800000 100000"},
            3,
            id="v2 ancestor",
        ),
        pytest.param(
            "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/",
            [V1_MOUNT.format(mount_root="/docker/abc"), V2_MOUNT],
            build_v1_files("", 50_000),
            1,
            id="v1 container",
        ),
        pytest.param(
            "4:cpu,cpuacct:/job",
            [V1_MOUNT.format(mount_root="/")],
            build_v1_files("", -1) | build_v1_files("job", 400_000) | build_v1_files("other", 1),
            4,
            id="v1 host",
        ),
    ],
)
def test_quota_is_minimum_over_cgroup_and_ancestors(
    write_cgroups, membership, mounts, files, expected_quota
):
    write_cgroups(membership, mounts, files)
    assert cpu_limits.read_cpu_quota() == expected_quota


def test_system_without_procfs_has_no_quota(write_cgroups):
    assert cpu_limits.read_cpu_quota() is None


@pytest.fixture
def three_cpu_container(write_cgroups, monkeypatch):
    """A quota of 3 CPUs on a host with 8 cores."""
    write_cgroups("0::/", [V2_MOUNT], {"cpu.max": "300000 100000"})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(8)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(("initial_count", "expected_count"), [(8, 3), (2, 2)])
def test_quota_limits_training_threads(three_cpu_container, initial_count, expected_count):
    torch.set_num_threads(initial_count)
    Hardware.from_params(ComputeParams(device="cpu"))
    assert torch.get_num_threads() == expected_count


def test_quota_limits_parallel_jobs(three_cpu_container, monkeypatch):
    worker_counts = []

    class RecordingExecutor(parallel.ThreadPoolExecutor):
        def __init__(self, max_workers, **options):
            worker_counts.append(max_workers)
            super().__init__(max_workers, **options)

    monkeypatch.setattr(parallel, "ThreadPoolExecutor", RecordingExecutor)
    assert list(parallel.map_in_threads(abs, [-1, -2])) == [1, 2]
    assert worker_counts == [3]


def test_quota_limits_inference_threads(three_cpu_container, tmp_path):
    session = open_session(write_toy_model(tmp_path / "toy.onnx"), "cpu")
    assert session.get_session_options().intra_op_num_threads == 3
