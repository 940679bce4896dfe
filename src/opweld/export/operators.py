"""Exporting an operator, with one program for each of its usual graphs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from opweld.backend.target import Target
from opweld.compiler.driver import Emitted
from opweld.dsl.control import when
from opweld.dsl.memory import Ptr, text
from opweld.dsl.values import Val, Var, val
from opweld.dtypes import DType, boolean, f64, i8, i64
from opweld.errors import Error, Status
from opweld.export.arrange import Arranger, Operand
from opweld.export.errors import DTYPE, NUMBER, check_status, fail, require
from opweld.export.executors import IN_PLACE, Executor, bind_output
from opweld.export.functions import INPUT, OUTPUT, TEXT, Parameter
from opweld.export.interface import Subject
from opweld.export.tensors import Tensor, read_tensor, write_record
from opweld.export.weights import Weights
from opweld.kernels.core.formats import Format
from opweld.ops import packs
from opweld.ops.arrange.roles import WINDOWED, Ints
from opweld.ops.graph import compilation
from opweld.ops.specification import MATH_MODES, Specification
from opweld.store.kernel_pack import Graph

_C_NAMES = {"mv": {"a": "self", "x": "vec"}}
_ATTRIBUTE_TYPES = {
    "float": "double",
    "bool": "int8_t",
    "string": TEXT,
    "listInt": "const int64_t *",
}


class Example(NamedTuple):
    """A call of a convolution or a pooling. Everything but the input's sizes is compiled in."""

    shapes: Mapping[str, Ints]
    attributes: Mapping[str, Any]


class _Variant(NamedTuple):
    graph: Graph
    program: Emitted
    suffix: str


def _graphs(spec: Specification, dtypes: Collection[str], example: Example) -> list[Graph]:
    """The graphs to compile, in order of preference: a call uses the first one that fits."""
    if spec.arrangement is not WINDOWED:
        if any(example):
            raise Error(f"{spec.name} takes its shapes and attributes when it is called")
        return sorted(packs.usual_graphs(spec, dtypes), key=lambda graph: len(graph.floats))
    if example.shapes.keys() != {*spec.operands}:
        wanted = " and ".join(f"--shape {name}=…" for name in spec.operands)
        raise Error(f"{spec.name} is compiled for one window, so it needs an example: {wanted}")
    for name in example.attributes.keys() - spec.definition.defaults.keys():
        raise Error(f"{spec.name} has no attribute {name}: {', '.join(spec.definition.defaults)}")
    shapes = [example.shapes[name] for name in spec.operands]
    return [
        replace(graph, order=order, dense=bool(order))
        for graph in packs.graphs_for(spec, dtypes, [(shapes, example.attributes)])
        for order in (Format.NHWC.order(len(shapes[0])), ())
    ]


class Operator(Subject):
    def __init__(
        self, spec: Specification, target: Target, dtypes: Collection[str], example: Example
    ) -> None:
        self._spec, self._variants = spec, list[_Variant]()
        for graph in _graphs(spec, dtypes, example):
            compiling, suffix = compilation(graph, target), f"_{len(self._variants)}"
            inputs = compiling.module.inputs
            self._shapes = [value.shape for value in (*inputs[: len(spec.operands)], inputs[-1])]
            self._variants.append(_Variant(graph, compiling.emitted(suffix), suffix))
        if not self._variants:
            raise Error(f"{spec.name} takes {', '.join(each.full_name for each in spec.dtypes)}")
        self._fixed = dict(self._variants[0].graph.attributes) if example.shapes else {}
        self.programs = [variant.program for variant in self._variants]
        self.weights = Weights([each.weights for each in self.programs])
        self._types = {each.name: each.type for each in spec.variants[0].attributes}
        self._by_name = {name: list(self._parameters(name)) for name in self._names()}
        self.parameters = [each for parameters in self._by_name.values() for each in parameters]
        self.outputs = {self.parameters.index(self._by_name["out"][0]): "out"}
        self._scalars = max(program.interface.frame_words for program in self.programs)
        self.frame_words = self._scalars + len(self._by_name)

    def _names(self) -> list[str]:
        last = ["out", "math"][: 1 + self._spec.has_math]
        given = (name for name in self._spec.signature.parameters if name not in self._fixed)
        return [*(name for name in given if name not in last), *last]

    def _c_name(self, name: str) -> str:
        return _C_NAMES.get(self._spec.name, {}).get(name, name)

    def _parameters(self, name: str) -> Iterator[Parameter]:
        if name == "out":
            fixed = ", ".join(f"{name}={value}" for name, value in self._fixed.items())
            yield Parameter(OUTPUT, name, fixed and f"with {fixed}")
        elif name == "math":
            yield Parameter("int8_t", "cubeMathType", "0: {}; 1: {}".format(*MATH_MODES))
        elif name in self._spec.operands:
            default = self._spec.defaults.get(name)
            note = f"NULL for {default}" * (default is not None)
            if self._fixed:
                shape = self._shapes[self._spec.operands.index(name)]
                note = f"[{', '.join(str(n) if isinstance(n, int) else '?' for n in shape)}]"
            yield Parameter(INPUT, self._c_name(name), note)
        else:
            yield Parameter(_ATTRIBUTE_TYPES[self._types[name]], name)
            if self._types[name] == "listInt":
                yield Parameter("int32_t", f"{name}Count")

    def plan(self, executor: Executor, arguments: Sequence[Any], binds: Val) -> None:
        spec, rest = self._spec, iter(arguments)
        taken = {name: [next(rest) for _ in each] for name, each in self._by_name.items()}
        given: dict[str, Any] = {name: x if x[1:] else x[0] for name, x in taken.items()}
        scalars = {name: executor.frame + (self._scalars + i) for i, name in enumerate(given)}
        self._check_attributes(given)
        inputs, output = Tensor.uninitialised(len(spec.operands)), executor.output(0)
        operands = [
            Operand(self._c_name(name), inputs[i], name in spec.defaults)
            for i, name in enumerate(spec.operands)
        ]
        self._read_operands(operands, given, scalars, output.tensor)
        arranger = Arranger(spec.arrangement, operands, self._shapes)
        arranger.infer_shape(output.tensor, given)
        output.tensor.make_dense()
        output.offset = IN_PLACE
        with when(binds):
            check_status(
                bind_output(output.words, given["out"], text("out"), inputs.words, len(operands))
            )
        (result := Tensor.uninitialised()).copy_from(output.tensor)
        with when(output.offset != IN_PLACE):
            result.make_dense()
        arranged, orders = arranger.arrange(result)
        for index, variant in enumerate(self._variants):
            with when((executor.run == 0) & self._fits(variant.graph, operands, given, orders)):
                record = executor.frame + variant.program.interface.first_input_word
                for tensor, shape in zip(arranged[:-1], self._shapes, strict=False):
                    record = write_record(record, tensor, len(shape))
                for name in variant.graph.floats:
                    scalars[name].of(f64)[0] = given[name]
                    (bits := Tensor.uninitialised()).declare(i64, 0, scalars[name].address)
                    record = write_record(record, bits, 0)
                output.slot = (record.address - executor.frame.address) // 8
                write_record(record, arranged[-1], len(self._shapes[-1]))
                executor.plan(variant.suffix, self.weights.table(index))

    def _check_attributes(self, given: Mapping[str, Any]) -> None:
        if self._spec.has_math:
            mode = given["math"].to(i64)
            require((mode == 0) | (mode == 1), f"cubeMathType is {NUMBER}, not 0 or 1", mode)
        for name in self._spec.non_negative:
            require(given[name] >= 0, f"{name} must be a number from 0 to infinity")

    def _read_operands(
        self,
        operands: Sequence[Operand],
        given: Mapping[str, Any],
        scalars: Mapping[str, Ptr],
        result: Tensor,
    ) -> None:
        """Read the operands and set the result's dtype. An omitted operand becomes a scalar."""
        spec, found = self._spec, Var(val(False, boolean))
        for name, (c_name, tensor, is_optional) in zip(spec.operands, operands, strict=True):
            tensor.code = 0
            with when((given[name].address != 0) | (not is_optional)):
                check_status(read_tensor(given[name], text(c_name), tensor.words))
        results = {v.graph.dtypes: v.program.interface.inputs[-1].dtype for v in self._variants}
        for names, result_dtype in results.items():
            pairs = list(zip(operands, map(DType.named, names), strict=True))
            with when(_all([(x.tensor.code == 0) | (x.tensor.code == d.code) for x, d in pairs])):
                found.set(True)
                result.declare(DType.named(result_dtype), 0)
                for name, (operand, dtype) in zip(spec.operands, pairs, strict=True):
                    if operand.is_optional:
                        with when(operand.tensor.code == 0):
                            scalars[name].of(dtype)[0] = spec.defaults[name]
                            operand.tensor.declare(dtype, 0, scalars[name].address)
        with when(~found):
            first, *others = (operands[i] for i in spec.dtype_operands)
            for name, tensor, _ in others:
                message = f"dtypes differ: {first.name} is {DTYPE}, {name} is {DTYPE}"
                agrees = (tensor.code == 0) | (tensor.code == first.tensor.code)
                require(agrees, message, first.tensor.code, tensor.code)
            taken = "; ".join(", ".join(names) for names in results)
            fail(Status.NO_KERNEL, f"no kernel takes these dtypes; there are ones for {taken}")

    def _fits(
        self,
        graph: Graph,
        operands: Sequence[Operand],
        given: Mapping[str, Any],
        orders: Mapping[tuple[int, ...], Val],
    ) -> Val:
        dtypes = zip(operands, map(DType.named, graph.dtypes), strict=True)
        conditions = [operand.tensor.code == dtype.code for operand, dtype in dtypes]
        for name, value in graph.attributes:
            if name in given and self._types[name] in ("float", "bool"):
                argument: Val = given[name]
                conditions.append((argument != 0 if argument.dtype is i8 else argument) == value)
        return _all(conditions + ([orders[graph.order]] if orders else []))


def _all(conditions: Sequence[Val]) -> Val:
    return reduce(Val.__and__, conditions)
