"""Steps that several threads take together, within one kernel.

The pool does not promise that a job's tasks run at the same time, so a barrier could wait for ever.
Instead each part of a step is claimed: a member does its own part, and then any that nobody began.
"""

from collections.abc import Callable

from opweld.dsl.control import loop, repeat_while, when
from opweld.dsl.memory import Ptr, pause
from opweld.dsl.values import Int, Val, Var, where
from opweld.runtime.native import system

PART_WORDS = 16  # so that no two parts share a cache line, or a pair of them
_SPINS = 10_000


def in_lockstep(
    progress: Ptr, me: Val, members: Val, steps: Int, work: Callable[[Val, Val], None]
) -> None:
    """Run `work(step, part)` once for each part, after all parts of the step before.

    `progress` starts as zeros. A part's word counts the times that it was claimed or finished.
    """
    with loop(steps) as step:
        with loop(me, me + members) as turn:
            part = where(turn < members, turn, turn - members)
            word, free = progress + part * PART_WORDS, 2 * step
            with when(word.atomic_load() == free), when(word.compare_swap(free, free + 1)):
                work(step, part)
                word.atomic("add", 1)
        with loop(members) as part:
            _wait(progress + part * PART_WORDS, 2 * step + 2)


def _wait(word: Ptr, least: Val) -> None:
    spins = Var(0)
    with repeat_while(lambda: word.atomic_load() < least):
        pause()
        spins.set(spins + 1)
        with when(spins > _SPINS, rarely=True):
            system.yield_core()
