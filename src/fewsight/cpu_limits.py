"""The number of CPUs that this process may use, with a container's CPU quota applied."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")


def count_usable_cpus() -> int:
    """Return the minimum of the affinity mask's size, the CPU quota and OMP_NUM_THREADS."""
    limits = [os.process_cpu_count() or 1]
    if quota := read_cpu_quota():
        limits.append(quota)
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


def read_cpu_quota() -> int | None:
    """Return the cgroup v1 or v2 CPU quota in CPUs, rounded up, or None if there is no quota."""
    return _read_process_quota(PROCESS_DIRECTORY)


@cache
def _read_process_quota(process_directory: Path) -> int | None:
    try:
        quotas = [_read_cgroup_quota(path) for path in _find_cpu_cgroups(process_directory)]
    except OSError:  # no procfs, as on macOS and Windows
        return None
    return min(filter(None, quotas), default=None)


def _find_cpu_cgroups(process_directory: Path) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and of its ancestors, whose quotas also apply.

    The file formats are those of cgroups(7) and proc_pid_mountinfo(5).
    """
    cgroup_paths = {}  # by file system type
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)
    for line in _read_lines(process_directory / "mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        cgroup_path = cgroup_paths.get(filesystem_fields.split(" ")[0])
        if cgroup_path is None:
            continue
        # In a container, the mount's root is usually the container's own cgroup.
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        relative_path = PurePosixPath()
        if cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
        for ancestor in (relative_path, *relative_path.parents):
            yield Path(mount_point, ancestor)


def _read_lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _read_cgroup_quota(directory: Path) -> int | None:
    try:
        if (directory / "cpu.max").exists():  # v2
            quota, period = (directory / "cpu.max").read_text().split()
        else:
            quota = (directory / "cpu.cfs_quota_us").read_text()
            period = (directory / "cpu.cfs_period_us").read_text()
    except OSError:  # the CPU controller is not enabled for this cgroup
        return None
    if quota.strip() in ("max", "-1"):
        return None
    return math.ceil(int(quota) / int(period))
