"""The cores and the memory that this job may use, which under a container or SLURM are less than the machine's."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> float:
    whole = math.inf if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (*_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes"))
    return min([whole, *(limit for (limit,) in limits)])


def host_cores() -> int:
    whole = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (*_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([whole, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """What these files hold in this process's control group and in each above it. Version 2's controller is ""."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    texts = [(_GROUPS / controller / group / name).read_text() for name in files]
                    yield [int(word) for text in texts for word in text.split()]
