"""Shapes and ranges as frameworks spell them: with -1 for "the rest", and bounds that clamp."""

from collections.abc import Callable, Sequence

from opweld.dtypes import f64, i64
from opweld.ir import Size, Value, check, count_axis
from opweld.ir.sizes import at_most, ceil_div, clamp, floor_div, greatest, least, product
from opweld.opset.elementwise import absolute, as_dtype, ceil
from opweld.opset.indexing import pad
from opweld.opset.sources import iota, known_scalar, shortened, shortened_factors, size_of
from opweld.opset.views import broadcast_to, narrow, reshape, unsqueeze

_ENDLESS = 1 << 60  # exporters write "to the end" as a number past this


def _is(size: Size, number: int) -> Size:
    """1 if the size equals the number, and otherwise 0."""
    if at_most(number, size):
        return 1 - least(size - number, 1)
    return 1 - least(greatest(size - number, number - size), 1)


def reshaped(x: Value, given: Sequence[Size], for_zeros: Sequence[Size] = ()) -> Value:
    """A 0 stands for the size at its place in `for_zeros`, and -1 takes what is left."""
    rests = [_is(size, -1) for size in given]
    check(rests.count(1) < 2, "more than one size is -1")
    copied = (*for_zeros, *(0,) * len(given))
    entries = zip(given, copied, rests, strict=False)
    sizes = shortened_factors(n + _is(n, 0) * old + 2 * rest for n, old, rest in entries)
    left = shortened(floor_div(product(x.shape), product(sizes)))
    final = (n + rest * (left - 1) for n, rest in zip(sizes, rests, strict=True))
    return reshape(x, shape=tuple(shortened_factors(final)))


def tiled(x: Value, counts: Sequence[Size]) -> Value:
    """The shorter of the shape and the counts is led by ones."""
    x, counts = unsqueeze(x, range(len(counts) - x.rank)), [*[1] * (x.rank - len(counts)), *counts]
    spread = tuple(size for pair in zip(counts, x.shape, strict=True) for size in pair)
    copies = broadcast_to(unsqueeze(x, range(0, 2 * x.rank, 2)), shape=spread)
    return reshape(copies, shape=tuple(a * b for a, b in zip(counts, x.shape, strict=True)))


def pad_or_crop(
    x: Value, fill: Value, before: Sequence[Size], after: Sequence[Size], mode: str = "constant"
) -> Value:
    """A `pad` in which a negative width crops."""
    lows, highs = list(before), list(after)
    for axis, (size, low, high) in enumerate(zip(x.shape, before, after, strict=True)):
        if not (at_most(0, low) and at_most(0, high)):
            total, kept = low + size + high, greatest(size + least(low, 0) + least(high, 0), 0)
            x = narrow(x, axis=axis, start=greatest(-low, 0), count=kept)
            lows[axis] = least(greatest(low, 0), total)
            highs[axis] = total - kept - lows[axis]
    return pad(x, fill, before=tuple(lows), after=tuple(highs), mode=mode)


def is_negative(size: Size) -> Size:
    """1 or 0."""
    return 0 if at_most(0, size) else 1 if at_most(size, -1) else clamp(-size, 0, 1)


def from_start(index: Size, size: Size) -> Size:
    """A negative index counts from the end."""
    return index + size * is_negative(index)


def _bound(index: Size, size: Size) -> Size:
    """A slice's bound, where a negative one counts from the end. It is not yet clamped."""
    if at_most(_ENDLESS, index):
        return size
    if at_most(index, -_ENDLESS):
        return -1
    has_known_sign = at_most(0, index) or at_most(index, -1)
    return from_start(index if has_known_sign else clamp(index, -size - 1, size), size)


def slice_range(
    size: Size, start: Size, end: Size, step: int, tidy: Callable[[Size], Size] = lambda size: size
) -> tuple[Size, Size]:
    """The first index and the count of a slice along an axis. `tidy` sees no negative size."""
    start, end = _bound(start, size), _bound(end, size)
    if step > 0:
        start = tidy(clamp(start, 0, size))
        span = clamp(end, 0, size) - start
    else:
        start = tidy(clamp(start, 0, size - 1) + 1) - 1
        span = start - clamp(end, -1, size - 1)
    return start, tidy(greatest(ceil_div(span, abs(step)), 0))


def sliced(
    x: Value, axis: int, start: Size, end: Size, step: int = 1, *, as_python: bool = False
) -> Value:
    """Going backward from before the first element, ONNX takes that one, and Python none."""
    step, size = max(min(step, 1 << 40), -(1 << 40)), x.shape[count_axis(axis, x.rank)]
    first, count = slice_range(size, start, end, step, shortened)
    if as_python and step < 0 and not at_most(-1, start):
        count = shortened(count * clamp(_bound(start, size) + 1, 0, 1))
    return narrow(x, axis=axis, start=first, count=count, step=step)


def arithmetic_range(start: Value, limit: Value, delta: Value) -> Value:
    dtype = start.dtype
    start, limit, delta = (
        as_dtype(reshape(x, shape=()), dtype.computed) for x in (start, limit, delta)
    )
    step = known_scalar(delta)
    if start.dtype.is_float:
        low, high, stride = (as_dtype(x, f64) for x in (start, limit, delta))
        count = size_of(as_dtype(ceil((high - low) / stride), i64))
    elif isinstance(step, int):
        check(step, "the step is 0")
        first, stop = (size_of(as_dtype(x, i64)) for x in (start, limit))
        count = ceil_div((stop - first) * (1 if step > 0 else -1), abs(step))
    else:
        span, stride = as_dtype(limit, i64) - as_dtype(start, i64), as_dtype(delta, i64)
        count = size_of((span + stride - stride / absolute(stride)) / stride)
    steps = as_dtype(iota(count=greatest(count, 0)), start.dtype)
    return as_dtype(start + steps * delta, dtype)
