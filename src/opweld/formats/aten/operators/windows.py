"""Convolution and pooling, with their gradients."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import DType, i64
from opweld.formats.aten.table import Out, filled, need, number, tensor, translates, widened
from opweld.ir import Shape, Size, Value
from opweld.ir.sizes import greatest, product
from opweld.opset.indexing import positions, scatter
from opweld.opset.views import with_size
from opweld.opset.windows import adaptive_average, adaptive_windows, max_pool_indices

Sizes = Sequence[Size]


def _each(values: Sizes | int, axes: int) -> tuple[int, ...]:
    listed = [values] if isinstance(values, int) else values
    return tuple(int(number(n)) for n in listed) * (axes if len(listed) == 1 else 1)


def _geometry(
    axes: int, stride: Sizes, padding: Sizes, dilation: Sizes, groups: Size
) -> dict[str, Any]:
    per_axis = {"strides": stride, "dilations": dilation, "before": padding}
    return {name: _each(values, axes) for name, values in per_axis.items()} | {
        "groups": int(number(groups))
    }


def _transposed(x: Value, w: Value, space: Shape, geometry: dict[str, Any]) -> Value:
    """`conv_transpose`, cropped or extended at its end to `space`."""
    per_axis = zip(
        x.shape[2:],
        w.shape[2:],
        *(geometry[k] for k in ("strides", "dilations", "before")),
        space,
        strict=True,
    )
    after = tuple((n - 1) * s + (k - 1) * d + 1 - low - size for n, k, s, d, low, size in per_axis)
    return opset.conv_transpose(x, w, after=after, **geometry)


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
    geometry = _geometry(x.rank - 2, stride, padding, dilation, groups)
    if transposed:
        y = _transposed(x, w, out.shape[2:], geometry)
    else:
        y = opset.conv(x, w, after=geometry["before"], **geometry)
    return opset.bias_add(y, bias) if bias else y


def _swap_first(x: Value) -> Value:
    return opset.transpose(x, perm=(1, 0, *range(2, x.rank)))


def _filter_gradient(x: Value, grad: Value, window: Shape, geometry: dict[str, Any]) -> Value:
    """A convolution too: the batch is its channels, and `grad` its filters."""
    (batch, channels, *space), groups = x.shape, geometry["groups"]
    strides, dilations, before = (geometry[name] for name in ("strides", "dilations", "before"))
    x = opset.reshape(x, shape=(batch, groups, channels // groups, *space))
    x = opset.transpose(x, perm=(2, 1, 0, *range(3, x.rank)))
    x = opset.reshape(x, shape=(channels // groups, groups * batch, *space))
    per_axis = zip(space, grad.shape[2:], window, strides, dilations, before, strict=True)
    after = tuple(
        greatest((m - 1) * s + (k - 1) * d + 1 - n - low, 0) for n, m, k, s, d, low in per_axis
    )
    result = opset.conv(
        x,
        _swap_first(grad),
        strides=dilations,
        dilations=strides,
        before=before,
        after=after,
        groups=groups,
    )
    for axis, count in enumerate(window, 2):
        result = opset.narrow(result, axis=axis, start=0, count=count)
    return _swap_first(result)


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
    geometry = _geometry(x.rank - 2, stride, padding, dilation, groups)
    for_x = for_w = None
    if wanted[0] and transposed:
        for_x = opset.conv(grad, w, after=geometry["before"], **geometry)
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
    space: Shape,
    result: Shape,
    window: Sizes,
    stride: Sizes,
    padding: Sizes | int,
    dilation: Sizes | int = 1,
) -> dict[str, Any]:
    """The geometry that takes `space` to `result`, whichever way PyTorch rounded."""
    given = (window, stride or window, dilation, padding)
    per_axis = [_each(values, len(space)) for values in given]
    after = tuple(
        greatest((m - 1) * s + (k - 1) * d + 1 - n - low, 0)
        for n, m, k, s, d, low in zip(space, result, *per_axis, strict=True)
    )
    return dict(
        zip(("window", "strides", "dilations", "before"), per_axis, strict=True), after=after
    )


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
    geometry = _pooling(x.shape[2:], out.shape[-axes:], window, stride, padding, dilation)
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


def _window_sizes(
    space: Shape, result: Shape, geometry: dict[str, Any], padded: bool, dtype: DType
) -> Value:
    """How many elements each window covers, with or without the padding that the user asked for."""
    total = tensor(1, i64)
    for axis, size in enumerate(space):
        taps, stride, low = (geometry[name][axis] for name in ("window", "strides", "before"))
        start, margin = positions(result, axis) * stride - low, low if padded else 0
        stop = opset.minimum(start + taps, tensor(size + margin, i64))
        total = total * (stop - opset.maximum(start, -margin))
    return tensor(total, dtype)


def _divisor(
    space: Shape,
    result: Shape,
    geometry: dict[str, Any],
    padded: bool,
    override: int | None,
    dtype: DType,
) -> Value:
    return (
        tensor(override, dtype)
        if override
        else _window_sizes(space, result, geometry, padded, dtype)
    )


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
    geometry = _pooling(*sizes, window, stride, padding)
    mean = opset.average_pool(x, **geometry)
    if not override and not (padded and any(geometry["before"])):
        return mean
    counts = _window_sizes(*sizes, geometry, False, x.dtype)
    return mean * (counts / _divisor(*sizes, geometry, padded, override, x.dtype))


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
    geometry = _pooling(*sizes, window, stride, padding)
    shares = grad / _divisor(*sizes, geometry, padded, override, grad.dtype)
    channels = int(number(grad.shape[1]))
    ones = filled((channels, 1, *geometry["window"]), 1, grad.dtype)
    spreading = _geometry(axes, geometry["strides"], geometry["before"], [1], channels)
    return _transposed(shares, ones, sizes[0], spreading)


def _move_last(x: Value, axis: int) -> Value:
    """Its own inverse."""
    perm = list(range(x.rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return opset.transpose(x, perm=tuple(perm))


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
        *others, count = (grad := _move_last(grad, axis)).shape
        places, real, counts = adaptive_windows(x.shape[axis], count, grad.dtype)
        shares = opset.where(real, opset.unsqueeze(grad, [-1]) / counts, tensor(0, grad.dtype))
        total = product(places.shape)
        places = opset.reshape(places, shape=(*(1,) * len(others), total))
        none, shares = (
            filled((*others, x.shape[axis]), 0, grad.dtype),
            opset.reshape(shares, shape=(*others, total)),
        )
        grad = _move_last(scatter(none, places, shares, axis=-1, combine="add"), axis)
    return grad
