"""Operators: from the arguments of a call to a plan on their device."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any

from opweld.errors import Error, Unsupported, how_to_install
from opweld.kernels.core.declaration import Device
from opweld.ops import planning
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.executor import CpuExecutor, Executor, check_out, locate_out
from opweld.ops.operands import Description, Located, describe, locate
from opweld.ops.planning import CpuPlan, Plan
from opweld.ops.specification import Specification
from opweld.runtime.call import run_with_lent_workspace
from opweld.runtime.interop import tensors

_KEY = itemgetter(2)
_MOST_PLANS = 256  # cached for each operator


class Operator:
    """Calling it plans and runs. `plan` takes the same arguments, and gives an executor."""

    def __init__(self, spec: Specification) -> None:
        self._spec, self._plans = spec, dict[Hashable, Plan]()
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
        if (
            target
            or type(plan) is not CpuPlan
            or plan.has_numbers
            or located[0][0] is not operands[0]
        ):
            return self._executor(plan, operands, located, out, target).run()
        # Fast path: making an executor would take longer than running a small kernel.
        frame, slots = plan.frame[:], plan.slots
        result, frame[slots[-1]] = plan.new_result()
        for i, each in enumerate(located):
            frame[slots[i]] = each[1]
        run_with_lent_workspace(plan.program, frame)
        return result

    def plan(self, *arguments: Any, out: Any = None, **options: Any) -> Executor[Any]:
        """Validate the arguments and size the workspace. Nothing is written."""
        plan, operands, located, target = self._prepare(arguments, out, options)
        return self._executor(plan, operands, located, out, target)

    def _executor(self, plan: Plan, *bound: Any) -> Executor[Any]:
        kind: type[Executor[Any]] = CpuExecutor if type(plan) is CpuPlan else _cuda().CudaExecutor
        return kind(self._spec, plan, *bound)

    def _prepare(
        self, arguments: Sequence[Any], out: Any, options: dict[str, Any]
    ) -> tuple[Plan, Sequence[Any], list[Located], Located | None]:
        try:
            if self._leading <= len(arguments):  # bind by name only if a new plan is needed
                operands, rest = arguments[: self._leading], arguments[self._leading :]
                settings = repr((rest, options)) if rest or options else None
            else:
                operands, attributes = self._bind(arguments, options)
                settings = repr(attributes)
            located = list(map(locate, operands, self._operand_names))
            target = None if out is None else locate_out(out)
            key = settings, target and target[2], *map(_KEY, located)
            if not (plan := self._plans.get(key)):
                plan = self._new_plan(key, located, target, self._bind(arguments, options)[1])
            if target:
                check_out(self._spec, plan, located, target)
        except Error as error:
            raise Error(f"{self.__name__}: {error}", error.status) from None
        return plan, operands, located, target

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
        target = out and describe(out[0], "out")
        plan: Plan
        if planning.common_device(spec, given, target) is Device.CUDA:
            call = planning.validate(spec, inputs, target, options, Device.CUDA)
            plan = _cuda().plan(spec, inputs, call)
        else:
            choice = planning.decide(spec, inputs, target, options)
            first = next(holder for holder, _, kind in located if kind != "number")
            is_torch = tensors.is_torch(first)
            plan = planning.plan(choice, inputs, torch=is_torch, has_numbers=None in given)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan


def _cuda() -> Any:
    """The CUDA back end, imported late because it needs PyTorch and Triton."""
    try:
        return importlib.import_module("opweld.ops.cuda")
    except ImportError as error:
        remedy = how_to_install("triton")
        raise Unsupported(f"CUDA tensors need Triton ({error}): {remedy}") from None
