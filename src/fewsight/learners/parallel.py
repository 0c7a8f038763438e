"""Job-level parallelism, which suits small tensors better than intra-op parallelism does."""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from fewsight.cpu_limits import read_cpu_quota

_GLOBAL_RNG_LOCK = threading.RLock()
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3  # from malloc.h


def limit_threads_to_cpu_quota() -> None:
    """Lower PyTorch's thread count, which defaults to the host's cores, to the CPU quota."""
    quota = read_cpu_quota()
    if quota and quota < torch.get_num_threads():
        torch.set_num_threads(quota)


def map_in_threads[T, R](function: Callable[[T], R], jobs: Sequence[T]) -> Iterator[R]:
    """Yield `function(job)` for each of `jobs` in order, running one job per core.

    Each job has one intra-op thread, so its floating-point sums do not depend on the core count.
    """
    limit_threads_to_cpu_quota()
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield from pool.map(function, jobs)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system for the rest of this process.

    Otherwise, page faults on each task's memory take a tenth of a meta-step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, mib in ((_TRIM_THRESHOLD, 1024), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(option, mib * 2**20)


@contextmanager
def seed_global_rng(seed: int) -> Iterator[None]:
    """Lock and seed torch's global generator, which module constructors use, within the context."""
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng([]):  # restores the caller's generator state
        torch.default_generator.manual_seed(seed)
        yield
