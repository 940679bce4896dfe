"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.formats.common.size_operands import sizes_in
from opweld.formats.common.table import takes_attributes
from opweld.formats.onnx.table import Node, translates
from opweld.ir import Shape, Value, check
from opweld.ir.sizes import greatest, least, product
from opweld.opset import libm, mean, reshape, tensor_of
from opweld.opset.coordinates import overlap_add
from opweld.opset.geometry import Geometry, Padding, reach_of, spans, window_geometry
from opweld.opset.indexing import checked_index, filled, scatter
from opweld.opset.norms import p_norm
from opweld.opset.views import flattened, provided
from opweld.opset.windows import max_pool_indices

_PADDINGS: dict[str, Padding] = {
    "NOTSET": (0, 0),
    "VALID": (0, 0),
    "SAME_UPPER": "same_upper",
    "SAME_LOWER": "same_lower",
}


@takes_attributes
def geometry_of(
    x: Value,
    window: Shape,
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Geometry:
    """The attributes of our windowed operations."""
    axes, auto_pad = x.rank - 2, auto_pad or "NOTSET"
    check(auto_pad in _PADDINGS, f"no auto_pad is {auto_pad}")
    padding = (pads[:axes], pads[axes:]) if pads and auto_pad == "NOTSET" else _PADDINGS[auto_pad]
    return window_geometry(x, window, strides or 1, dilations or 1, padding, ceil=bool(ceil_mode))


@takes_attributes
def conv_geometry(
    x: Value, w: Value, *, group: int = 1, kernel_shape: Sequence[int] = (), **attributes: Any
) -> tuple[Value, Geometry]:
    """`x`, unless `kernel_shape` contradicts the filters, and a geometry with "groups"."""
    stated, window = tuple(kernel_shape) or w.shape[2:], w.shape[2:]
    message = f"kernel_shape is {list(stated)}, which is not the shape of the filters' window"
    check(len(stated) == len(window), message)
    if stated != window:
        gaps = (least(a - b, b - a) for a, b in zip(stated, window, strict=True))
        x = provided(x, margin=least(*gaps), otherwise=message)
    return x, geometry_of(x, window, **attributes) | {"groups": group}


@takes_attributes
def pool_geometry(x: Value, *, kernel_shape: Sequence[int], **attributes: Any) -> Geometry:
    """With "window"."""
    return geometry_of(x, tuple(kernel_shape), **attributes) | {"window": tuple(kernel_shape)}


@translates("Conv")
def conv(x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    x, geometry = conv_geometry(x, w, **attributes)
    y = opset.conv(x, w, **geometry)
    return y if bias is None else opset.bias_add(y, bias)


@translates("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    x, geometry = conv_geometry(x, w, **attributes)
    axes = x.rank - 2
    extra, wanted = output_padding or [0] * axes, output_shape[-axes:]
    check(len(extra) == axes and len(wanted) in (0, axes), f"needs {axes} spatial axes throughout")
    before, after = list(geometry["before"]), list(geometry["after"])
    for i, span in enumerate(spans(x.shape[2:], w.shape[2:], geometry)):
        if wanted or auto_pad.startswith("SAME"):
            size = wanted[i] if wanted else x.shape[i + 2] * geometry["strides"][i]
            total = span + extra[i] - size
            before[i] = greatest(total + (auto_pad != "SAME_UPPER"), 0) // 2
            after[i] = total - before[i]
        after[i] -= extra[i]
    geometry |= {"before": tuple(before), "after": tuple(after)}
    y = opset.conv_transpose(x, w, **geometry)
    return y if bias is None else opset.bias_add(y, bias)


@translates("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, node: Node, **attributes: Any) -> list[Value]:
    geometry = pool_geometry(x, **attributes)
    y = opset.max_pool(x, **geometry)
    if not node.wants(1):
        return [y]
    place, (batch, channels, *space) = max_pool_indices(x, **geometry), x.shape
    if storage_order:  # column-major
        rest, place = place, place * 0
        for size in map(tensor_of, reversed(space)):
            rest, place = rest / size, place * size + libm.fmod(rest, size)
    plane = reshape(
        opset.iota(count=batch * channels), shape=(batch, channels, *(1 for _ in space))
    )
    return [y, plane * tensor_of(product(space)) + place]


@translates("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    if not count_include_pad:
        return opset.average_pool(x, **pool_geometry(x, **attributes))
    ceil = bool(attributes.pop("ceil_mode", 0))
    geometry = pool_geometry(x, **attributes)
    is_same = attributes.get("auto_pad", "").startswith("SAME")
    return opset.padded_average_pool(x, ceil=ceil and not is_same, **geometry)


@translates("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, axes=tuple(range(2, x.rank)))


@translates("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return opset.reduce_max(x, axes=tuple(range(2, x.rank)))


@translates("LpPool")
def lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    g = pool_geometry(x, **attributes)
    return p_norm(x, p, lambda y: opset.padded_average_pool(y, **g) * math.prod(g["window"]))


@translates("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return p_norm(x, p, lambda y: opset.reduce_sum(y, axes=tuple(range(2, x.rank))))


@translates("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any
) -> Value:
    g = pool_geometry(x, **attributes)
    axes = zip(x.shape[2:], g["strides"], g["window"], g["before"], g["after"], strict=True)
    space = ((size - 1) * stride + taps - low - high for size, stride, taps, low, high in axes)
    shape = tuple(sizes_in(output_shape)) if output_shape else (*x.shape[:2], *space)
    places = flattened(
        checked_index(reshape(indices, shape=x.shape), size=product(shape), wrap=False)
    )
    return reshape(
        scatter(filled((product(shape),), 0, x.dtype), places, flattened(x), axis=0), shape=shape
    )


@translates("Col2Im")
def columns_to_image(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    """Each element is added at its place in the padded image, which is then cropped."""
    check(x.rank == 3, f"takes rank 3, not {x.rank}")
    space, window = tuple(sizes_in(image_shape)), tuple(sizes_in(block_shape))
    check(0 not in window, "the block is empty")
    g = geometry_of(filled((1, 1, *space), 0, x.dtype), window, **attributes)
    padded = [
        low + size + high for low, size, high in zip(g["before"], space, g["after"], strict=True)
    ]
    axes = zip(padded, window, g["strides"], g["dilations"], strict=True)
    grid = [(size - reach_of(taps, gap)) // stride + 1 for size, taps, stride, gap in axes]
    blocks = reshape(x, shape=(x.shape[0], x.shape[1] // product(window), *window, *grid))
    covered = [taps * count for taps, count in zip(window, grid, strict=True)]
    if g["strides"] == window and set(g["dilations"]) == {1} and covered == padded:  # patches
        pairs = (axis + step for axis in range(2, 2 + len(space)) for step in (len(space), 0))
        image = reshape(
            opset.transpose(blocks, perm=(0, 1, *pairs)), shape=(*blocks.shape[:2], *padded)
        )
    else:
        image = overlap_add(
            blocks, space=tuple(padded), strides=g["strides"], dilations=g["dilations"]
        )
    for axis, (start, size) in enumerate(zip(g["before"], space, strict=True), 2):
        image = opset.narrow(image, axis=axis, start=start, count=size)
    return image
