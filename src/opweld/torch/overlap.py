"""Inputs that share memory with one that the graph changes.

Dynamo does not guard on inputs' addresses, and AOTAutograd assumes that they will always overlap as
they did at the first call. So we trace with inputs that share no memory, and check each call.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from opweld.dtypes import Array, u8
from opweld.runtime.interop.tensors import array_over, measure, overlap
from opweld.torch.memory import examples_of, storage_of

_Strided = tuple[Sequence[int], Sequence[int], int]  # sizes, strides, and the bytes of an element


def apart(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs to trace with. One that shares its storage is replaced by one that does not."""
    examples = examples_of(graph.graph.find_nodes(op="placeholder"))
    counts = Counter[int | None](filter(None, map(storage_of, examples)))
    return [
        _stand_in(x, example, detect_fake_mode(inputs)) if counts[storage_of(example)] > 1 else x
        for x, example in zip(inputs, examples, strict=True)
    ]


def _stand_in(x: torch.Tensor, example: torch.Tensor, mode: Any) -> torch.Tensor:
    example = x if isinstance(x, FakeTensor) else example
    with mode, torch.enable_grad():
        count = example.untyped_storage().nbytes() // x.itemsize
        whole = torch.empty(count, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
        view = whole.clone().as_strided(example.shape, example.stride(), example.storage_offset())
        return view.detach().requires_grad_(x.requires_grad) if x.is_leaf else view


class Overlap:
    """Says whether an input that a call changes overlaps itself or another input."""

    def __init__(self, examples: Sequence[Any], changed: Collection[int]) -> None:
        self._changed, self._first = changed, min(changed)
        self._fixed: list[tuple[int, int]] = []  # each input's index, and the bytes that it spans
        self._varying: list[int] = []
        for i, x in enumerate(examples):
            if storage_of(x) is None:
                continue
            is_fixed = all(isinstance(n, int) for n in (*x.shape, *x.stride()))
            if is_fixed and not (measures := measure(*_strided(x)))[1]:
                self._fixed.append((i, measures[0]))
            else:
                self._varying.append(i)

    def __call__(self, arguments: Sequence[Any]) -> bool:
        if type(arguments[self._first]) is FakeTensor:  # DDP traces through the graphs it has split
            return False
        spans = [(arguments[i].data_ptr(), length, i) for i, length in self._fixed]
        for i in self._varying:
            x = arguments[i]
            length, may_repeat = measure(x.shape, x.stride(), x.itemsize)
            if may_repeat and i in self._changed:
                return True
            spans.append((x.data_ptr(), length, i))
        spans.sort()
        reach = 0
        for start, length, _ in spans:
            if start < reach:
                return self._interleave_badly(arguments, spans)
            reach = start + length
        return False

    def _interleave_badly(
        self, arguments: Sequence[Any], spans: list[tuple[int, int, int]]
    ) -> bool:
        """Address ranges may overlap yet share no element, as two columns of one matrix do."""
        earlier: list[tuple[int, int, int]] = []
        for start, length, i in spans:
            earlier = [span for span in earlier if span[0] + span[1] > start]
            for first, _, j in earlier:
                if (i in self._changed or j in self._changed) and _share(
                    _strided(arguments[j]), _strided(arguments[i]), start - first
                ):
                    return True
            earlier.append((start, length, i))
        return False


def _strided(x: torch.Tensor) -> _Strided:
    return x.shape, x.stride(), x.itemsize


@lru_cache(4096)
def _share(first: _Strided, second: _Strided, distance: int) -> bool:
    return overlap(_outline(first, 0), _outline(second, distance))


def _outline(x: _Strided, offset: int) -> Array:
    """A tensor's bytes, as an array at a made-up address. It must never be read."""
    sizes, strides, itemsize = x
    in_bytes = [stride * itemsize for stride in strides]
    return array_over(4096 + offset, u8, (*sizes, itemsize), (*in_bytes, 1))
