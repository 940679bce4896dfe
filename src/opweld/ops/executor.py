"""The base class of executors, and the CPU's executor."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from opweld.errors import Error, Status
from opweld.ir import Trait
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.operands import Description, Located, describe, locate, scalar
from opweld.ops.planning import CpuPlan, Plan
from opweld.ops.specification import MATH_MODES, Specification
from opweld.runtime.call import Call
from opweld.runtime.interop import dlpack, tensors

T = TypeVar("T")


class Executor(ABC, Generic[T]):
    """A planned call of an operator. Each run reads its operands' current contents.

    Attributes:
        workspace_size: the bytes of scratch memory that a run needs, on the operands' device.
        math: the math mode that was chosen.
    """

    workspace_size: int
    math = MATH_MODES[0]
    _tensors: Sequence[Any]  # keep the operands' and the result's memory alive

    def __init__(
        self,
        spec: Specification,
        plan: Plan,
        operands: Sequence[Any],
        located: list[Located],
        out: Any,
        target: Located | None,
    ) -> None:
        self._spec, self._plan, self._operands, self._out = spec, plan, operands, out
        self._attach([*located, target or (*plan.new_result(), None)])

    @abstractmethod
    def _attach(self, located: Sequence[Located]) -> None:
        """Use these operands and this result from now on."""

    @abstractmethod
    def _execute(self, workspace: Any, stream: Any) -> None: ...

    @property
    def out(self) -> T:
        """The result: the tensor that was given, or a new one of the first operand's kind."""
        result = self._tensors[-1] if self._out is None else self._out
        if self._out is None and type(first := self._operands[0]) is not np.ndarray:
            first = next(x for x in self._operands if not isinstance(x, int | float))
            if type(result) is np.ndarray and not isinstance(first, np.ndarray | np.generic):
                result = dlpack.like(result, first)
        return cast(T, result)

    @property
    def outputs(self) -> dict[str, T]:
        return {"out": self.out}

    def run(self, workspace: Any = None, stream: Any = None) -> T:
        """Compute and return `out`.

        Args:
            workspace: a writable, contiguous buffer of at least `workspace_size` bytes. By default
                opweld provides one.
            stream: where to queue the run. The result is ready once that is synchronised. It is an
                `opweld.Stream`, or on a GPU a `torch.cuda.Stream`, by default the current one.
        """
        self._execute(workspace, stream)
        return self.out

    def rebind(self, *arguments: Any, out: Any = None, **named: Any) -> None:
        """Use these tensors from now on, in place of others with the same dtype, shape and strides.

        The operands are in the operator's order, and any may be left out. Runs that are already
        queued keep the old tensors.
        """
        names = self._spec.operands
        try:
            if len(arguments) > len(names) or not named.keys() <= {*names[len(arguments) :]}:
                raise Error(f"only {', '.join(names)} and out can be rebound, once each")
            given = dict(zip(names, arguments, strict=False)) | named
            operands = [given.get(name, x) for name, x in zip(names, self._operands, strict=True)]
            out = self.out if out is None else out
            located, target = list(map(locate, operands, names)), locate_out(out)
            for each, name, wanted in zip(
                (*located, target), (*names, "out"), self._plan.tensors, strict=True
            ):
                _check_matches_plan(each, name, wanted)
            check_out(self._spec, self._plan, located, target)
            self._attach([*located, target])
            self._operands, self._out = operands, out
        except Error as error:
            raise Error(f"{self._spec.name}: {error}", error.status) from None


class CpuExecutor(Executor[T]):
    _plan: CpuPlan

    def _attach(self, located: Sequence[Located]) -> None:
        plan, frame, holders, pins = self._plan, self._plan.frame[:], [], []
        for i, (holder, address, kind) in enumerate(located):
            if type(holder) is not np.ndarray:
                if kind == "number":
                    name = self._spec.operands[i]
                    holder, address, _ = scalar(holder, plan.tensors[i].dtype, name)
                else:
                    pins.append(tensors.Pin(holder, written=i == len(located) - 1))
            frame[plan.slots[i]] = address
            holders.append(holder)
        self._call = call = Call(plan.program, frame, holders, pins)
        self._tensors, self.workspace_size = holders, call.workspace_size

    def _execute(self, workspace: Any, stream: Any) -> None:
        self._call._execute(workspace, stream)


def check_out(spec: Specification, plan: Plan, located: list[Located], target: Located) -> None:
    (out, start, _), ours = target, plan.tensors[-1]
    if type(out) is not np.ndarray:
        if out.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise Error("out requires a gradient, which writing to it would not record")
    elif not out.flags.writeable:
        raise Error(f"out ({ours}) is read-only")
    low, high = plan.spans[-1]
    for i, ((_, address, _), (first, last)) in enumerate(zip(located, plan.spans, strict=False)):
        if address + first < start + high and start + low < address + last:
            theirs = plan.tensors[i]
            in_place = address == start and ours[:2] == theirs[:2]
            if not (in_place and spec.definition.has(Trait.ELEMENTWISE)) and tensors.overlap(
                theirs.outline(address), ours.outline(start)
            ):
                raise Error(f"out ({ours}) overlaps {spec.operands[i]} ({theirs})")


def locate_out(out: Any) -> Located:
    if isinstance(out, np.generic | int | float):
        raise Error(f"out must be a tensor that can be written, not a {type(out).__name__}")
    return locate(out, "out")


def _check_matches_plan(located: Located, name: str, wanted: Description) -> None:
    holder, _, kind = located
    found = (
        Description(wanted.dtype, Strided((), ())) if kind == "number" else describe(holder, name)
    )
    if found.device != wanted.device:
        raise Error(f"{name} is on {found.device}, but the plan is for {wanted.device}")
    if found != wanted:
        described = (
            f"{x} with strides {list(x.strided.strides)}" + ", lazily changed" * any(x.twist)
            for x in (found, wanted)
        )
        raise Error(
            "{} is {}, but the plan is for {}".format(name, *described), Status.INVALID_ARGUMENT
        )
