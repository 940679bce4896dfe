"""Operations with regions: branches, loops, and groups that compile to one kernel.

Where branches or trips disagree on a size, the type has a symbol that the operation (or the
loop's body) defines.
"""

from collections.abc import Callable, Collection, Sequence

from opweld.dtypes import boolean
from opweld.errors import Error
from opweld.ir import (
    Block,
    Invalid,
    Malformed,
    Operation,
    Region,
    Symbol,
    TensorType,
    Trait,
    Value,
    check,
    current_builder,
    structural,
)
from opweld.ir.sizes import substitute
from opweld.opset.retracing import Notes

_CONDITION = TensorType(boolean, ())


def _only_block(region: Region, name: str) -> Block:
    check(len(region.blocks) == 1, f"the {name} has {len(region.blocks)} blocks, not one")
    return region.blocks[0]


def _check_fit(
    given: Sequence[Value], declared: Sequence[Value], free: Collection[Symbol], what: str
) -> None:
    """Each given value has the declared type, but for sizes that are `free` to vary."""
    check(len(given) == len(declared), f"{what} {len(given)} values, not {len(declared)}")
    for value, slot in zip(given, declared, strict=True):
        fits = (value.dtype, value.rank) == (slot.dtype, slot.rank) and all(
            size == wanted or wanted in free
            for size, wanted in zip(value.shape, slot.shape, strict=True)
        )
        check(fits, f"{what} {value.type} where {slot.type} is expected")
    sizes = [size for slot in declared for size in slot.shape]
    for symbol in free:
        once = sizes.count(symbol) == 1 and not symbol.signed
        check(once, f"the size {symbol} must stand for exactly one axis")


def _check_condition(condition: Value) -> None:
    check(condition.type == _CONDITION, f"the condition is {condition.type}, not {_CONDITION}")


def _check_branches(op: Operation) -> None:
    check(len(op.regions) == 2, f"has {len(op.regions)} regions, not two")
    for region, name in zip(op.regions, op.definition.region_names, strict=True):
        if region.blocks or op.results or region is op.regions[0]:
            block = _only_block(region, name)
            check(not block.arguments and not block.defines, f"the {name} takes no arguments")
            _check_fit(block.yielded, op.results, op.defines, f"the {name} yields")


@structural(regions=_check_branches, region_names=("true region", "false region"))
def if_(condition: Value) -> None:
    """Runs one of its two regions, and gives what that yields."""
    _check_condition(condition)


def _body(op: Operation) -> Block:
    check(len(op.regions) == 1, f"has {len(op.regions)} regions, not one")
    return _only_block(op.regions[0], "body")


def _check_carried(op: Operation) -> None:
    _check_fit(op.operands[1:], op.results, op.defines, "without a trip, the loop ends with")


def _check_loop(op: Operation) -> None:
    body = _body(op)
    check(body.yielded, "the body must yield a condition first")
    _check_condition(body.yielded[0])
    _check_fit(op.operands[1:], body.arguments, body.defines, "the loop starts with")
    _check_fit(body.yielded[1:], body.arguments, body.defines, "the body carries")
    _check_fit(body.arguments, op.results, op.defines, "the loop ends with")
    for argument, result in zip(body.arguments, op.results, strict=True):
        varying = [size in body.defines for size in argument.shape]
        alike = varying == [size in op.defines for size in result.shape]
        check(alike, f"{result.type} and {argument.type} must vary in the same axes")


@structural(signature=_check_carried, regions=_check_loop, region_names=("body",))
def while_(condition: Value, *initial: Value) -> None:
    """While the condition holds, runs its body, which yields the next condition and values."""
    _check_condition(condition)


def _check_group(op: Operation) -> None:
    check(not op.defines and not _body(op).defines, "defines no sizes")
    _check_fit(op.operands, _body(op).arguments, (), "is given")
    _check_fit(_body(op).yielded, op.results, (), "the body yields")


@structural(regions=_check_group, region_names=("body",), traits=Trait.INTERNAL)
def fused(*operands: Value) -> None:
    """Its body, as one kernel."""


def _loosen(
    types: Sequence[TensorType], others: Sequence[Value], free: list[Symbol], what: str
) -> list[TensorType]:
    """`types`, with a fresh symbol (added to `free`) wherever `others` have another size."""
    if len(types) != len(others):
        raise Malformed(f"{what} differ in count, {len(types)} and {len(others)}")
    pairs = list(zip(types, others, strict=True))
    # Dtypes come first: variants can settle a difference in rank, and must not hide one of these.
    for type, other in sorted(pairs, key=lambda pair: pair[0].dtype is pair[1].dtype):
        if (type.dtype, len(type.shape)) != (other.dtype, other.rank):
            fault = Invalid if type.dtype is other.dtype else Malformed
            raise fault(f"{what} differ in dtype or rank, {type} and {other.type}")
    loose = []
    for type, other in pairs:
        shape = list(type.shape)
        for axis, size in enumerate(other.shape):
            if size != shape[axis] and shape[axis] not in free:
                free.append(Symbol.fresh())
                shape[axis] = free[-1]
        loose.append(TensorType(type.dtype, tuple(shape)))
    return loose


def branch(
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> tuple[Value, ...]:
    """Build an `if` from a function for each branch."""
    builder = current_builder()
    blocks: list[Block] = []
    free: list[Symbol] = []
    try:
        for body in (if_true, if_false):
            blocks.append(builder.fill(Block(), body))
        first, second = (block.yielded for block in blocks)
        types = _loosen([value.type for value in first], second, free, "the branches' results")
    except Error:
        for block in blocks:
            block.erase()
        raise
    regions = [Region([block]) for block in blocks]
    return builder.create(if_, [condition], types=types, regions=regions, defines=free).results


def loop(
    condition: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> tuple[Value, ...]:
    """Build a `while`. `body` maps the carried values to the next condition and values."""
    return loop_around(traced_body(initial, body), condition, initial)


def traced_body(initial: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Block:
    """It is traced again until every size that a trip changes has become a symbol."""
    notes = Notes.of_next_loop(*((x.dtype, x.rank) for x in initial))
    symbols = {place: Symbol.fresh() for place in notes.found}  # by a value's index, and its axis
    varying = list(symbols.values())
    types = [
        TensorType(x.dtype, tuple(symbols.get((i, axis), n) for axis, n in enumerate(x.shape)))
        for i, x in enumerate(initial)
    ]
    while True:
        notes.found = [
            (i, axis) for i, x in enumerate(types) for axis, n in enumerate(x.shape) if n in varying
        ]
        with notes.tracing():
            block = current_builder().fill(Block(types, varying), body)
        try:
            loose = _loosen(types, block.yielded[1:], varying, "the values before and after a trip")
        except Error:
            block.erase()
            raise
        if loose == types:
            return block
        block.erase()
        types = loose


def loop_around(body: Block, condition: Value, initial: Sequence[Value]) -> tuple[Value, ...]:
    final = {symbol: Symbol.fresh() for symbol in body.defines}
    results = [TensorType(x.dtype, substitute(x.shape, final)) for x in body.arguments]
    builder, operands = current_builder(), [condition, *initial]
    return builder.create(
        while_, operands, types=results, regions=[Region([body])], defines=list(final.values())
    ).results
