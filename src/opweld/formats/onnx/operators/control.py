"""If, Loop and Scan."""

import itertools
from collections.abc import Sequence
from functools import partial

from opweld import opset
from opweld.dtypes import boolean
from opweld.errors import Error, Unsupported
from opweld.formats.integers import scalar
from opweld.formats.onnx.containers import Item, Kind, Optional, pieces
from opweld.formats.onnx.translation import Node, Subgraph, translates
from opweld.formats.questions import Undecided, decided, oracle
from opweld.ir import Value, check
from opweld.opset import literal, logical_and, loops
from opweld.opset.views import flipped, moved_axis, with_size


def _tensors(items: Sequence[Item | None]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    check(len(tensors) == len(items), "a value is a sequence or an optional, and must be a tensor")
    return tensors


def _assembled(kinds: Sequence[Kind], tensors: Sequence[Value]) -> list[Item]:
    remaining = iter(tensors)
    return [kind.assembled(remaining) for kind in kinds]


def _both_branches(condition: Value, *graphs: Subgraph) -> list[Item]:
    kinds: list[list[Kind]] = []

    def build(graph: Subgraph) -> list[Value]:
        results = graph()
        kinds.append(list(map(Kind.of, results)))
        optional = ([kind.is_optional for kind in each] for each in (kinds[0], kinds[-1]))
        check(next(optional) == next(optional), "the branches' results differ in count or kind")
        return [piece for result in results for piece in pieces(result)]

    with oracle().in_branches():
        tensors = opset.branch(condition, *(partial(build, graph) for graph in graphs))
    return _assembled(list(map(Kind.joined, *kinds)), tensors)


@translates("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Item]:
    """Branches that differ in rank, or of which one does not suit these shapes, become variants."""
    condition = scalar(condition)
    if opset.known_scalar(condition) is None:
        try:
            return _both_branches(condition, then_branch, else_branch)
        except (Undecided, Error) as obstacle:
            try:
                taken = decided(condition, "the condition")
            except Unsupported as varying:
                raise (obstacle if isinstance(obstacle, Error) else varying) from None
    else:
        taken = decided(condition, "the condition")
    return then_branch() if taken else else_branch()


@translates("Loop", containers=True)
def loop(
    trips: Value | None = None, condition: Value | None = None, *initial: Item, body: Subgraph
) -> list[Item]:
    """It is traced again until the kinds of the carried values hold all that a trip makes them."""
    kinds, count = list(map(Kind.of, initial)), len(initial)
    made: list[Kind] = []

    def goes_on(trip: Value, still: Item | None) -> Value:
        going = scalar(_tensors([still])[0]) if still else literal(True, boolean)
        return logical_and(going, opset.less(trip, scalar(trips))) if trips else going

    def taken_apart(items: Sequence[Item]) -> list[Value]:
        return list(itertools.chain(*map(Kind.pieces, kinds, items)))

    def step(trip: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        results = body(trip, literal(True, boolean), *_assembled(kinds, carried), trip=trip)
        check(len(results) > count, f"its body must give a condition and {count} values")
        still, *results = results
        made[:] = map(Kind.of, results[:count])
        if list(map(Kind.joined, kinds, made)) != kinds:
            raise _KindsGrew
        return goes_on(trip + 1, still), taken_apart(results[:count]), _tensors(results[count:])

    while True:
        try:
            first = goes_on(opset.tensor_of(0), condition)
            final, stacks = loops.stacking_loop(first, taken_apart(initial), step)
            break
        except _KindsGrew:
            kinds = list(map(Kind.joined, kinds, made))
    items = zip(_assembled(kinds, final), made, strict=True)
    return [
        *(
            x.taken() if isinstance(x, Optional) and not kind.is_optional else x
            for x, kind in items
        ),
        *stacks,
    ]


class _KindsGrew(Exception):
    pass


def _scan(body: Subgraph, states: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """Along the first axis of each input."""
    count = inputs[0].shape[0]
    inputs = [opset.reshape(x, shape=with_size(x.shape, 0, count)) for x in inputs]

    def step(trip: Value, *carried: Value) -> tuple[list[Value], list[Value]]:
        slices = (opset.gather(x, trip, axis=0) for x in inputs)
        results = _tensors(body(*carried, *slices, trip=trip))
        return results[: len(states)], results[len(states) :]

    return list(itertools.chain(*loops.scan(count, states, step)))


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

    def one_sample(tensors: Sequence[Value]) -> list[Value]:
        ways = zip(
            tensors[states:],
            each(scan_input_axes),
            each(scan_input_directions or directions),
            strict=False,
        )
        inputs = [moved_axis(flipped(x, axis) if back else x, axis, 0) for x, axis, back in ways]
        results = _scan(body, tensors[:states], inputs)
        ways = zip(
            results[states:], each(scan_output_axes), each(scan_output_directions), strict=False
        )
        return results[:states] + [
            moved_axis(flipped(x, 0) if back else x, 0, axis) for x, axis, back in ways
        ]

    if not is_batched:
        return one_sample(tensors)
    return loops.scan(
        tensors[0].shape[0],
        [],
        lambda i: ([], one_sample([opset.gather(x, i, axis=0) for x in tensors])),
    )[1]
