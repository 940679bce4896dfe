"""Operators, and their executors."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from opweld.errors import Error, Status
from opweld.ir import Trait
from opweld.ops import planning
from opweld.ops.arrangement import Strided
from opweld.ops.operands import Description, Located, describe, locate, scalar
from opweld.ops.planning import Plan
from opweld.ops.specification import MATH_MODES, Specification
from opweld.runtime import dlpack, tensors
from opweld.runtime.call import Call
from opweld.runtime.streams import Stream

T = TypeVar("T")
_MOST_PLANS = 256  # that an operator remembers


class Operator:
    """Calling it plans and runs. `plan` takes the same arguments, and gives an executor."""

    def __init__(self, spec: Specification) -> None:
        self._spec, self._plans = spec, dict[Hashable, Plan]()
        self._names = list(spec.positional or spec.operands)
        self.__name__, self.__signature__ = spec.name, spec.signature
        self.__doc__ = spec.summary

    def __repr__(self) -> str:
        return f"opweld.ops.{self.__name__}{self.__signature__}"

    def __call__(self, *arguments: Any, out: Any = None, **options: Any) -> Any:
        return self.plan(*arguments, out=out, **options).run()

    def plan(self, *arguments: Any, out: Any = None, **options: Any) -> Executor[Any]:
        """Validate the arguments and size the workspace. Nothing is written."""
        try:
            operands = self._operands(arguments, options, self._spec.defaults)
            located = list(map(locate, operands, self._spec.operands))
            target = None if out is None else locate(out, "out")
            settings = repr(options) if options else None
            key = (settings, target and target[2], *[each[2] for each in located])
            plan = self._plans.get(key) or self._new_plan(key, located, target, options)
            return Executor(self, plan, operands, located, out, target)
        except Error as error:
            raise self._own(error) from None

    def _own(self, error: Error) -> Error:
        return Error(f"{self.__name__}: {error}", error.status)

    def _operands(
        self, arguments: Sequence[Any], options: dict[str, Any], defaults: Mapping[str, Any]
    ) -> list[Any]:
        """Leaves the attributes in `options`."""
        if len(arguments) > len(self._names):
            listed = ", ".join(self._names)
            raise Error(f"only {listed} can be given by position, not {len(arguments)} arguments")
        for name, argument in zip(self._names, arguments, strict=False):
            if name in options:
                raise Error(f"{name} is given twice")
            options[name] = argument
        return [
            defaults.get(name) if (x := options.pop(name, None)) is None else x
            for name in self._spec.operands
        ]

    def _new_plan(
        self, key: Hashable, located: list[Located], out: Located | None, options: dict[str, Any]
    ) -> Plan:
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
        plan = self._plans[key] = planning.plan(choice, inputs, torch=tensors.is_torch(first))
        return plan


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
        plan: Plan,
        operands: list[Any],
        located: list[Located],
        out: Any,
        target: Located | None,
    ) -> None:
        self._operator, self._plan = operator, plan
        if target is None:
            target = (*plan.new_result(), None)
        super().__init__(plan.program, *self._attach(operands, located, out, target))

    def _attach(
        self, operands: list[Any], located: list[Located], out: Any, target: Located
    ) -> tuple[Any, list[Any]]:
        plan, frame, holders, movable = self._plan, self._plan.frame[:], [], []
        if out is not None:
            self._check_out(located, target)
        for i, (holder, address, kind) in enumerate((*located, target)):
            if type(holder) is not np.ndarray:
                if kind == "number":
                    name = self._operator._spec.operands[i]
                    holder, address, _ = scalar(holder, plan.tensors[i].dtype, name)
                else:
                    movable.append((holder, address))
            frame[plan.slots[i]] = address
            holders.append(holder)
        self._operands, self._out, self._movable = operands, out, movable
        return frame, holders

    def _check_out(self, located: list[Located], target: Located) -> None:
        plan, (out, start, _) = self._plan, target
        if type(out) is not np.ndarray:
            if out.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise Error("out requires a gradient, which writing to it would not record")
        elif not out.flags.writeable:
            raise Error(f"out ({plan.tensors[-1]}) is read-only")
        low, high = plan.spans[-1]
        for i, ((holder, address, _), (first, last)) in enumerate(zip(located, plan.spans, strict=False)):
            if address + first < start + high and start + low < address + last:
                spec, ours, theirs = self._operator._spec, plan.tensors[-1], plan.tensors[i]
                in_place = address == start and ours[:2] == theirs[:2]
                if not (in_place and spec.definition.has(Trait.ELEMENTWISE)) and tensors.overlap(
                    tensors.as_array(holder, ""), tensors.as_array(out, "")
                ):
                    raise Error(f"out ({ours}) overlaps {spec.operands[i]} ({theirs})")

    @property
    def out(self) -> T:
        """The result: the tensor that was given, or a new one of the first operand's kind."""
        result: T = self._tensors[-1] if self._out is None else self._out
        if self._out is None and type(first := self._operands[0]) is not np.ndarray:
            first = next(x for x in self._operands if not isinstance(x, int | float))
            if type(result) is np.ndarray and not isinstance(first, np.ndarray | np.generic):
                result = dlpack.like(result, first)
        return result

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
        if self._movable:
            self._mind_torch()
        self._execute(workspace, stream)
        return self.out if self._out is None else self._out  # type: ignore[no-any-return]

    def _mind_torch(self) -> None:
        if any(tensor.data_ptr() != address for tensor, address in self._movable):
            raise self._operator._own(Error("a tensor's memory has moved since the plan; rebind it"))
        if self._out is self._movable[-1][0] and not self._out.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(self._out)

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
            *located, target = map(locate, (*operands, out), (*names, "out"))
            for each, name, wanted in zip((*located, target), (*names, "out"), self._plan.tensors, strict=True):
                _check_alike(each, name, wanted)
            with self._lock:
                self._bind(*self._attach(operands, located, out, target))
        except Error as error:
            raise operator._own(error) from None


def _check_alike(located: Located, name: str, wanted: Description) -> None:
    holder, _, kind = located
    found = Description(wanted.dtype, Strided((), ())) if kind == "number" else describe(holder, name)
    if found != wanted:
        spelled = (
            f"{x} with strides {list(x.strided.strides)}" + ", lazily changed" * any(x.twist)
            for x in (found, wanted)
        )
        raise Error("{} is {}, but the plan is for {}".format(name, *spelled), Status.INVALID_ARGUMENT)
