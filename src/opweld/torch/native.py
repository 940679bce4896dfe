"""A segment as a function of PyTorch tensors, compiled for the strides that it meets."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from opweld import opset
from opweld.dsl.layout import Layout
from opweld.dtypes import Array
from opweld.errors import Error
from opweld.formats.aten.table import dtype_of
from opweld.formats.aten.translator import example_of
from opweld.ir import Block, Builder, Module, Size, Symbol, TensorType, Value, yield_
from opweld.ir.sizes import substitute, symbols_in
from opweld.kernels.core.formats import Format
from opweld.opset.views import undoing
from opweld.passes.portable.simplify import remove_dead_code
from opweld.passes.target.layout import CallingConvention, any_strides
from opweld.rewrite import Rule
from opweld.runtime.call import planned, run_with_lent_workspace
from opweld.runtime.interop.tensors import address_of, as_array
from opweld.runtime.program import Program
from opweld.runtime.system import forks, pages
from opweld.runtime.system.threads import use_torch_threads
from opweld.torch.compiling import compiled
from opweld.torch.segment import Segment

_MOST_PLANS, _MOST_VARIANTS = 64, 8


class _Result(NamedTuple):
    """If its size depends on data, `layout` is None, and the program allocates it in `order`."""

    dtype: torch.dtype
    layout: Layout | None
    order: tuple[int, ...]


class _Plan(NamedTuple):
    program: Program
    frame: array.array[int]
    tensors: list[tuple[int, int]]  # each tensor's index in the arguments, and in the frame
    results: list[tuple[Any, Any, torch.dtype, int]]  # shape, strides, dtype, index in the frame
    keys: int
    numbers: list[Array]  # kept alive, because the frame points into them


class _Compiled(NamedTuple):
    """What has been compiled for one set of frozen tensors, which may be the empty set."""

    variants: dict[Hashable, Program]
    plans: dict[Hashable, _Plan]
    weights: list[weakref.ref[torch.Tensor]]  # when one is freed, all this is dropped


def _eager_layout(example: torch.Tensor, value: Value) -> Layout:
    if all(isinstance(n, int) for n in (*example.stride(), *value.shape)):
        return Layout(value.shape, example.stride())
    hints = [n if isinstance(n, int) else n.node.hint or 1 << 40 for n in example.stride()]
    return Layout.dense(value.shape, sorted(range(value.rank), key=lambda axis: -hints[axis]))


def _strides_key(tensor: torch.Tensor, value: Value) -> Hashable:
    """What a variant assumes: the strides or, for symbolic sizes, the axis order and density."""
    if not symbols_in(value.shape):
        return tensor.stride()
    strides = tensor.stride()
    # An axis of size 1 has the same stride as the next one out, so sort it after that one.
    order = tuple(
        sorted(range(value.rank), key=lambda axis: (-strides[axis], value.shape[axis] == 1))
    )
    return order, Layout(tuple(tensor.shape), strides).is_dense(order)


def _input_layout(key: Any, value: Value) -> Layout:
    if not symbols_in(value.shape):
        return Layout(
            value.shape, tuple(0 if n == 1 else s for n, s in zip(value.shape, key, strict=True))
        )
    order, is_dense = key
    return Layout.dense(value.shape, order) if is_dense else any_strides(value.shape, order)


class Native:
    """A callable segment. Its module takes `inputs`, any random keys, and a tensor per result."""

    def __init__(
        self,
        segment: Segment,
        results: list[Node],
        exact: Collection[Node],
        frozen: Collection[Node],
        rules: Sequence[Rule],
    ) -> None:
        self.results, self._rules, self._scalars = results, rules, segment.scalars
        block, written = segment.block, list(segment.writes.values())
        defined = {*block.defines, *segment.scalars.values()}
        has_windows = any(op.definition in (opset.conv, opset.conv_transpose) for op in block)
        values, self._results = [], []
        for node in results:
            value, example = segment.values[node], example_of(node)
            layout = _eager_layout(example, value)
            if has_windows and value.rank == 4 and node not in exact:
                layout = Layout.dense(value.shape, Format.NHWC.order(4))
            is_planned = defined.issuperset(symbols_in(value.shape))
            with Builder(block):
                values.append(value if is_planned else opset.transpose(value, perm=layout.order))
            self._results.append(
                _Result(example.dtype, layout if is_planned else None, layout.order)
            )
        Builder(block).create(yield_, [*values, *(new for _, new in written)])
        self._module = Module(block, tuple(map(str, range(len(values) + len(written)))))
        remove_dead_code(self._module)
        overwritten = [old for old, _ in written]
        self._values = [
            x
            for x in segment.inputs
            if x.uses or x in overwritten or symbols_in(x.shape) or x in segment.scalars
        ]
        self.inputs = [segment.inputs[value] for value in self._values]
        self._keys = segment.keys if segment.keys and segment.keys.uses else None
        self._frozen = [
            i
            for i, node in enumerate(self.inputs)
            if node in frozen and not symbols_in(self._values[i].shape)
        ]
        self._destinations = {len(values) + i: old for i, old in enumerate(overwritten)}
        self._written = {self._values.index(old) for old in overwritten}
        self._borrowed = [
            i for i, node in enumerate(self.inputs) if overwritten and node.op != "placeholder"
        ]
        self._places = {}
        for i, (value, result) in enumerate(zip(values, self._results, strict=True)):
            if result.layout:
                self._destinations[i] = self._places[i] = _place_for(value, block, f"result {i}")
        block.arguments = (*self._values, *filter(None, [self._keys]), *self._places.values())
        self._compiled: dict[tuple[int, ...], _Compiled] = {}  # by the frozen tensors' `id`
        self._lock = forks.Lock()

    def __call__(self, arguments: list[Any]) -> list[torch.Tensor]:
        if self._borrowed:
            self._separate(arguments)
        key = (
            torch.get_num_threads(),
            *[
                (x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x)
                for x in arguments
            ],
        )
        variants, plans, _ = self._compiled_for([arguments[i] for i in self._frozen])
        if (plan := plans.get(key)) is None:
            with self._lock:
                plan = self._plan(self._variant(variants, arguments), arguments)
                _remember(plans, key, plan, _MOST_PLANS)
        frame, results = plan.frame[:], []
        for i, slot in plan.tensors:
            frame[slot] = address = arguments[i].data_ptr()
            if not address and arguments[i].numel():
                raise Error(f"{self._values[i]} has no memory")
        for shape, strides, dtype, slot in plan.results:
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
            frame[slot] = address = results[-1].data_ptr()
            pages.prefer_huge(address, results[-1].nbytes)
        if self._keys:
            keys = torch.empty(self._keys.shape, dtype=torch.int64, device="cpu").random_()  # type: ignore[arg-type]
            frame[plan.keys] = keys.data_ptr()
        run_with_lent_workspace(plan.program, frame)
        if len(results) < len(self._results):
            self._collect(plan.program, frame, results)
        return results

    def _compiled_for(self, weights: list[torch.Tensor]) -> _Compiled:
        key, table = tuple(map(id, weights)), self._compiled
        if key not in table:
            watches = [weakref.ref(x, lambda _: table.pop(key, None)) for x in weights]
            table.setdefault(key, _Compiled({}, {}, watches))
        return table[key]

    def _separate(self, arguments: list[Any]) -> None:
        """Copy the views that PyTorch has taken of an input that this segment changes."""
        changed = {arguments[i].untyped_storage().data_ptr() for i in self._written}
        for i in self._borrowed:
            x = arguments[i]
            if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in changed:
                arguments[i] = x.clone()

    def _collect(
        self, program: Program, frame: array.array[int], results: list[torch.Tensor]
    ) -> None:
        unplanned = [(i, each) for i, each in enumerate(self._results) if not each.layout]
        for (i, (dtype, _, order)), (_, _, data, sizes, _) in zip(
            unplanned, program.outputs, strict=True
        ):
            stored = torch.empty(tuple(frame[sizes]), dtype=dtype, device="cpu")
            ctypes.memmove(stored.data_ptr(), frame[data], stored.nbytes)
            program.runtime.release(frame[data])
            results.insert(i, stored.permute(undoing(order)))

    def _plan(self, program: Program, arguments: list[Any]) -> _Plan:
        frame, tensors, numbers = program.blank_frame[:], [], []
        sizes: dict[Symbol, Size] = {}
        use_torch_threads(frame)

        def add(
            value: Value, shape: Sequence[int], strides: Sequence[int], address: int = 0
        ) -> int:
            slot, dtype = len(frame), value.dtype
            frame.extend(
                (address, dtype.code, len(shape), *shape, *(s * dtype.bytes for s in strides))
            )
            sizes.update(
                (s, n) for s, n in zip(value.shape, shape, strict=True) if isinstance(s, Symbol)
            )
            return slot

        for i, (value, given) in enumerate(zip(self._values, arguments, strict=True)):
            if i in self._frozen:
                continue
            if isinstance(given, torch.Tensor):
                _check_type(given, value)
                tensors.append((i, add(value, given.shape, given.stride())))
            elif value.rank:
                add(value, (given, 0), (0, 1))
            else:
                numbers.append(np.array(given, value.dtype.numpy))
                add(value, (), (), address_of(numbers[-1]))
                if value in self._scalars:
                    sizes[self._scalars[value]] = given
        keys = add(self._keys, substitute(self._keys.shape, {}), (1,)) if self._keys else 0
        results = []
        for i, place in self._places.items():
            dtype, layout, _ = self._results[i]
            assert layout is not None
            shape, strides = substitute((layout.shape, layout.strides), sizes)
            results.append((shape, strides, dtype, add(place, shape, strides)))
        return _Plan(program, planned(program, frame), tensors, results, keys, numbers)

    def _variant(self, variants: dict[Hashable, Program], arguments: list[Any]) -> Program:
        strides = {
            value: _strides_key(given, value)
            for value, given in zip(self._values, arguments, strict=True)
            if isinstance(given, torch.Tensor)
        }
        if (key := tuple(strides.values())) not in variants:
            layouts = {value: _input_layout(each, value) for value, each in strides.items()}
            layouts |= {
                place: layout
                for i, place in self._places.items()
                if (layout := self._results[i].layout)
            }
            weights = {self._values[i]: arguments[i] for i in self._frozen}
            _remember(variants, key, self._compile(layouts, weights), _MOST_VARIANTS)
        return variants[key]

    def _compile(self, layouts: dict[Value, Layout], weights: dict[Value, torch.Tensor]) -> Program:
        module, twins = self._module.clone(), {}
        for value, twin in zip(self._module.inputs, module.inputs, strict=True):
            if value in weights:
                with Builder(module.body, module.body.first):
                    twin.replace_with(opset.constant(value=as_array(weights[value], value.name)))
            else:
                twins[value] = twin
        module.body.arguments, places = tuple(twins.values()), {x: i for i, x in enumerate(twins)}
        calling = CallingConvention(
            {places[value]: layout for value, layout in layouts.items() if value in places},
            {i: places[value] for i, value in self._destinations.items()},
            trusted=True,
        )
        return compiled(module, calling, self._rules, frozen=bool(weights))


def _place_for(result: Value, block: Block, name: str) -> Value:
    """The input that a result is written into. A size read from data gets a new symbol there."""
    shape = []
    for size in result.shape:
        if any(symbol.signed for symbol in symbols_in(size)):
            size = Symbol.fresh()
            block.defines += (size,)
        shape.append(size)
    return Value(TensorType(result.dtype, tuple(shape)), block, name)


def _check_type(tensor: torch.Tensor, value: Value) -> None:
    """Dynamo's guards check this too, but saved-tensor hooks can change a tensor afterwards."""
    sizes = zip(value.shape, tensor.shape, strict=False)
    alike = tensor.ndim == value.rank and all(a == b or not isinstance(a, int) for a, b in sizes)
    if not (alike and tensor.is_cpu and dtype_of(tensor.dtype) is value.dtype):
        raise Error(f"{value} was traced, but a tensor of {tensor.dtype}{list(tensor.shape)} came")


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
