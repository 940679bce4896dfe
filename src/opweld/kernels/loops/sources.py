"""Kernels that make elements from nothing but their index."""

from functools import reduce

from opweld import opset
from opweld.dsl.layout import Layout
from opweld.dsl.storage import convert
from opweld.dsl.values import Val, lane_numbers, val, where
from opweld.dsl.view import Point, View
from opweld.dtypes import STORED, Array, DType, i64, u32
from opweld.ir import Shape, Size
from opweld.ir.sizes import at_most, product
from opweld.kernels.core.registry import ANY_DTYPE, Form, kernel
from opweld.opset import random


@kernel(opset.constant, Form.POINT, dtypes=STORED, cost=0)
def constant(point: Point, *, value: Array) -> Val:
    """Only for one element. Larger constants are arguments of the program."""
    return val(value.item(), DType.of(value.dtype).computed)


@kernel(opset.from_sizes, Form.POINT)
def from_sizes(point: Point, *, values: Shape, shape: tuple[int, ...], dtype: DType) -> Val:
    def element(point: Point) -> Val:
        strides = Layout.dense(shape).strides
        position = sum((point[axis] * stride for axis, stride in enumerate(strides)), val(0))
        chosen = reduce(lambda x, i: where(position == i, values[i], x), range(len(values)), val(0))
        return convert(chosen, dtype)

    return (
        convert(val(values[0]), dtype) if len(values) == 1 else point.lane_by_lane(dtype, element)
    )


@kernel(opset.iota, Form.POINT, dtypes=[i64])
def iota(point: Point, *, count: Size) -> Val:
    if count == 1:
        return val(0)
    return point[0] + lane_numbers(point.lanes)


@kernel(random.random_bits, Form.POINT, dtypes=[u32], inputs=[ANY_DTYPE], cost=10)
def random_bits(point: Point, key: View, *, shape: Shape) -> Val:
    strides = Layout.dense(shape).strides
    place = sum((point[axis] * stride for axis, stride in enumerate(strides)), val(0))
    step = val(0 if point.axis is None else strides[point.axis])
    places, whole = place + lane_numbers(point.lanes) * step, key.load(Point())
    high = val(0) if at_most(product(shape), 1 << 32) else places >> 32
    low = place.to(u32) + lane_numbers(point.lanes, u32) * step.to(u32)
    bits: Val = random.hashed(low, high.to(u32), whole.to(u32), (whole >> 32).to(u32))
    return bits
