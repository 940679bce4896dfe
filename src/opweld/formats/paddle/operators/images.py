"""Resizing, and moving elements between channels and space."""

from collections.abc import Sequence
from typing import Literal

from opweld import opset
from opweld.dtypes import f32, f64
from opweld.formats.paddle.operators.layers import in_any_layout
from opweld.formats.paddle.table import sizes_in, tensor, translates
from opweld.ir import Shape, Value, check
from opweld.ir.sizes import at_most
from opweld.opset import as_dtype, known_scalar, reshape, tensor_of
from opweld.opset.resampling import (
    Filter,
    Stretch,
    index_within,
    resampled,
    resize,
    scaled_size,
    unless_same_size,
)
from opweld.opset.views import flattened, pick

_POWERS_OF_TWO = [2.0**n for n in range(-8, 9)]


def _scales(given: Value | list[float] | float, axes: int) -> list[Value]:
    """One for each axis, or none."""
    if not isinstance(given, Value):
        numbers = given if isinstance(given, list) else [given] * (given > 0)
        given = tensor(numbers, f64)
    vector = as_dtype(flattened(given), f64)
    (count,) = vector.shape
    check(count in (0, 1, axes), f"needs 1 or {axes} scales, not {count}")
    return [
        pick(vector, 0, min(i, count - 1)) for i in range(axes) if isinstance(count, int) and count
    ]


def _nearest(x: Value, space: Shape, scales: Sequence[Value], corners: bool) -> Value:
    """Paddle finds each place in float32, and its rounding decides ties."""
    old = x.shape[2:]
    factors = list(map(known_scalar, scales)) or [
        next((n for n in _POWERS_OF_TWO if n >= 1 and new == size * int(n)), None)
        for size, new in zip(old, space, strict=True)
    ]
    if not corners and all(n in _POWERS_OF_TWO for n in factors):  # then nothing is rounded
        return resize(
            x,
            shape=(*x.shape[:2], *space),
            scales=(1.0, 1.0, *filter(None, factors)),
            mode="nearest",
            coordinates="asymmetric",
            rounding="floor",
        )
    for i, (size, count) in enumerate(zip(old, space, strict=True)):
        ratio = tensor_of(size - corners, f32) / opset.maximum(tensor_of(count - corners, f32), 1)
        ratio = as_dtype(1 / scales[i], f32) if scales and not corners else ratio
        place = opset.floor(as_dtype(opset.iota(count=count), f32) * ratio + 0.5 * corners)
        x = opset.gather(x, index_within(place, size), axis=i + 2)
    return x


def _blended(x: Value, space: Shape, scales: Sequence[Value], mode: str, coordinates: str) -> Value:
    factors = list(map(known_scalar, scales))
    # A cubic result of one element lies half a step before the input, as in no other framework.
    is_odd = mode == "cubic" and coordinates != "align_corners"
    if None not in factors and (not is_odd or all(at_most(2, count) for count in space)):
        given = (1.0, 1.0, *filter(None, factors)) if scales else ()
        return resize(
            x, shape=(*x.shape[:2], *space), scales=given, mode=mode, coordinates=coordinates
        )
    along = {}
    for i, (size, count) in enumerate(zip(x.shape[2:], space, strict=True)):
        old, new = (
            (tensor(1, f64), scales[i]) if scales else (tensor_of(n, f64) for n in (size, count))
        )
        stretch = Stretch(count, old, new)
        places = stretch.positions(size, coordinates, Filter(mode))
        if is_odd:
            places = opset.where(opset.less(1, tensor_of(count)), places, tensor(-0.5, f64))
        along[i + 2] = stretch, places
    return resampled(x, along, Filter(mode))


@translates(
    *(f"{mode}_interp" for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic"))
)
@in_any_layout
def interpolate(
    x: Value,
    out_size: Value | None = None,
    size_list: list[Value] | None = None,
    scale_tensor: Value | None = None,
    *,
    interp_method: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"],
    scale: list[float] | float = 0,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    align_corners: bool = True,
    align_mode: Literal[0, 1] = 1,
) -> Value:
    old = x.shape[2:]
    scales = [] if size_list else _scales(scale_tensor or scale, len(old))
    if given := size_list or out_size:
        space = tuple(sizes_in(given))
    elif scales:
        space = tuple(scaled_size(*each, f64) for each in zip(old, scales, strict=True))
    else:
        space = (out_d, out_h, out_w)[-len(old) :]
    check(old and len(space) == len(old), f"needs a size for each of {len(old)} axes")
    scales = [] if align_corners or old == space else unless_same_size(old, space, scales)
    if interp_method == "nearest":
        return _nearest(x, space, scales, align_corners)
    mode = "cubic" if interp_method == "bicubic" else "linear"
    if align_corners or (align_mode and mode == "linear"):
        return _blended(x, space, scales, mode, "align_corners" if align_corners else "asymmetric")
    return _blended(x, space, scales, mode, "pytorch_half_pixel" if x.rank == 4 else "half_pixel")


@translates("pixel_shuffle")
@in_any_layout
def pixel_shuffle(x: Value, *, upscale_factor: int) -> Value:
    check(x.rank == 4 and upscale_factor > 0, "needs rank 4, and a positive factor")
    (batch, channels, height, width), n = x.shape, upscale_factor
    x = reshape(x, shape=(batch, channels // (n * n), n, n, height, width))
    x = opset.transpose(x, perm=(0, 1, 4, 2, 5, 3))
    return reshape(x, shape=(*x.shape[:2], height * n, width * n))


@translates("channel_shuffle")
@in_any_layout
def channel_shuffle(x: Value, *, groups: int) -> Value:
    check(x.rank == 4 and groups > 0, "needs rank 4, and a group")
    grouped = reshape(x, shape=(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return reshape(opset.transpose(grouped, perm=(0, 2, 1, 3, 4)), shape=x.shape)
