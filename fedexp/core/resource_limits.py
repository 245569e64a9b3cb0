"""The cores and memory that this process may use, including a container's cgroup limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


@cache  # thread pools and logical devices are sized by it once
def count_usable_cores() -> int:
    """Returns the minimum of the CPU affinity and the cgroup CPU quota, rounded up."""
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        counts += [math.ceil(quota / period) for quota, period in _read_limits("cpu", files)]
    return min(counts)


def get_memory_limit() -> int:
    """Returns the minimum of physical memory, the cgroup limit and `ulimit -v`, in bytes."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _read_limits("memory", [file])]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))


def _read_limits(controller: str, files: list[str]) -> Iterator[list[int]]:
    """Yields the integers in `files` for each cgroup with a limit. "max" and -1 mean none."""
    for directory in _find_cgroups(controller):
        with suppress(OSError, ValueError):
            values = [int(x) for file in files for x in (directory / file).read_text().split()]
            if values[0] > 0:
                yield values


def _find_cgroups(controller: str) -> Iterator[Path]:
    """Yields the process's cgroup (v1 or v2) and its ancestors, whose limits all apply."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            yield from (root / ancestor for ancestor in (group, *group.parents))
