"""Fusion: grouping operations that one kernel can compute without storing the intermediates.

A group grows backward from its one result, and takes in a producer only once all of that
producer's users are inside. Groups around a matmul, convolution or attention are formed first, so
that bias, activation and residual go to their epilogue and not to a reduction that follows.
"""

import heapq
from collections.abc import Container
from typing import NamedTuple

from opweld.ir import Block, Builder, Location, Module, Operation, Region, Shape, Value
from opweld.ir.sizes import product
from opweld.kernels.core.group import is_scalar_source
from opweld.kernels.core.registry import Form, form_of, kernel_of
from opweld.opset import cast, constant, is_constant
from opweld.opset.control import fused
from opweld.opset.quantised import dequantise
from opweld.passes.portable.simplify import remove_dead_code
from opweld.passes.target.aliases import view_root

_CHEAP = 10  # cycles per vector
_LARGEST_GROUP = 64  # operations; past this, compiling costs more than the memory traffic saved


class _Domain(NamedTuple):
    """The shape that a group's loops walk, and the axes that it reduces, if it does."""

    shape: Shape
    axes: tuple[int, ...] | None = None


def fuse(module: Module) -> None:
    _dequantise_at_each_use(module)
    for block in [module.body, *(inner for op in module.body.walk() for inner in op.blocks)]:
        _Fuser(block).run()
    remove_dead_code(module)


def _can_fuse_operands(op: Operation) -> bool:
    return form_of(op) in (Form.ELEMENT, Form.REDUCTION)


def _widens_bytes(op: Operation) -> bool:
    """Whether it dequantises for users that could all read the bytes instead."""
    return op.definition is dequantise and all(map(_can_fuse_operands, op.result.users))


def _dequantise_at_each_use(module: Module) -> None:
    for op in filter(_widens_bytes, list(module.walk())):
        for user, place in list(op.result.uses)[1:]:
            with Builder.at(user):
                user.set_operand(place, dequantise(*op.operands))


class _Fuser:
    def __init__(self, block: Block) -> None:
        self.ops = list(block)
        self.position = {op: i for i, op in enumerate(self.ops)}
        self.forms: dict[Operation, Form] = {}
        self.domains: dict[Operation, _Domain] = {}
        self.after_anchor: set[Operation] = set()
        self.updates: dict[Value, list[int]] = {}  # the positions of those that change a value
        for op in self.ops:
            form = form_of(op)
            if form is Form.UPDATE:
                self.updates.setdefault(view_root(op.operands[0]), []).append(self.position[op])
            if form and op.definition is not constant and not is_scalar_source(op):
                self._survey(op, form)

    def _survey(self, op: Operation, form: Form) -> None:
        self.forms[op], self.domains[op] = form, _Domain(op.results[0].shape)
        if form is Form.REDUCTION:
            self.domains[op] = _Domain(op.operands[0].shape, op.attributes["axes"])
        elif form is Form.ANCHOR:
            self.after_anchor.add(op)
        elif form is Form.ELEMENT:
            alike = (x.producer for x in op.operands if x.shape == op.result.shape)
            for producer in filter(None, alike):
                if producer in self.after_anchor:
                    self.after_anchor.add(op)
                # Work on a reduction's result belongs to the rows that it came from.
                if producer in self.domains and self.domains[producer].axes is not None:
                    self.domains[op] = self.domains[producer]

    def run(self) -> None:
        groups = []
        for op in reversed(self.ops):
            is_end = self.forms.get(op) is Form.ELEMENT and op in self.after_anchor
            if is_end and not _widens_bytes(op) and (members := self._around_anchor(op)):
                groups.append(self._claim(members))
        for op in reversed(self.ops):
            if self.forms.get(op) in (Form.ELEMENT, Form.REDUCTION):
                groups.append(
                    self._claim(self._grow(op, {Form.ELEMENT, Form.REDUCTION, Form.POINT}))
                )
        totals: dict[Value, list[Operation]] = {}  # those of one tensor, which one pass can find
        for members in groups:
            if len(members) == 1 and _reduces_all(members[0]):
                totals.setdefault(members[0].operands[0], []).insert(0, members[0])
            else:
                _outline(members, members[-1:])
        for siblings in totals.values():
            _outline(siblings, siblings)

    def _around_anchor(self, root: Operation) -> list[Operation]:
        """The group, if it has an anchor. Other anchors keep the work that makes their bytes."""
        members = self._grow(root, allowed := {Form.ELEMENT, Form.ANCHOR})
        own: set[Operation | None] = set()
        for op in members:
            if self.forms[op] is Form.ANCHOR or any(x.producer in own for x in op.operands):
                own.add(op)
        others = self.after_anchor.intersection(members) - own
        stops = {op for op in others if op.result.dtype.bytes == 1}
        return [] if not own else self._grow(root, allowed, stops) if stops else members

    def _claim(self, members: list[Operation]) -> list[Operation]:
        for member in members:
            del self.forms[member]
        return members

    def _grow(
        self, root: Operation, allowed: set[Form], stops: Container[Operation] = ()
    ) -> list[Operation]:
        reduces = Form.REDUCTION in allowed
        domain = self.domains[root] if reduces else _Domain(root.result.shape)
        members: list[Operation] = []
        open_to_producers: set[Operation] = set()
        pending = [-self.position[root]]
        while pending and len(members) < _LARGEST_GROUP:
            op = self.ops[-heapq.heappop(pending)]
            form = self.forms[op]
            if op in members or op in stops or form not in allowed:
                continue
            shape, axes = self.domains[op] if reduces else _Domain(op.result.shape)
            fits = shape == domain.shape and (None in (axes, domain.axes) or axes == domain.axes)
            private = op is root or open_to_producers.issuperset(op.result.users)
            if not (fits and private):
                continue
            if form is Form.POINT and domain.axes is not None and kernel_of(op).cost > _CHEAP:
                continue  # each pass over a row would compute it again
            if self._would_pass_an_update(op, root):
                continue
            members.append(op)
            domain = domain if axes is None else _Domain(shape, axes)
            if form is Form.ANCHOR:
                allowed = allowed - {Form.ANCHOR}
            elif form is not Form.POINT:
                open_to_producers.add(op)
                for operand in op.operands:
                    if operand.producer in self.forms:
                        heapq.heappush(pending, -self.position[operand.producer])
        return members[::-1]

    def _would_pass_an_update(self, op: Operation, root: Operation) -> bool:
        """Whether a group that runs at `root` would make an update keep what it overwrites."""
        updates = (each for x in op.operands for each in self.updates.get(view_root(x), ()))
        return any(self.position[op] < each < self.position[root] for each in updates)


def _reduces_all(op: Operation) -> bool:
    return form_of(op) is Form.REDUCTION and len(op.attributes["axes"]) == op.result.rank


def _must_round(op: Operation) -> bool:
    """Half types are computed in float32 within a model's node, but rounded between nodes."""
    dtype, nodes = op.result.dtype, op.location.nodes
    if dtype.computed is dtype or op.definition is cast:
        return False
    return not nodes or any(user.location.nodes != nodes for user in op.result.users)


def _outline(members: list[Operation], roots: list[Operation]) -> None:
    """Replace the operations with one `fused`, which has its own copy of each scalar they use."""
    outside = dict.fromkeys(x for op in members for x in op.operands if x.producer not in members)
    pinned = {x for op in members if form_of(op) in (Form.POINT, Form.ANCHOR) for x in op.operands}
    if all(product(x.shape) == 1 for x in outside) and product(roots[0].result.shape) == 1:
        # Work on single numbers, such as scales, gains nothing from constants in its code.
        pinned |= {x for x in outside if is_constant(x) and x.dtype.is_float}
    scalars = [
        x.producer
        for x in outside
        if x.producer and x not in pinned and is_scalar_source(x.producer)
    ]
    leaves = [x for x in outside if x.producer not in scalars]
    if len(members) + len(scalars) == 1:
        return

    def body(*arguments: Value) -> list[Value]:
        inner = dict(zip(leaves, arguments, strict=True))
        for op in (*scalars, *members):
            block.insert(op.clone(inner))
            if op in members and op not in roots and _must_round(op):
                inner[op.result] = cast(inner[op.result], to=op.result.dtype)
        for leaf, argument in zip(leaves, arguments, strict=True):
            argument.name = leaf.name
        return [inner[root.result] for root in roots]

    block = Block(leaf.type for leaf in leaves)
    builder = Builder.at(roots[0])
    builder.location = Location.merge(op.location for op in members)
    regions = [Region([builder.fill(block, body)])]
    types = [root.result.type for root in roots]
    results = builder.create(fused, leaves, types=types, regions=regions).results
    for root, result in zip(roots, results, strict=True):
        root.result.replace_with(result)
    for op in reversed(members):
        op.erase()
