"""The operations that one kernel computes, and their evaluation at a point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from opweld.dsl.layout import Layout
from opweld.dsl.values import Val
from opweld.dsl.view import Point, View
from opweld.dtypes import i64
from opweld.ir import Operation, Shape, Value
from opweld.ir.sizes import product
from opweld.kernels.core.declaration import Port
from opweld.kernels.core.registry import Form, form_of, kernel_of
from opweld.kernels.core.task import current_task
from opweld.opset.control import fused
from opweld.opset.sources import constant


def is_immediate(x: Value) -> bool:
    """Whether a constant of this type becomes part of a kernel's code, as a number or a size does.

    One with axes is a weight. It is an argument, so that other layers can share the kernel.
    """
    return not x.rank or (x.dtype is i64 and product(x.shape) == 1)


def is_scalar_source(op: Operation) -> bool:
    """Whether it is a scalar with no operands, which each kernel that uses it can recompute."""
    if op.definition is constant:
        return is_immediate(op.result)
    return not op.operands and form_of(op) is Form.POINT and product(op.result.shape) == 1


def has_code(op: Operation) -> bool:
    """Whether a kernel computes it, unlike a view, a constant or control flow."""
    is_kernel = form_of(op) not in (None, Form.VIEW) and op.definition is not constant
    return is_kernel or op.definition is fused


def _input_ports(op: Operation) -> list[Port]:
    return kernel_of(op).declaration.input_ports(len(op.operands))


class Group:
    """A `fused` operation's body, or any other operation as a group of one."""

    def __init__(self, op: Operation) -> None:
        if op.definition is fused:
            (body,) = op.blocks
            self.ops, self.leaves, self.results = list(body)[:-1], body.arguments, (*body.yielded,)
        else:
            self.ops, self.leaves, self.results = [op], tuple(op.operands), op.results
        self.result = self.results[0]

    def having(self, *forms: Form) -> list[Operation]:
        return [op for op in self.ops if form_of(op) in forms and not is_scalar_source(op)]

    @cached_property
    def anchor(self) -> Operation | None:
        """The operation that brings its own loops, if one does."""
        return next(iter(self.having(Form.ANCHOR, Form.WHOLE, Form.UPDATE)), None)

    @property
    def addressing(self) -> list[Operation]:
        """The operations that index their operands themselves."""
        return self.having(Form.POINT, Form.ANCHOR, Form.WHOLE, Form.UPDATE)

    @property
    def writes_rows(self) -> bool:
        """Whether its vectors run along the last axis, whatever the layout of its results."""
        return bool(self.having(Form.ANCHOR)) or len(self.results) > 1

    @cached_property
    def domain(self) -> Shape:
        """The shape that the loops walk."""
        reductions = self.having(Form.REDUCTION)
        return reductions[0].operands[0].shape if reductions else self.result.shape

    @cached_property
    def streamed(self) -> list[Value]:
        """The leaves that are read at each point of the domain, by broadcasting."""
        users = self.having(Form.ELEMENT, Form.REDUCTION)
        read = {x for op in users for x in op.operands} - self.tables
        return [leaf for leaf in self.leaves if leaf in read]

    @cached_property
    def tables(self) -> set[Value]:
        """The leaves that element-wise kernels require a memory format of, and get as views."""
        return {
            operand
            for op in self.having(Form.ELEMENT)
            for operand, port in zip(op.operands, _input_ports(op), strict=True)
            if not port.agnostic
        }

    @cached_property
    def input_ports(self) -> list[Port | None]:
        """For each leaf, the strictest port that requires a memory format of it, if one does."""
        declared: dict[Value, Port] = {}
        for op in self.ops:
            for operand, port in zip(op.operands, _input_ports(op), strict=True):
                if not port.agnostic and (operand not in declared or declared[operand].pitched):
                    declared[operand] = port
        return [declared.get(leaf) for leaf in self.leaves]

    @property
    def output_port(self) -> Port | None:
        """The port that requires a memory format of the result, if one does."""
        ports = (kernel_of(op).declaration.output for op in self.ops)
        return min((p for p in ports if not p.agnostic), key=lambda p: p.pitched, default=None)


class Epilogue:
    """A fused group bound to memory. An anchor gets it as `out`, and `store` runs the rest."""

    def __init__(self, group: Group, views: Mapping[Value, View], results: Sequence[View]) -> None:
        self.group, self.views, self.results, self.view = group, views, results, results[0]
        self.shape = group.domain
        self.streamed = {leaf: views[leaf].broadcast(self.shape) for leaf in group.streamed}
        # LLVM would load these again and again, in case a store changed them.
        self._scalars = {x: views[x].origin.load() for x in group.streamed if set(x.shape) <= {1}}

    @property
    def addressed(self) -> list[View]:
        """The views that are read or written at each point."""
        return [*self.streamed.values(), self.view.broadcast(self.shape)]

    @property
    def layouts(self) -> list[Layout]:
        return [view.layout for view in self.addressed]

    @property
    def cost(self) -> int:
        return sum(kernel_of(op).cost for op in self.group.ops) + len(self.layouts)

    def at(self, value: Value, point: Point, known: dict[Value, Val]) -> Val:
        """Emit `value` at `point`. `known` caches the values already emitted there."""
        if value in self._scalars:
            return self._scalars[value]
        if value not in known:
            leaf = self.streamed.get(value)
            known[value] = leaf.load(point) if leaf else self._compute(value, point, known)
        return known[value]

    def _compute(self, value: Value, point: Point, known: dict[Value, Val]) -> Val:
        op = value.producer
        assert op is not None
        kernel = kernel_of(op)
        if kernel.form is Form.POINT:
            arguments: list[object] = [point, *(self.views[operand] for operand in op.operands)]
        else:
            arguments = [
                self.views[x] if x in self.group.tables else self.at(x, point, known)
                for x in op.operands
            ]
        task = current_task()
        task.place, task.point = self.group.ops.index(op), point
        result: Val = kernel.emit(*arguments, **op.attributes)
        return result

    def store(self, point: Point, anchor_value: Val) -> None:
        assert self.group.anchor is not None
        self.finish(point, {self.group.anchor.result: anchor_value})

    def finish(self, point: Point, known: dict[Value, Val]) -> None:
        known = dict(known)
        for result, view in zip(self.group.results, self.results, strict=True):
            view.store(point, self.at(result, point, known))
