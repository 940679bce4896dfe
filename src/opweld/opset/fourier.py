"""The discrete Fourier transform, in n log n steps at every length.

A static length with small factors is a few matrix products. Any other is Bluestein's convolution.
"""

import math
from typing import NamedTuple

from opweld.dtypes import DType, f64, i64
from opweld.ir import Shape, Size, Value
from opweld.ir.sizes import least, product
from opweld.opset import elementwise as e
from opweld.opset.bitwise import shift_left
from opweld.opset.control import loop
from opweld.opset.indexing import concat, gather, padded, positions, stack
from opweld.opset.libm import C_FUNCTIONS, fmod
from opweld.opset.sources import iota, literal, size_of, tensor_of
from opweld.opset.views import chunks, moved_axis, narrow, pick, reshape, swap_last

_LARGEST_RADIX = 32


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    def times(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def reshaped(self, shape: Shape) -> "Complex":
        return Complex(*(reshape(part, shape=shape) for part in self))


def _turned(steps: Value, whole: Size, dtype: DType) -> Complex:
    """exp(-2πi · steps / whole)."""
    period = e.maximum(tensor_of(whole), 1)
    angle = e.as_dtype(fmod(steps, period), f64) * (-2 * math.pi / e.as_dtype(period, f64))
    return Complex(e.as_dtype(e.cos(angle), dtype), e.as_dtype(e.sin(angle), dtype))


def _table(rows: int, columns: int, whole: int, dtype: DType) -> Complex:
    return _turned(positions((rows, columns), 0) * positions((rows, columns), 1), whole, dtype)


def _radices(length: int) -> list[int] | None:
    if length <= _LARGEST_RADIX:
        return [length]
    radix = next((r for r in range(_LARGEST_RADIX, 1, -1) if length % r == 0), None)
    rest = _radices(length // radix) if radix else None
    return [radix, *rest] if radix and rest else None


def _by_radices(z: Complex, radices: list[int]) -> Complex:
    """Cooley and Tukey's split of the last axis into a matrix of `radix` columns."""
    (radix, *others), dtype, shape = radices, z.real.dtype, z.real.shape
    if others:
        rest = math.prod(others)
        columns = Complex(*map(swap_last, z.reshaped((*shape[:-1], rest, radix))))
        twisted = _by_radices(columns, others).times(_table(radix, rest, radix * rest, dtype))
        z = Complex(*map(swap_last, twisted))
    (a, b), (c, d) = z, _table(radix, radix, radix, dtype)
    z = Complex(a @ c - b @ d, a @ d + b @ c)
    return Complex(*map(swap_last, z)).reshaped(shape) if others else z


def _by_halves(z: Complex) -> Complex:
    """A radix-2 FFT, for a length that is a power of two and known only at run time."""
    rows, length = shape = z.real.shape

    def trip(done: Value, *parts: Value) -> list[Value]:
        count = size_of(done, signed=False)
        half = length // (2 * count)
        halves = (
            chunks(part, 2, [half, half])
            for part in Complex(*parts).reshaped((rows, count, 2 * half))
        )
        even, odd = map(Complex._make, zip(*halves, strict=True))
        odd = odd.times(_turned(positions((count, 1), 0), 2 * count, odd.real.dtype))
        joined = Complex(*(concat(a + b, a - b, axis=1) for a, b in zip(even, odd, strict=True)))
        return [e.less(2 * done, tensor_of(length)), 2 * done, *joined.reshaped(shape)]

    one = literal(1, i64)
    return Complex(*loop(e.less(one, tensor_of(length)), [one, *z], trip)[1:])


def _by_convolution(z: Complex) -> Complex:
    """Since jk = (j² + k² − (k − j)²) / 2, it is a convolution, which can have any length."""
    length, dtype = z.real.shape[1], z.real.dtype
    shortest = e.maximum(tensor_of(2 * length - 1, f64), 1)
    bits = e.as_dtype(e.ceil(C_FUNCTIONS["log2"](shortest)), i64)
    wide = size_of(shift_left(literal(1, i64), bits), signed=False)

    def forward(each: Complex) -> Complex:
        return fourier(each) if isinstance(wide, int) else _by_halves(each)

    place = iota(count=wide)
    distance = e.minimum(place, tensor_of(wide) - place)
    chirp = _turned(iota(count=length) * iota(count=length), 2 * length, dtype)
    response = _turned(distance * distance, 2 * length, dtype).conjugate().reshaped((1, wide))
    signal = Complex(*(padded(part, 1, 0, wide - length) for part in z.times(chirp)))
    back = forward(forward(signal).times(forward(response)).conjugate()).conjugate()
    kept = (narrow(part, axis=1, start=0, count=length) / tensor_of(wide, dtype) for part in back)
    return Complex(*kept).times(chirp)


def fourier(z: Complex, *, inverse: bool = False) -> Complex:
    """Transforms each row of a matrix. The inverse is not divided by the length."""
    if inverse:
        return fourier(z.conjugate()).conjugate()
    length = z.real.shape[1]
    radices = _radices(length) if isinstance(length, int) else None
    if radices:
        return _by_radices(z, radices)
    # Three transforms of over twice the length would lose too many digits in float32.
    wide = _by_convolution(Complex(*(e.as_dtype(part, f64) for part in z)))
    return Complex(*(e.as_dtype(part, z.real.dtype) for part in wide))


def transformed(
    x: Value, axis: int, length: Size, *, inverse: bool = False, onesided: bool = False
) -> Value:
    """The DFT along an axis, first cut or padded to `length`. The last axis is real, imaginary.

    With `onesided`, a real signal has only the first half of its spectrum.
    """
    half, from_half = length // 2 + 1, inverse and onesided
    wanted, lines = (
        half if from_half else length,
        moved_axis(e.as_dtype(x, x.dtype.computed), axis, -2),
    )
    kept = narrow(lines, axis=-2, start=0, count=least(lines.shape[-2], wanted))
    lines = padded(padded(kept, -2, 0, wanted - kept.shape[-2]), -1, 0, 2 - x.shape[-1])
    *outer, _, _ = lines.shape
    z = Complex(pick(lines, -1, 0), pick(lines, -1, 1)).reshaped((product(outer), wanted))
    if from_half:  # the other half is its mirror image, conjugated
        place = iota(count=length)
        source = e.minimum(place, tensor_of(length) - place)
        real, imaginary = (gather(part, source, axis=1) for part in z)
        z = Complex(real, e.where(e.equal(source, place), imaginary, -imaginary))
    z = fourier(z, inverse=inverse).reshaped((*outer, length))
    y = stack(z[:1] if from_half else z, -1)
    y = narrow(y, axis=-2, start=0, count=half) if onesided and not inverse else y
    return e.as_dtype(moved_axis(y, -2, axis), x.dtype)
