"""Planning a call: validate the tensors, choose a kernel variant, and build its frame."""

from __future__ import annotations

import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from opweld.dsl.layout import Layout
from opweld.dtypes import DType, i64
from opweld.errors import Error, Unsupported
from opweld.ir import Block, Invalid, TensorType
from opweld.kernels.core.declaration import Declaration, Device, Request, Tensor, choose, verdicts
from opweld.kernels.core.formats import Format
from opweld.ops import operands
from opweld.ops.arrange.interpreter import Arranged, Strided, arrange, result_order
from opweld.ops.arrange.roles import Ints
from opweld.ops.operands import Description
from opweld.ops.programs import PROGRAMS
from opweld.ops.specification import MATH_MODES, Specification, declared
from opweld.runtime.call import planned
from opweld.runtime.program import Program
from opweld.runtime.system.threads import use_torch_threads
from opweld.store.kernel_pack import Graph


class Validated(NamedTuple):
    """A valid call, in a form that is the same for every device."""

    variant_index: int  # among the device's variants
    attributes: dict[str, Any]
    math: str  # the mode that was asked for
    arranged: Arranged
    result: Description
    order: Ints  # of a new result's axes in memory


class Choice(NamedTuple):
    """All that is decided about a call on the CPU before anything is compiled."""

    graph: Graph
    interface: dict[str, Any]
    call: Validated


@dataclass(frozen=True)
class Plan:
    """Reused by every call whose tensors have these descriptions."""

    tensors: Sequence[Description]  # the operands and the result
    new_result: Callable[[], tuple[Any, int]]

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        return [tensor.span for tensor in self.tensors]


@dataclass(frozen=True)
class CpuPlan(Plan):
    """A frame that lacks only the tensors' addresses, which go in its `slots`."""

    program: Program
    frame: array.array[int]
    slots: Sequence[int]
    floats: array.array[float]  # kept alive, because the frame points into it
    has_numbers: bool  # whether any operand is a Python number


def common_dtype(spec: Specification, given: Sequence[Description | None]) -> DType:
    """The dtype that the operands share. Python numbers, given as None, take this dtype."""
    named = {spec.operands[i]: x.dtype for i in spec.dtype_operands if (x := given[i])}
    if len(set(named.values())) > 1:
        listed = ", ".join(f"{name} is {dtype.full_name}" for name, dtype in named.items())
        raise Error(f"dtypes differ: {listed}")
    if not named:
        raise Error(
            f"{' or '.join(spec.operands[i] for i in spec.dtype_operands)} must be a tensor"
        )
    return next(iter(named.values()))


def common_device(
    spec: Specification, given: Sequence[Description | None], out: Description | None
) -> Device:
    described = zip((*spec.operands, "out"), (*given, out), strict=True)
    named = {name: x.device for name, x in described if x}
    if len(set(named.values())) > 1:
        listed = ", ".join(f"{name} is on {device}" for name, device in named.items())
        raise Error(f"devices differ: {listed}")
    return Device(next(iter(named.values())).partition(":")[0])


def _infer_type(
    spec: Specification, dtypes: Sequence[DType], inputs: Sequence[Strided], given: dict[str, Any]
) -> tuple[dict[str, Any], TensorType]:
    values = Block(TensorType(d, x.shape) for d, x in zip(dtypes, inputs, strict=True)).arguments
    attributes, (result,), _ = spec.definition.signature(values, given)
    return dict(attributes), result


def _math_mode(mode: Any) -> str:
    is_number = type(mode) is not bool and isinstance(mode, Integral) and int(mode) in (0, 1)
    if not (is_number or (isinstance(mode, str) and mode in MATH_MODES)):
        choices = " or ".join(f'"{name}" ({i})' for i, name in enumerate(MATH_MODES))
        raise Error(f"math is {mode!r}, not {choices}")
    return MATH_MODES[int(mode)] if is_number else str(mode)


def validate(
    spec: Specification,
    inputs: Sequence[Description],
    out: Description | None,
    options: Mapping[str, Any],
    device: Device,
) -> Validated:
    if not (variants := spec.variants_on(device)):
        raise Unsupported(f"there is no kernel for {device}, only for the CPU")
    dtypes, geometry = [x.dtype for x in inputs], [x.strided for x in inputs]
    math = _math_mode(options.get("math", 0))
    tensors = [Tensor(x.dtype, x.strided.shape, Format.of(Layout(*x.strided))) for x in inputs]
    attributes = spec.attributes(options, [x.shape for x in geometry])
    try:
        attributes, result = _infer_type(spec, dtypes, geometry, attributes)
    except Invalid:
        if dtypes[spec.dtype_operands[0]] in spec.dtypes:
            raise
    request = Request(tensors, None, attributes, device)
    if (variant_index := choose(variants, request)) is None:
        dtype = dtypes[spec.dtype_operands[0]].full_name
        raise Unsupported(f"no kernel takes {dtype}\n{verdicts(variants, request)}")
    if spec.replace_inputs and (replaced := spec.replace_inputs(geometry)):
        geometry, result = replaced, _infer_type(spec, dtypes, replaced, attributes)[1]
    shape: Any = result.shape
    order = result_order(spec.arrangement, geometry, shape)
    strides: Any = Layout.dense(shape, order).strides
    steps = (
        step if size > 1 and 0 not in shape else 0
        for size, step in zip(shape, strides, strict=True)
    )
    new = Description(result.dtype, Strided(shape, tuple(steps)), device=inputs[0].device)
    if out and (out.dtype, out.strided.shape) != (new.dtype, shape):
        raise Error(f"out is {out}, but the result is {new}")
    if out and out.repeats_elements:
        raise Error(f"out repeats elements: it is {out} with strides {list(out.strided.strides)}")
    target = out or new
    arranged = arrange(spec.arrangement, [*geometry, target.strided], attributes)
    return Validated(variant_index, attributes, math, arranged, target, order)


def decide(
    spec: Specification,
    inputs: Sequence[Description],
    out: Description | None,
    options: Mapping[str, Any],
) -> Choice:
    call = validate(spec, inputs, out, options, Device.CPU)
    attributes, arranged = call.attributes, call.arranged
    variant, dtypes = spec.variants[call.variant_index], [x.dtype for x in inputs]
    floats = [a.name for a in variant.attributes if a.type == "float" and a.value is None]
    static = {k: v for k, v in {**attributes, **arranged.attributes}.items() if k not in floats}
    graph = Graph(
        spec.name,
        tuple(dtype.full_name for dtype in dtypes),
        tuple(arranged.shapes),
        tuple(x.twist for x in (*inputs, call.result)),
        tuple(sorted(static.items())),
        tuple(floats),
        arranged.order,
        arranged.dense,
    )
    return Choice(graph, declared(_binary_declaration(variant, dtypes, arranged, static)), call)


def _binary_declaration(
    variant: Declaration, dtypes: Sequence[DType], arranged: Arranged, static: Mapping[str, Any]
) -> Declaration:
    """What the compiled binary accepts. It converts layouts itself where its kernels need that."""
    ports = [
        replace(port, dtype=dtype, format=Format.ND, agnostic=True)
        for port, dtype in zip(
            (*variant.inputs, variant.output), (*dtypes, variant.output.dtype), strict=True
        )
    ]
    for i, shape in enumerate(arranged.shapes):
        if shape and all(isinstance(size, int) for size in shape):
            ports[i] = replace(ports[i], shape=tuple(map(int, shape)))
    for i in (0, -1) if arranged.dense else ():
        ports[i] = replace(ports[i], format=Format.NHWC, agnostic=False)
    attributes = (
        each if each.name in arranged.attributes else each._replace(value=static.get(each.name))
        for each in variant.attributes
    )
    return Declaration(tuple(ports[:-1]), ports[-1], tuple(attributes))


def plan(
    choice: Choice, inputs: Sequence[Description], *, torch: bool, has_numbers: bool
) -> CpuPlan:
    program, call = PROGRAMS.get(choice.graph, choice.interface), choice.call
    floats = array.array("d", [call.attributes[name] for name in choice.graph.floats])
    frame, slots, tensors = program.blank_frame[:], list[int](), [*inputs, call.result]
    if torch:
        use_torch_threads(frame)
    for tensor, (shape, strides) in zip(tensors, call.arranged.tensors, strict=True):
        if len(slots) == len(inputs):
            for i in range(len(floats)):
                frame.extend((floats.buffer_info()[0] + i * i64.bytes, i64.code, 0))
        slots.append(len(frame))
        in_bytes = (stride * tensor.dtype.bytes for stride in strides)
        frame.extend((0, tensor.dtype.code, len(shape), *shape, *in_bytes))
    new_result = operands.result_allocator(call.result, call.order, torch=torch)
    frame = planned(program, frame)
    return CpuPlan(tensors, new_result, program, frame, slots, floats, has_numbers)
