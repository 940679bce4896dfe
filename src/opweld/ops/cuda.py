"""Planning and running an operator on an NVIDIA GPU, with PyTorch's memory and streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opweld.errors import Error, Status
from opweld.kernels.core.declaration import Device
from opweld.kernels.core.registry import kernels_on
from opweld.kernels.cuda.launches import ALIGNMENT, INTERPRETED, Launches, Operand
from opweld.ops import operands
from opweld.ops.executor import Executor, T
from opweld.ops.operands import Description, Located
from opweld.ops.planning import Plan, Validated
from opweld.ops.specification import MATH_MODES, Specification
from opweld.runtime.interop import tensors

Launchers = list[Callable[..., Any]]  # one for each launch


@dataclass(frozen=True)
class CudaPlan(Plan):
    launches: Launches
    loaded: dict[tuple[bool, ...], Launchers] = field(default_factory=dict)  # keyed by alignment


def plan(spec: Specification, inputs: Sequence[Description], call: Validated) -> CudaPlan:
    if operands.SIMULATES_CUDA and not INTERPRETED:
        raise Error("OPWELD_SIMULATE_CUDA needs TRITON_INTERPRET=1 before Triton is imported")
    described = [*inputs, call.result]
    *given, out = (
        Operand(slot, each.dtype, *geometry, *each.twist)
        for slot, (each, geometry) in enumerate(zip(described, call.arranged.tensors, strict=True))
    )
    launches = Launches(allows_tf32=call.math == MATH_MODES[1])
    kernel = kernels_on(Device.CUDA, spec.definition)[call.variant_index]
    kernel.emit(launches, out, *given, **{**call.attributes, **call.arranged.attributes})
    return CudaPlan(
        described, operands.result_allocator(call.result, call.order, torch=True), launches
    )


@contextlib.contextmanager
def _on_device_of(tensor: Any) -> Iterator[None]:
    """Triton compiles for the current device, and launches there."""
    try:
        with torch.cuda.device(tensor.get_device()):
            yield
    except Error:
        raise
    except Exception as error:  # Triton and the driver raise many kinds
        raise Error(f"Triton failed on {tensor.device}: {error}", Status.RUNTIME_FAULT) from error


class CudaExecutor(Executor[T]):
    _plan: CudaPlan

    def _attach(self, located: Sequence[Located]) -> None:
        plan, held = self._plan, [holder for holder, _, _ in located]
        alignments = tuple(address % ALIGNMENT == 0 for _, address, _ in located)
        if alignments not in plan.loaded:
            with _on_device_of(held[-1]):
                workspace = _new_bytes(0, held[-1].device)  # aligned like a real workspace
                launchers = [each.load([*held, workspace]) for each in plan.launches.listed]
            plan.loaded[alignments] = launchers
        pins = [tensors.Pin(x, written=i == len(held) - 1) for i, x in enumerate(held)]
        self._bound = held, pins, plan.loaded[alignments]  # one store, for thread safety
        self._tensors, self.workspace_size = held, plan.launches.workspace_size
        self.math = MATH_MODES[plan.launches.uses_tf32]

    def _execute(self, workspace: Any, stream: Any) -> None:
        held, pins, launchers = self._bound
        if stream is not None:
            _check_stream(stream, held[-1].device)
        if workspace is not None:
            self._check_workspace(workspace, held)
        for pin in pins:
            pin.before_run()
        chosen = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
        with _on_device_of(held[-1]), chosen:
            if workspace is None and self.workspace_size:
                workspace = _new_bytes(self.workspace_size, held[-1].device)
            used = held if workspace is None else [*held, workspace]
            for launch, launcher in zip(self._plan.launches.listed, launchers, strict=True):
                launcher(*launch.bound(used))
            for tensor in used if stream is not None else ():
                _record_stream(stream, tensor)

    def _check_workspace(self, workspace: Any, held: Sequence[Any]) -> None:
        device = self._plan.tensors[-1].device
        if operands.device_of(workspace) != device:
            raise Error(f"the workspace must be a PyTorch tensor on {device}, as the operands are")
        start, size = operands.locate(workspace, "the workspace")[1], workspace.nbytes
        if size < self.workspace_size:
            message = f"the workspace has {size} bytes, but the plan needs {self.workspace_size}"
            raise Error(message, Status.WORKSPACE_TOO_SMALL)
        if not workspace.is_contiguous() or (self.workspace_size and start % ALIGNMENT):
            raise Error(f"the workspace must be contiguous, and aligned to {ALIGNMENT} bytes")
        for tensor, (low, high) in zip(held, self._plan.spans, strict=True):
            if max(start, tensor.data_ptr() + low) < min(start + size, tensor.data_ptr() + high):
                raise Error("the workspace overlaps an input or an output")


def _check_stream(stream: Any, device: torch.device) -> None:
    if not isinstance(stream, torch.cuda.Stream):
        raise Error(f"for CUDA tensors the stream must be a torch.cuda.Stream, not {type(stream)}")
    if stream.device != device:
        raise Error(f"the stream is on {stream.device}, but the operands are on {device}")


def _record_stream(stream: Any, tensor: Any) -> None:
    """Stop the allocator from reusing the tensor's memory before the stream is done with it."""
    if tensor.is_conj() or tensor.is_neg():  # PyTorch would record a resolved copy
        tensor = _new_bytes(0, tensor.device).set_(tensor.untyped_storage())
    tensor.record_stream(stream)


def _new_bytes(size: int, device: torch.device) -> Any:
    """Uses PyTorch's allocator, which is safe with streams and with CUDA graph capture."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:
        raise tensors.too_large("the workspace", size) from None
