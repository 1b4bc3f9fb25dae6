"""How much of this machine the process may use, inside a container too."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each one above it."""
    groups = {_CGROUPS}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = _CGROUPS / line.split(":", 2)[2].lstrip("/")
            groups.update(path for path in (own, *own.parents) if path.is_relative_to(_CGROUPS))
    for group in groups:
        try:
            numbers = [int(word) for name in names for word in (group / name).read_text().split()]
        except (OSError, ValueError):  # No such controller, or "max".
            continue
        if numbers and numbers[0] > 0:
            yield numbers


def usable_cores() -> int:
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        counts += [math.floor(quota / period) for quota, period in _limits(*names)]
    return max(1, min(counts))


def free_memory() -> int:
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])
