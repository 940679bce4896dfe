"""Operators, and their executors."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

import numpy as np

from opweld.errors import Error, Status
from opweld.ir import Trait
from opweld.ops import planning
from opweld.ops.arrangement import Strided
from opweld.ops.operands import Description, Located, describe, locate, scalar
from opweld.ops.planning import CpuPlan
from opweld.ops.specification import MATH_MODES, Specification
from opweld.runtime import dlpack, tensors
from opweld.runtime.call import Call, run_with_lent_workspace
from opweld.runtime.streams import Stream

T = TypeVar("T")
_KEY = itemgetter(2)
_MOST_PLANS = 256  # that an operator remembers


class Operator:
    """Calling it plans and runs. `plan` takes the same arguments, and gives an executor."""

    def __init__(self, spec: Specification) -> None:
        self._spec, self._plans = spec, dict[Hashable, CpuPlan]()
        self._names = list(spec.positional or spec.operands)
        self._operand_names = names = spec.operands
        lead = self._names[: len(names)] == names and spec.defaults.keys().isdisjoint(names)
        self._leading = len(names) if lead else sys.maxsize
        self.__name__, self.__signature__ = spec.name, spec.signature
        self.__doc__ = spec.summary

    def __repr__(self) -> str:
        return f"opweld.ops.{self.__name__}{self.__signature__}"

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"opweld.ops:{self.__name__}",)

    def __call__(self, *arguments: Any, out: Any = None, **options: Any) -> Any:
        plan, operands, located, target = self._prepare(arguments, out, options)
        if target or plan.has_numbers or located[0][0] is not operands[0]:
            return Executor(self, plan, operands, located, out, target).run()
        # The commonest call needs no executor, which would take longer than a small kernel does.
        frame, slots = plan.frame[:], plan.slots
        result, frame[slots[-1]] = plan.new_result()
        for i, each in enumerate(located):
            frame[slots[i]] = each[1]
        run_with_lent_workspace(plan.program, frame)
        return result

    def plan(self, *arguments: Any, out: Any = None, **options: Any) -> Executor[Any]:
        """Validate the arguments and size the workspace. Nothing is written."""
        plan, operands, located, target = self._prepare(arguments, out, options)
        return Executor(self, plan, operands, located, out, target)

    def _prepare(
        self, arguments: Sequence[Any], out: Any, options: dict[str, Any]
    ) -> tuple[CpuPlan, Sequence[Any], list[Located], Located | None]:
        try:
            if self._leading <= len(arguments):  # binding by name can wait for a new plan
                operands, rest = arguments[: self._leading], arguments[self._leading :]
                settings = repr((rest, options)) if rest or options else None
            else:
                operands, attributes = self._bind(arguments, options)
                settings = repr(attributes)
            located = list(map(locate, operands, self._operand_names))
            target = None if out is None else _locate_out(out)
            key = settings, target and target[2], *map(_KEY, located)
            if not (plan := self._plans.get(key)):
                plan = self._new_plan(key, located, target, self._bind(arguments, options)[1])
            if target:
                self._check_out(plan, located, target)
        except Error as error:
            raise self._own(error) from None
        return plan, operands, located, target

    def _own(self, error: Error) -> Error:
        return Error(f"{self.__name__}: {error}", error.status)

    def _bind(
        self, arguments: Sequence[Any], named: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The operands, and the other arguments by name."""
        options = dict(named)
        if len(arguments) > len(self._names):
            listed = ", ".join(self._names)
            raise Error(f"only {listed} can be given by position, not {len(arguments)} arguments")
        for name, argument in zip(self._names, arguments, strict=False):
            if name in options:
                raise Error(f"{name} is given twice")
            options[name] = argument
        operands = [
            self._spec.defaults.get(name) if (x := options.pop(name, None)) is None else x
            for name in self._spec.operands
        ]
        return operands, options

    def _new_plan(
        self, key: Hashable, located: list[Located], out: Located | None, options: dict[str, Any]
    ) -> CpuPlan:
        spec = self._spec
        for name in options.keys() - self.__signature__.parameters.keys():
            raise Error(f"there is no argument {name}; it takes {self.__signature__}")
        given = [
            None if kind == "number" else describe(holder, name)
            for (holder, _, kind), name in zip(located, spec.operands, strict=True)
        ]
        number = Description(planning.common_dtype(spec, given), Strided((), ()))
        inputs = [each or number for each in given]
        choice = planning.decide(spec, inputs, out and describe(out[0], "out"), options)
        first = next(holder for holder, _, kind in located if kind != "number")
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[key] = planning.plan(
            choice, inputs, torch=tensors.is_torch(first), has_numbers=None in given
        )
        return plan

    def _check_out(self, plan: CpuPlan, located: list[Located], target: Located) -> None:
        out, start, _ = target
        if type(out) is not np.ndarray:
            if out.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise Error("out requires a gradient, which writing to it would not record")
        elif not out.flags.writeable:
            raise Error(f"out ({plan.tensors[-1]}) is read-only")
        low, high = plan.spans[-1]
        for i, ((holder, address, _), (first, last)) in enumerate(
            zip(located, plan.spans, strict=False)
        ):
            if address + first < start + high and start + low < address + last:
                spec, ours, theirs = self._spec, plan.tensors[-1], plan.tensors[i]
                in_place = address == start and ours[:2] == theirs[:2]
                if not (in_place and spec.definition.has(Trait.ELEMENTWISE)) and tensors.overlap(
                    tensors.as_array(holder, ""), tensors.as_array(out, "")
                ):
                    raise Error(f"out ({ours}) overlaps {spec.operands[i]} ({theirs})")


class Executor(Call, Generic[T]):
    """A planned call of an operator. Each run reads its operands' contents anew.

    Attributes:
        workspace_size: the bytes of scratch memory that a run needs.
        math: the math mode that was chosen. No CPU gains by a shorter format yet.
    """

    math = MATH_MODES[0]

    def __init__(
        self,
        operator: Operator,
        plan: CpuPlan,
        operands: Sequence[Any],
        located: list[Located],
        out: Any,
        target: Located | None,
    ) -> None:
        self._operator, self._plan = operator, plan
        if target is None:
            target = (*plan.new_result(), None)
        super().__init__(plan.program, *self._attach(operands, located, out, target))

    def _attach(
        self, operands: Sequence[Any], located: list[Located], out: Any, target: Located
    ) -> tuple[Any, list[Any], list[tensors.Pin]]:
        plan, frame, holders, pins = self._plan, self._plan.frame[:], [], []
        for i, (holder, address, kind) in enumerate((*located, target)):
            if type(holder) is not np.ndarray:
                if kind == "number":
                    name = self._operator._spec.operands[i]
                    holder, address, _ = scalar(holder, plan.tensors[i].dtype, name)
                else:
                    pins.append(tensors.Pin(holder, written=i == len(located)))
            frame[plan.slots[i]] = address
            holders.append(holder)
        self._operands, self._out = operands, out
        return frame, holders, pins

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

    def run(self, workspace: Any = None, stream: Stream | None = None) -> T:
        """Compute and return `out`.

        Args:
            workspace: a writable, contiguous buffer of at least `workspace_size` bytes. By default
                one is lent.
            stream: where to queue the run. The result is ready once that is synchronised.
        """
        self._execute(workspace, stream)
        return self.out

    def rebind(self, *arguments: Any, out: Any = None, **named: Any) -> None:
        """Use these tensors from now on, in place of others with the same dtype, shape and strides.

        The operands are in the operator's order, and any may be left out. Runs that are already
        queued keep the old tensors.
        """
        operator, names = self._operator, self._operator._spec.operands
        try:
            if len(arguments) > len(names) or not named.keys() <= {*names[len(arguments) :]}:
                raise Error(f"only {', '.join(names)} and out can be rebound, once each")
            given = dict(zip(names, arguments, strict=False)) | named
            operands = [given.get(name, x) for name, x in zip(names, self._operands, strict=True)]
            out = self.out if out is None else out
            located, target = list(map(locate, operands, names)), _locate_out(out)
            for each, name, wanted in zip(
                (*located, target), (*names, "out"), self._plan.tensors, strict=True
            ):
                _check_alike(each, name, wanted)
            operator._check_out(self._plan, located, target)
            with self._lock:
                self._bind(*self._attach(operands, located, out, target))
        except Error as error:
            raise operator._own(error) from None


def _locate_out(out: Any) -> Located:
    if isinstance(out, np.generic | int | float):
        raise Error(f"out must be a tensor that can be written, not a {type(out).__name__}")
    return locate(out, "out")


def _check_alike(located: Located, name: str, wanted: Description) -> None:
    holder, _, kind = located
    found = (
        Description(wanted.dtype, Strided((), ())) if kind == "number" else describe(holder, name)
    )
    if found != wanted:
        spelled = (
            f"{x} with strides {list(x.strided.strides)}" + ", lazily changed" * any(x.twist)
            for x in (found, wanted)
        )
        raise Error(
            "{} is {}, but the plan is for {}".format(name, *spelled), Status.INVALID_ARGUMENT
        )
