"""The order of the passes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from opweld.dsl.target import Tiling
from opweld.errors import Error, Status
from opweld.ir import Invalid, Module, verify
from opweld.passes import normalise, recognise
from opweld.passes.fuse import fuse
from opweld.passes.lower import lower
from opweld.passes.simplify import simplify
from opweld.rewrite import apply_rules


class Pass(NamedTuple):
    name: str
    run: Callable[[Module], None]
    optional: bool = True


# The portable half: layouts stay logical, and nothing depends on the CPU.
PORTABLE = [
    Pass("simplify", simplify),
    Pass("normalise", partial(apply_rules, rules=normalise.RULES)),
    Pass("simplify", simplify),
    Pass("recognise", partial(apply_rules, rules=recognise.RULES + normalise.RULES)),
]


def lowering(tiling: Tiling) -> list[Pass]:
    """The target half, up to the point where weights are prepared."""
    return [
        Pass("lower", partial(lower, tiling=tiling), optional=False),
        Pass("normalise", partial(apply_rules, rules=normalise.RULES)),
        Pass("simplify", simplify),
    ]


FUSION = [Pass("fuse", fuse)]


def run_passes(module: Module, passes: Iterable[Pass], *, optimise: bool = True) -> None:
    for name, run, optional in passes:
        if optimise or not optional:
            run(module)
            try:
                verify(module)
            except Invalid as fault:
                raise Error(
                    f'the pass "{name}" broke the module: {fault}', Status.INTERNAL
                ) from None
