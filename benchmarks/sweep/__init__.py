"""Every ONNX operator, alone, at realistic shapes. `python -m benchmarks.sweep` times them."""

from dataclasses import replace

from benchmarks.sweep import control, elementwise, indexing, products, reductions, shapes, windows

_FAMILIES = (elementwise, reductions, shapes, indexing, windows, products, control)
_WRITTEN = [case for family in _FAMILIES for case in family.CASES]

# A case with sizes that may vary is timed both ways.
CASES = [
    replace(case, is_symbolic=is_symbolic)
    for case in _WRITTEN
    for is_symbolic in (False, True)[: 1 + case.may_vary]
]
