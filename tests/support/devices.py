"""Lets the operators' tests, which are written for NumPy arrays, run on the CUDA back end."""

import math
import os

import numpy as np
import torch
from hypothesis import currently_in_test_context, reject

from opweld import ops
from opweld.ops.operands import SIMULATES_CUDA
from opweld.runtime.interop.tensors import as_array
from tests.support.harness import guarded

DEVICE = "cpu" if SIMULATES_CUDA else "cuda"
# Where the examples are few, so that the interpreter is done in a minute, they are also small.
_MOST_ELEMENTS = 50_000 if "OPWELD_EXAMPLES" in os.environ else math.inf


def hasten_the_interpreter(patch):
    """It spends most of its time setting itself up again for each call within a kernel."""
    from triton.runtime import interpreter

    kind, seen = interpreter.InterpretedFunction, set()
    first_call = kind.__call__

    def call(function, *arguments, **options):
        if function in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function)
        return first_call(function, *arguments, **options)

    patch.setattr(kind, "__call__", call)


class Mirror:
    """An array's copy on the device, with its gaps and broadcasts. PyTorch reverses no axis."""

    def __init__(self, array):
        if array.size > _MOST_ELEMENTS and currently_in_test_context():
            reject()
        self.array, self.strides = array, [abs(stride) for stride in array.strides]
        last = sum((size - 1) * s for size, s in zip(array.shape, self.strides, strict=True))
        memory, self.margin = guarded([last + array.itemsize if array.size else 0], np.uint8)
        self.elements(memory)[...] = array
        self.memory, dtype = torch.from_numpy(memory).to(DEVICE), getattr(torch, array.dtype.name)
        steps = [stride // array.itemsize for stride in self.strides]
        flat = self.memory.view(dtype) if array.size else self.memory.new_empty(0, dtype=dtype)
        self.tensor = flat.as_strided(array.shape, steps)

    def elements(self, memory):
        return np.ndarray(self.array.shape, self.array.dtype, memory, strides=self.strides)

    def copy_back(self):
        memory = self.memory.cpu().numpy().copy()
        self.array[...] = self.elements(memory)
        self.elements(memory)[...] = np.full(16, 0xFF, np.uint8).view(self.array.dtype)[0]
        assert (memory == 0xFF).all() and (self.margin == 0xFF).all(), "wrote between the elements"


def moved(x):
    return Mirror(x).tensor if isinstance(x, np.ndarray) else x


class _Executor:
    def __init__(self, operator, *arguments, out=None, **options):
        self.mirror = None if out is None else Mirror(out)
        out = self.mirror and self.mirror.tensor
        self.inner = operator.plan(*map(moved, arguments), out=out, **options)
        self.workspace_size, self.out = self.inner.workspace_size, self.inner.out

    def run(self, workspace):
        scratch = Mirror(workspace)
        assert self.inner.run(scratch.tensor) is self.mirror.tensor
        scratch.copy_back()
        self.mirror.copy_back()
        return self.mirror.array


class _Operator:
    def __init__(self, operator):
        self.operator = operator

    def __call__(self, *arguments, **options):
        return as_array(self.operator(*map(moved, arguments), **options).cpu(), "the result")

    def plan(self, *arguments, **options):
        return _Executor(self.operator, *arguments, **options)


class MirroredOps:
    """Stands in for `opweld.ops`."""

    def __getattr__(self, name):
        return _Operator(getattr(ops, name))
