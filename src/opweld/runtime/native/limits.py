"""What bounds the count of threads, for programs with no Python. `runtime.threads` is its twin."""

from collections.abc import Iterator

from opweld.dsl.control import either, leave, loop, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr, stack, text
from opweld.dsl.routine import BYTES, routine
from opweld.dsl.values import Val, Var, ceil_div, intrinsic, maximum, val, where
from opweld.dtypes import i32, i64, u8
from opweld.runtime.native import system

_LINE_BYTES, _MASK_WORDS = 64, 16


def _leading_number(string: Ptr, end: Ptr) -> Val:
    return system.call("strtoll", string, end, val(10, i32), result=i64)


def setting(name: str) -> Val:
    """The number that an environment variable starts with, or 0."""
    found = system.call("getenv", text(name), result=i64)
    return either(found != 0, lambda: _leading_number(Ptr.at(found), stack(i64, 1)), lambda: val(0))


@routine(BYTES, i64, result=i64)
def number_in_file(path: Ptr, place: Val) -> None:
    """One of the numbers on a file's first line, or 0."""
    line, rest, number = stack(u8, _LINE_BYTES), stack(i64, 1), Var(0)
    with when((file := system.open_file(path)) != 0):
        line[system.read_file(file, line, _LINE_BYTES - 1)] = 0
        system.close_file(file)
        rest[0] = line.address
        with loop(place + 1):
            number.set(_leading_number(Ptr.at(rest[0]), rest))
    leave(number.get())


def _online_cores() -> Val:
    if target().is_windows:
        return system.call("GetActiveProcessorCount", val(0xFFFF, i32)).to(i64)
    return system.call("sysconf", val(84 if target().is_linux else 58, i32), result=i64)


def usable_cores() -> Val:
    if not target().is_linux:
        return _online_cores()
    mask, allowed = stack(i64, _MASK_WORDS), Var(0)
    known = system.call("sched_getaffinity", val(0, i32), 8 * _MASK_WORDS, mask) == 0
    with when(known), loop(_MASK_WORDS) as word:
        allowed.set(allowed + intrinsic("ctpop", mask[word]))
    return where(known, allowed, _online_cores())


def thread_limits() -> Iterator[Val]:
    """A number under 1 is no limit."""
    yield usable_cores()
    yield setting("OMP_NUM_THREADS")
    if not target().is_linux:
        return
    has_siblings = number_in_file(text("/sys/devices/system/cpu/smt/active"), 0) > 0
    yield where(has_siblings, _online_cores() // 2, 0)
    for places in (
        [("cpu.max", 0), ("cpu.max", 1)],
        [("cpu/cpu.cfs_quota_us", 0), ("cpu/cpu.cfs_period_us", 0)],
    ):
        quota, period = (number_in_file(text(f"/sys/fs/cgroup/{name}"), i) for name, i in places)
        yield ceil_div(maximum(quota, 0), maximum(period, 1))
