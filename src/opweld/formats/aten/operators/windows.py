"""Convolution and pooling, with their gradients."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import i64
from opweld.formats.aten.table import Out, filled, need, number, tensor, translates, widened
from opweld.ir import Shape, Size, Value
from opweld.ir.sizes import greatest, product
from opweld.opset.geometry import Geometry, ending_at, per_axis, window_geometry
from opweld.opset.indexing import positions, scatter
from opweld.opset.views import swap_axes, with_size
from opweld.opset.windows import adaptive_average, adaptive_windows, max_pool_indices

Sizes = Sequence[Size]


def _numbers(values: Sizes | int) -> int | tuple[int, ...]:
    """A list of one stands for every axis too."""
    numbers = tuple(int(number(n)) for n in ([values] if isinstance(values, int) else values))
    return numbers[0] if len(numbers) == 1 else numbers


def _geometry(
    x: Value, window: Shape, stride: Sizes, padding: Sizes | int, dilation: Sizes | int
) -> Geometry:
    widths = _numbers(padding)
    return window_geometry(x, window, _numbers(stride), _numbers(dilation), (widths, widths))


def _conv_geometry(
    x: Value, w: Value, stride: Sizes, padding: Sizes, dilation: Sizes, groups: Size
) -> Geometry:
    return _geometry(x, w.shape[2:], stride, padding, dilation) | {"groups": int(number(groups))}


def _padded_for(space: Shape, counts: Shape, window: Shape, geometry: Geometry) -> Geometry:
    """With the least padding at the end that gives so many windows."""
    after = ending_at(space, counts, window, geometry)["after"]
    return geometry | {"after": tuple(greatest(n, 0) for n in after)}


def _transposed(x: Value, w: Value, space: Shape, geometry: Geometry) -> Value:
    """`conv_transpose`, cropped or extended at its end to `space`."""
    return opset.conv_transpose(x, w, **ending_at(space, x.shape[2:], w.shape[2:], geometry))


@translates("convolution")
def convolution(
    out: Out,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
) -> Value:
    geometry = _conv_geometry(x, w, stride, padding, dilation, groups)
    y = _transposed(x, w, out.shape[2:], geometry) if transposed else opset.conv(x, w, **geometry)
    return opset.bias_add(y, bias) if bias else y


def _filter_gradient(x: Value, grad: Value, window: Shape, geometry: Geometry) -> Value:
    """A convolution too: the batch is its channels, and `grad` its filters."""
    (batch, channels, *space), groups = x.shape, geometry["groups"]
    x = opset.reshape(x, shape=(batch, groups, channels // groups, *space))
    x = opset.transpose(x, perm=(2, 1, 0, *range(3, x.rank)))
    x = opset.reshape(x, shape=(channels // groups, groups * batch, *space))
    swapped = {"strides": geometry["dilations"], "dilations": geometry["strides"]}
    geometry = _padded_for(x.shape[2:], grad.shape[2:], window, geometry) | swapped
    result = opset.conv(x, swap_axes(grad, 0, 1), **geometry)
    for axis, count in enumerate(window, 2):
        result = opset.narrow(result, axis=axis, start=0, count=count)
    return swap_axes(result, 0, 1)


@translates("convolution_backward")
def convolution_backward(
    out: Out,
    grad: Value,
    x: Value,
    w: Value,
    bias_sizes: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Value | None]:
    geometry = _conv_geometry(x, w, stride, padding, dilation, groups)
    for_x = for_w = None
    if wanted[0] and transposed:
        for_x = opset.conv(grad, w, **geometry)
        for axis, count in enumerate(x.shape):
            for_x = opset.narrow(for_x, axis=axis, start=0, count=count)
    elif wanted[0]:
        for_x = _transposed(grad, w, x.shape[2:], geometry)
    if wanted[1]:
        for_w = _filter_gradient(*((grad, x) if transposed else (x, grad)), w.shape[2:], geometry)
    return [for_x, for_w, opset.bias_add_grad(grad, data_format="NCHW") if wanted[2] else None]


def _spatial_axes(out: Out) -> int:
    return 3 if "3d" in str(out.node.target) else 2


def _batched(x: Value, axes: int) -> Value:
    return x if x.rank == axes + 2 else opset.unsqueeze(x, [0])


def _pooling(
    x: Value,
    result: Shape,
    window: Sizes,
    stride: Sizes,
    padding: Sizes | int,
    dilation: Sizes | int = 1,
) -> Geometry:
    """The geometry that takes `x` to `result`, whichever way PyTorch rounded."""
    taps = per_axis(_numbers(window), len(result))
    geometry = _geometry(x, taps, stride or window, padding, dilation)
    return _padded_for(x.shape[2:], result, taps, geometry) | {"window": taps}


@translates("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    out: Out,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil: bool = False,
) -> tuple[Value, Value]:
    axes = _spatial_axes(out)
    x = _batched(x, axes)
    geometry = _pooling(x, out.shape[-axes:], window, stride, padding, dilation)
    return opset.max_pool(x, **geometry), max_pool_indices(x, **geometry)


@translates(
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
)
def max_pool_backward(out: Out, grad: Value, x: Value, *others: Any) -> Value:
    """Channels go last, as they lie in memory."""
    axes, grad = _spatial_axes(out), widened(grad)

    def by_place(y: Value) -> Value:
        y = _batched(y, axes)
        return opset.swap_last(opset.reshape(y, shape=(*y.shape[:2], product(y.shape[2:]))))

    grad, places = by_place(grad), by_place(others[-1])
    none = filled(with_size(grad.shape, 1, product(x.shape[-axes:])), 0, grad.dtype)
    return opset.reshape(
        opset.swap_last(scatter(none, places, grad, axis=1, combine="add")), shape=x.shape
    )


def _window_sizes(space: Shape, result: Shape, geometry: Geometry, padded: bool) -> Value:
    """How many elements each window covers, with or without the padding that the user asked for."""
    total = tensor(1, i64)
    for axis, size in enumerate(space):
        taps, stride, low = (geometry[name][axis] for name in ("window", "strides", "before"))
        start, margin = positions(result, axis) * stride - low, low if padded else 0
        stop = opset.minimum(start + taps, tensor(size + margin, i64))
        total = total * (stop - opset.maximum(start, -margin))
    return total


@translates("avg_pool2d", "avg_pool3d")
def average_pool(
    out: Out,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil: bool = False,
    padded: bool = True,
    override: int | None = None,
) -> Value:
    need(x.dtype.is_float, "it averages integers")
    axes = _spatial_axes(out)
    x = widened(_batched(x, axes))
    sizes = (x.shape[2:], out.shape[-axes:])
    geometry = _pooling(x, sizes[1], window, stride, padding)
    mean = opset.average_pool(x, **geometry)
    if not override and not (padded and any(geometry["before"])):
        return mean
    counts = tensor(_window_sizes(*sizes, geometry, padded=False), x.dtype)
    return mean * (counts / tensor(override or _window_sizes(*sizes, geometry, padded), x.dtype))


@translates("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    out: Out,
    grad: Value,
    x: Value,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    padded: bool,
    override: int | None,
) -> Value:
    axes = _spatial_axes(out)
    grad, sizes = widened(_batched(grad, axes)), (x.shape[-axes:], grad.shape[-axes:])
    geometry = _pooling(_batched(x, axes), sizes[1], window, stride, padding)
    shares = grad / tensor(override or _window_sizes(*sizes, geometry, padded), grad.dtype)
    channels = int(number(grad.shape[1]))
    ones = filled((channels, 1, *geometry.pop("window")), 1, grad.dtype)
    return _transposed(shares, ones, sizes[0], geometry | {"groups": channels})


@translates("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(out: Out, x: Value, result: Sizes) -> Value:
    x = widened(x)
    for axis, count in enumerate(result, -len(result)):
        x = adaptive_average(x, axis, count)
    return x


@translates("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(out: Out, grad: Value, x: Value) -> Value:
    grad = widened(grad)
    for axis in range(-_spatial_axes(out), 0):
        *others, count = (grad := swap_axes(grad, axis, -1)).shape
        places, real, counts = adaptive_windows(x.shape[axis], count, grad.dtype)
        shares = opset.where(real, opset.unsqueeze(grad, [-1]) / counts, tensor(0, grad.dtype))
        total = product(places.shape)
        places = opset.reshape(places, shape=(*(1,) * len(others), total))
        none, shares = (
            filled((*others, x.shape[axis]), 0, grad.dtype),
            opset.reshape(shares, shape=(*others, total)),
        )
        grad = swap_axes(scatter(none, places, shares, axis=-1, combine="add"), axis, -1)
    return grad
