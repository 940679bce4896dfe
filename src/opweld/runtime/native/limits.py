"""What bounds the count of threads, for programs with no Python. `runtime.threads` is its twin."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from opweld.dsl.control import either, leave, loop, repeat_while, when
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr, stack, text
from opweld.dsl.routine import BYTES, routine
from opweld.dsl.values import Val, Var, ceil_div, intrinsic, minimum, val, where
from opweld.dtypes import i32, i64, u8
from opweld.runtime.abi import MOST_THREADS
from opweld.runtime.native import system
from opweld.runtime.threads import GROUPS, MEMBERSHIPS, QUOTA_FILES

_LINE_BYTES, _PATH_BYTES, _MASK_WORDS = 64, 2048, 16
_CPU_CONTROLLERS = ("::", ":cpu:", ":cpu,", ",cpu,", ",cpu:")  # the first is version 2's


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
    yield least_quota(text(MEMBERSHIPS), text(GROUPS))


def _find(string: Ptr, character: str, *, last: bool = False) -> Ptr:
    function = "strrchr" if last else "strchr"
    return Ptr.at(system.call(function, string, val(ord(character), i32), result=i64))


@routine(BYTES, BYTES, i64, result=i64)
def lowered_by_quota(groups: Ptr, group: Ptr, cores: Val) -> None:
    path, least = stack(u8, 2 * _PATH_BYTES), Var(cores)

    def number(top: str, name: str, place: int) -> Val:
        path[0] = 0
        for part in (groups, text(f"/{top}"), group, text(f"/{name}")):
            system.call("strcat", path, part, result=i64)
        return number_in_file(path, place)

    for top, names in QUOTA_FILES.items():
        quota, period = number(top, names[0], 0), number(top, names[-1], 2 - len(names))
        with when((quota > 0) & (period > 0)):
            least.set(minimum(least, ceil_div(quota, period)))
    leave(least.get())


@routine(BYTES, BYTES, result=i64)
def least_quota(memberships: Ptr, groups: Ptr) -> None:
    """In cores, of this process's control group and of those above it."""
    line, least = stack(u8, _PATH_BYTES), Var(lowered_by_quota(groups, text(""), MOST_THREADS))
    with when((file := system.open_file(memberships)) != 0):
        room = val(_PATH_BYTES, i32)
        with repeat_while(lambda: system.call("fgets", line, room, file, result=i64) != 0):
            line[system.call("strcspn", line, text("\n"), result=i64)] = 0
            with when((group := _find(line, "/")).address != 0):
                group[0] = 0  # so that the controllers are searched alone
                found = (system.call("strstr", line, text(x), result=i64) for x in _CPU_CONTROLLERS)
                with when(reduce(or_, found) != 0):
                    group[0] = ord("/")
                    with repeat_while(lambda: group[0] != 0):
                        least.set(lowered_by_quota(groups, group, least))
                        _find(group, "/", last=True)[0] = 0
        system.close_file(file)
    leave(least.get())
