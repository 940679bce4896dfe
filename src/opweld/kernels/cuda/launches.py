"""What an operator is on a GPU: launches of Triton kernels, over tensors that are bound later."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from opweld.dsl.layout import Layout
from opweld.dtypes import DType
from opweld.errors import Unsupported
from opweld.kernels.cuda.views import View

INTERPRETED: bool = triton.knobs.runtime.interpret
ALIGNMENT = 16  # bytes. Triton compiles one kernel for pointers that have it, another for others.
_WORKSPACE = -1  # the slot of the workspace
_MOST_PROGRAMS = 2**31 - 1

Ints = tuple[int, ...]


def triton_type(dtype: DType) -> Any:
    return getattr(tl, dtype.part.full_name)


@dataclass(frozen=True)
class Operand:
    """A tensor that a kernel reads or writes. `slot` is its index in a run's tensors."""

    slot: int
    dtype: DType
    shape: Ints
    strides: Ints
    negated: bool = False
    conjugated: bool = False

    def along(self, axes: Sequence[int | None]) -> Operand:
        """A view with these axes. None inserts one of size 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return replace(self, shape=shape, strides=strides)

    def view(self, tensors: Sequence[Any]) -> View:
        pointer, strides = tensors[self.slot], self.strides
        if self.dtype.is_complex:
            strides = tuple(2 * stride for stride in strides)
        if self.dtype.is_complex or self.slot == _WORKSPACE:
            pointer = triton.reinterpret(pointer, triton_type(self.dtype))
        return View(pointer, strides, tl.constexpr(self.negated), tl.constexpr(self.conjugated))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: Sequence[Any]
    warps: int

    def bound(self, tensors: Sequence[Any]) -> list[Any]:
        """The arguments. `tensors` are the operands, the result and the workspace."""
        return [x.view(tensors) if isinstance(x, Operand) else x for x in self.arguments]

    def load(self, tensors: Sequence[Any]) -> Callable[..., Any]:
        """Compile it for tensors that are aligned as these are, and load it on the current GPU.

        The result takes `bound` arguments, and does nothing but queue them on the current stream.
        """
        kernel, grid = self.kernel, (self.programs, 1, 1)
        if not INTERPRETED:
            # Triton's default lets logarithms take subnormal numbers for 0.
            options = {"num_warps": self.warps, "enable_reflect_ftz": False}
            kernel = kernel.warmup(*self.bound(tensors), grid=grid, **options)
        start: Callable[..., Any] = kernel[grid]
        return start


@dataclass
class Launches:
    """What the kernel of an operator fills in."""

    allows_tf32: bool
    uses_tf32: bool = False
    workspace_size: int = 0
    listed: list[Launch] = field(default_factory=list)

    def add(self, kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
        if programs > _MOST_PROGRAMS:
            raise Unsupported(f"the result has {programs:,} tiles, more than one launch can have")
        if programs:
            self.listed.append(Launch(kernel, programs, arguments, warps))

    def scratch(self, dtype: DType, shape: Ints) -> Operand:
        """A dense tensor that is the whole workspace."""
        assert not self.workspace_size
        self.workspace_size = count_tiles([math.prod(shape) * dtype.bytes], [ALIGNMENT]) * ALIGNMENT
        strides: Any = Layout.dense(shape).strides
        return Operand(_WORKSPACE, dtype, shape, strides)


def tile(volume: int, *axes: tuple[int, int]) -> list[int]:
    """Power-of-two tile sides for (size, preferred side) pairs, with a product of at most `volume`.

    Each axis in turn takes up to its preferred side, and then each takes what is left.
    """
    sides = [1] * len(axes)
    for is_bounded in (True, False):
        for i, (size, preferred) in enumerate(axes):
            room = volume * sides[i] // math.prod(sides)
            whole = triton.next_power_of_2(max(size, 1))
            sides[i] = min(whole, room, preferred if is_bounded else room)
    return sides


def count_tiles(sizes: Sequence[int], sides: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(sizes, sides, strict=True))


def without_padding(*batched: Operand) -> list[Operand]:
    """Drop the batch axes on which the first operand has size 1, but keep at least one."""
    *batch, _, _ = batched[0].shape
    kept = [axis for axis, size in enumerate(batch) if size != 1] or [0]
    return [each.along([*kept, -2, -1]) for each in batched]
