"""How many threads a model uses."""

import array
import contextlib
import ctypes
import itertools
import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from opweld.errors import Error
from opweld.runtime.abi import MOST_THREADS, Word

MEMBERSHIPS, GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def thread_count(requested: int | None) -> int:
    """What was asked for, else `OPWELD_NUM_THREADS`, else the least of the system's limits."""
    setting = requested if requested is not None else os.environ.get("OPWELD_NUM_THREADS") or None
    if setting is None:
        return max(1, min(MOST_THREADS, *_limits()))
    if not (str(setting).isdecimal() and 1 <= int(setting) <= MOST_THREADS):
        name = "OPWELD_NUM_THREADS" if requested is None else "threads"
        raise Error(f"{name} must be a whole number from 1 to {MOST_THREADS}, not {setting!r}")
    return int(setting)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_torch_threads(frame: "array.array[int]") -> None:
    """Run on PyTorch's OpenMP threads if it has them. Two pools would spin against each other."""
    frame[Word.THREADS] = min(sys.modules["torch"].get_num_threads(), MOST_THREADS)
    frame[Word.TEAM] = _torch_team()
    if frame[Word.TEAM]:  # whose threads may each be bound to a core, as this one then is
        frame[Word.CORES] = 0


@cache
def _torch_team() -> int:
    try:
        function = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _limits() -> Iterator[int]:
    yield usable_cores()
    with contextlib.suppress(ValueError):
        yield int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # physical cores
            siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
            yield len({Path(siblings.format(cpu)).read_text() for cpu in allowed})
    yield from _quotas()


def _quotas() -> Iterator[int]:
    """In cores, of this process's control group and of those above it, in either version."""
    groups = {Path()}  # a container sees its own group as the top, whatever its path is said to be
    with contextlib.suppress(OSError, ValueError):
        for line in Path(MEMBERSHIPS).read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group, (top, names) in itertools.product(groups, QUOTA_FILES.items()):
        with contextlib.suppress(OSError, ValueError):
            texts = (Path(GROUPS, top, group, name).read_text() for name in names)
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                yield math.ceil(quota / period)
