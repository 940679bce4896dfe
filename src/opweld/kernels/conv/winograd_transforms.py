"""Winograd's three transforms, as routines that all layers with the same points share.

Each works on a patch of vectors, numbered in row-major order. A vector runs along the channels.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr, stack
from opweld.dsl.routine import WORDS, PointerTo, Routine
from opweld.dsl.values import Int, Val, fma
from opweld.dtypes import f32, i64
from opweld.kernels.core.rows import Rows
from opweld.opset.windows import Ints
from opweld.opset.winograd import POINTS, filter_transform, finite_points

_FLOATS = PointerTo(f32)

Step = tuple[int, Callable[[Sequence[Val]], list[Val]]]  # an axis's size, and its transform


def _combined(factors: Sequence[float], terms: Sequence[Val]) -> Val:
    (factor, total), *rest = sorted(
        ((f, x) for f, x in zip(factors, terms, strict=False) if f), key=lambda pair: pair[0] != 1
    )
    total = total if factor == 1 else total * factor
    for factor, term in rest:
        total = total + term if factor == 1 else fma(term, factor, total)
    return total


def _evaluated(inputs: Sequence[Val]) -> list[Val]:
    """The input transform. A point and its negative share their even and odd terms."""

    def vanishing(*kept: float) -> list[float]:
        roots = [point for point in finite_points(len(inputs)) if point not in kept]
        return list(map(float, np.polynomial.polynomial.polyfromroots(roots).round(12)))

    values = [_combined(vanishing(0), inputs)]
    for point in POINTS[len(inputs)]:
        odd, even = (_combined(vanishing(point, -point), inputs[shift:]) for shift in (0, 1))
        values += [fma(odd, point, even), fma(odd, -point, even)]
    return [*values, _combined(vanishing(), inputs)]


def _interpolated(taps: int, products: Sequence[Val]) -> list[Val]:
    at_zero, *middle, at_infinity = products
    pairs = [(a + b, a - b) for a, b in zip(middle[::2], middle[1::2], strict=True)]
    outputs = [
        _combined([point**i for point in POINTS[len(products)]], [pair[i % 2] for pair in pairs])
        for i in range(len(products) - taps + 1)
    ]
    return [outputs[0] + at_zero, *outputs[1:-1], outputs[-1] + at_infinity]


def _spread(count: int, taps: Sequence[Val]) -> list[Val]:
    return [_combined(row, taps) for row in filter_transform(count, len(taps)).tolist()]


def _along_each_axis(
    steps: Sequence[Step],
    read: Callable[[Val], Val],
    write: Callable[[Val, Val], None],
    outer: int = 1,
) -> None:
    (size, transform), *rest = [step for step in steps if step[0] > 1]
    inner = math.prod(size for size, _ in rest)
    with loop(outer) as i, loop(inner) as j:
        line = transform([read(i * (size * inner) + j + k * inner) for k in range(size)])
        lanes, made = line[0].lanes, len(line)
        between = Rows(stack(f32, outer * made * inner * lanes), lanes) if rest else None
        for k, value in enumerate(line):
            place = i * (made * inner) + j + k * inner
            between.row(place).store(value) if between else write(place, value)
    if between:
        _along_each_axis(rest, lambda k: between.row(k).load(lanes), write, outer * made)


def _name(kind: str, *numbers: int) -> str:
    return "_".join(map(str, ("opweld_winograd", kind, *numbers)))


@cache
def input_transform(points: Ints) -> Routine:
    """`table` has the address of each pixel of the patch."""

    def body(table: Ptr, channels: Val, first: Ptr, pitch: Val) -> None:
        lanes, planes = target().tiling.lanes(f32), Rows(first, pitch)

        def some_channels(c: Val, count: Int) -> None:
            _along_each_axis(
                [(size, _evaluated) for size in points],
                lambda k: (Ptr.at(table[k], f32) + c).load(lanes, count),
                lambda k, value: (planes.row(k) + c).store(value),
            )

        vectors(channels, lanes, some_channels)

    return Routine(_name("inputs", *points), [WORDS, i64, _FLOATS, i64], body=body)


def _between_planes(name: str, steps: Sequence[Step]) -> Routine:
    def body(source: Ptr, pitch: Val, destination: Ptr, to_pitch: Val, length: Val) -> None:
        lanes = target().tiling.lanes(f32)
        with loop(0, length, lanes) as c:
            _along_each_axis(
                steps,
                lambda k: (source + k * pitch + c).load(lanes),
                lambda k, value: (destination + k * to_pitch + c).store(value),
            )

    return Routine(name, [_FLOATS, i64, _FLOATS, i64, i64], body=body)


@cache
def output_transform(points: Ints, window: Ints) -> Routine:
    steps = [(n, partial(_interpolated, taps)) for n, taps in zip(points, window, strict=True)]
    return _between_planes(_name("products", *points, *window), steps)


@cache
def weight_transform(points: Ints, window: Ints) -> Routine:
    steps = [(taps, partial(_spread, n)) for n, taps in zip(points, window, strict=True)]
    return _between_planes(_name("filters", *points, *window), steps)
