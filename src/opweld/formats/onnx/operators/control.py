"""If, Loop and Scan."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from opweld import opset
from opweld.dtypes import DType, boolean
from opweld.errors import Error, Unsupported
from opweld.formats.common.control import branch_or_variant
from opweld.formats.common.size_operands import scalar
from opweld.formats.common.specialiser import decided, specialiser
from opweld.formats.onnx.containers import Item, Kind, NoItems, Optional, checked, pieces
from opweld.formats.onnx.interface import type_name
from opweld.formats.onnx.table import Node, Subgraph, translates
from opweld.ir import Malformed, Shape, Size, Value, check
from opweld.opset import literal, logical_and, loops
from opweld.opset.indexing import filled
from opweld.opset.retracing import Notes
from opweld.opset.views import flipped, moved_axis, with_size
from opweld.runtime.image import UNKNOWN_DTYPE, TensorInfo

Build = Callable[[], Sequence[Item]]


def _tensors(items: Sequence[Item | None]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    check(len(tensors) == len(items), "a value is a sequence or an optional, and must be a tensor")
    return tensors


def _assembled(kinds: Sequence[Kind], tensors: Sequence[Value]) -> list[Item]:
    remaining = iter(tensors)
    return [kind.assembled(remaining) for kind in kinds]


def _both_branches(condition: Value, *graphs: Build) -> list[Item]:
    kinds: list[list[Kind]] = []

    def build(graph: Build) -> list[Value]:
        results = graph()
        kinds.append(list(map(Kind.of, results)))
        first, last = kinds[0], kinds[-1]
        if [kind.ranks is None for kind in first] != [kind.ranks is None for kind in last]:
            raise Malformed("the branches' results differ in count, or in which are sequences")
        alike = [kind.is_optional for kind in first] == [kind.is_optional for kind in last]
        check(alike, "only one branch gives an optional")
        return [piece for result in results for piece in pieces(result)]

    tensors = opset.branch(condition, *(partial(build, graph) for graph in graphs))
    return _assembled(list(map(Kind.joined, *kinds)), tensors)


def _failing_if(condition: Value, obstacle: Error, items: Sequence[Item]) -> list[Item]:
    """In place of a region that could not be built, a check that the run never enters it."""
    reason = str(obstacle).partition("\n")[0]
    return [checked(item, opset.logical_not(condition), reason) for item in items]


def _branch_by_trip(condition: Value, then_branch: Build, else_branch: Build) -> list[Item]:
    """An `If` whose condition changes within a loop, so that it must be tested at run time."""
    unfit: list[Build] = []

    def build(graph: Build) -> Sequence[Item]:
        try:
            return graph()
        except Error:
            unfit.append(graph)
            raise

    try:
        return _both_branches(condition, partial(build, then_branch), partial(build, else_branch))
    except (Unsupported, Malformed):
        raise
    except Error as obstacle:
        if not unfit:
            raise Unsupported(
                f"{obstacle}, so the condition must be the same on every trip of a loop"
            ) from None
        if unfit[0] is then_branch:
            return _failing_if(condition, obstacle, else_branch())
        return _failing_if(opset.logical_not(condition), obstacle, then_branch())


def _check_declarations(first: Sequence[TensorInfo], second: Sequence[TensorInfo]) -> None:
    """The branches' declared outputs must agree, even if this variant builds only one branch."""
    if len(first) != len(second):
        raise Malformed(f"the branches' results differ in count, {len(first)} and {len(second)}")
    for a, b in zip(first, second, strict=True):
        if UNKNOWN_DTYPE not in (a.dtype, b.dtype) and type_name(a) != type_name(b):
            raise Malformed(
                f"the branches' results differ in dtype, {type_name(a)} and {type_name(b)}"
            )


@translates("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    _check_declarations(then_branch.declared_outputs, else_branch.declared_outputs)
    return branch_or_variant(
        scalar(condition),
        then_branch,
        else_branch,
        _both_branches,
        by_trip=_branch_by_trip,
        fatal=(Malformed,),
    )


def _unless_idle(
    build: Build, enters: Value, initial: Sequence[Item], stacked: Sequence[TensorInfo]
) -> list[Item]:
    """Build a loop. A body that does not suit this call is no fault if the loop makes no trip."""
    consulted = specialiser().consulted
    try:
        return list(build())
    except Malformed:
        raise
    except Error as obstacle:
        is_of_this_call = isinstance(obstacle, NoItems) or (
            specialiser().consulted > consulted and not isinstance(obstacle, Unsupported)
        )
        if not (is_of_this_call or opset.known_scalar(enters) == 0):
            raise
        idle = [*initial, *map(_empty_stack, stacked)]
        if specialiser().varies(enters):
            return _failing_if(enters, obstacle, idle)
        if decided(enters, "whether there is any trip"):
            raise
        return idle


def _declared_shape(item: TensorInfo) -> Shape:
    """A name that the model's inputs give to a size stands for that size, and any other for 0."""
    named: dict[str | None, Size] = {size.name: size for size in specialiser().input_sizes}
    return tuple(size if isinstance(size, int) else named.get(size, 0) for size in item.shape)


def _empty_stack(item: TensorInfo) -> Value:
    dtype = DType.f32 if item.dtype == UNKNOWN_DTYPE else DType.named(item.dtype)
    return filled((0, *_declared_shape(item)), 0, dtype)


def _as_declared(number: Value, info: TensorInfo, rank: int = 0) -> Value:
    """A body may take its counter and its condition as vectors of one element."""
    return opset.reshape(number, shape=(1,) * (len(info.shape) if info.is_ranked else rank))


@translates("Loop", containers=True)
def loop(
    trips: Value | None = None, condition: Value | None = None, *initial: Item, body: Subgraph
) -> list[Item]:
    """It is traced again until the kinds of the carried values hold all that a trip makes them."""
    kinds, count = list(map(Kind.of, initial)), len(initial)
    notes = Notes.of_next_loop(*kinds)
    kinds = notes.found = notes.found or kinds
    made: list[Kind] = []
    check(len(body.declared_inputs) > 1, "its body must take a counter and a condition")
    rank_of_condition = _tensors([condition])[0].rank if condition else 0
    stacked = body.declared_outputs[1 + count :]
    shapes = list(map(_declared_shape, stacked))

    def goes_on(trip: Value, still: Item | None) -> Value:
        going = scalar(_tensors([still])[0]) if still else literal(True, boolean)
        return logical_and(going, opset.less(trip, scalar(trips))) if trips else going

    def taken_apart(items: Sequence[Item]) -> list[Value]:
        return list(itertools.chain(*map(Kind.pieces, kinds, items)))

    def step(trip: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        counter = _as_declared(trip, body.declared_inputs[0])
        going = _as_declared(literal(True, boolean), body.declared_inputs[1], rank_of_condition)
        results = body(counter, going, *_assembled(kinds, carried), trips=[trip])
        check(len(results) > count, f"its body must give a condition and {count} values")
        still, *results = results
        made[:] = map(Kind.of, results[:count])
        if list(map(Kind.joined, kinds, made)) != kinds:
            raise _KindsGrew
        return goes_on(trip + 1, still), taken_apart(results[:count]), _tensors(results[count:])

    def build() -> list[Item]:
        while True:
            try:
                with notes.tracing():
                    final, stacks = loops.stacking_loop(first, taken_apart(initial), step, shapes)
                break
            except _KindsGrew:
                kinds[:] = list(map(Kind.joined, kinds, made))
        items = zip(_assembled(kinds, final), made, strict=True)
        return [
            *(
                x.taken() if isinstance(x, Optional) and not kind.is_optional else x
                for x, kind in items
            ),
            *stacks,
        ]

    first = goes_on(opset.tensor_of(0), condition)
    return _unless_idle(build, first, initial, stacked)


class _KindsGrew(Exception):
    """A trip changed the `Kind` of a carried value, so the loop must be traced again."""


def _scan(
    body: Subgraph, states: Sequence[Value], inputs: Sequence[Value], sample: Sequence[Value]
) -> list[Value]:
    """Along the first axis of each input. `sample` is its place in a batch, if it has one."""
    count = inputs[0].shape[0]
    inputs = [opset.reshape(x, shape=with_size(x.shape, 0, count)) for x in inputs]

    def step(trip: Value, *carried: Value) -> tuple[list[Value], list[Value]]:
        slices = (opset.gather(x, trip, axis=0) for x in inputs)
        results = _tensors(body(*carried, *slices, trips=[*sample, trip]))
        return results[: len(states)], results[len(states) :]

    def build() -> list[Value]:
        shapes = list(map(_declared_shape, stacked))
        return list(itertools.chain(*loops.scan(count, states, step, shapes)))

    stacked = body.declared_outputs[len(states) :]
    enters = opset.less(0, opset.tensor_of(count))
    return _tensors(_unless_idle(build, enters, states, stacked))


@translates("Scan")
def scan(
    *operands: Value | None,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    node: Node,
) -> Sequence[Value]:
    is_batched = node.opset < 9
    if is_batched and operands[:1] != (None,):
        raise Unsupported("sequence_lens is not supported; opset 9 dropped it")
    tensors = _tensors(operands[is_batched:])
    check(0 < num_scan_inputs <= len(tensors), f"cannot scan {num_scan_inputs} of its inputs")
    states = len(tensors) - num_scan_inputs

    def each(numbers: Sequence[int]) -> itertools.chain[int]:
        return itertools.chain(numbers, itertools.repeat(0))

    def one_sample(tensors: Sequence[Value], *sample: Value) -> list[Value]:
        ways = zip(
            tensors[states:],
            each(scan_input_axes),
            each(scan_input_directions or directions),
            strict=False,
        )
        inputs = [moved_axis(flipped(x, axis) if back else x, axis, 0) for x, axis, back in ways]
        results = _scan(body, tensors[:states], inputs, sample)
        ways = zip(
            results[states:], each(scan_output_axes), each(scan_output_directions), strict=False
        )
        return results[:states] + [
            moved_axis(flipped(x, 0) if back else x, 0, axis) for x, axis, back in ways
        ]

    if not is_batched:
        return one_sample(tensors)
    shapes = list(map(_declared_shape, body.declared_outputs))
    shapes[states:] = [(0, *shape) for shape in shapes[states:]]
    return loops.scan(
        tensors[0].shape[0],
        [],
        lambda i: ([], one_sample([opset.gather(x, i, axis=0) for x in tensors], i)),
        shapes,
    )[1]
