"""Keeping the length of a recurrent layer's input dynamic.

Dynamo finds each result's shape before the backend sees the graph. For a recurrent layer it runs
PyTorch's decomposition, which unrolls the sequence, and so guards on its length. No hook comes that
early, so the decomposition is wrapped. Graphs for other backends are traced as before.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert

from opweld.formats.aten.recurrent import OPERATORS, as_loops
from opweld.torch.backend import backend


def keep_lengths_dynamic() -> None:
    for kind, op in OPERATORS.items():
        for key, theirs in op.py_kernels.items():
            op.py_kernels[key] = _only_for_us(as_loops(kind, theirs), theirs)
        op._dispatch_cache.clear()


def _only_for_us(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any, **named: Any) -> Any:
        return (ours if _traces_for_us() else theirs)(*arguments, **named)

    return kernel


def _traces_for_us() -> bool:
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    compiler = tracer and tracer.output and tracer.output.compiler_fn
    for wrapped in ("_torchdynamo_orig_backend", "compiler_fn"):  # by Dynamo, by `torch.compile`
        compiler = getattr(compiler, wrapped, compiler)
    return compiler is backend
