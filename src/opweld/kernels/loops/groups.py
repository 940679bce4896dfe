"""Choosing the loop nest for a group that has no anchor to bring its own."""

from opweld.backend.target import Tiling
from opweld.dsl.view import View
from opweld.dtypes import f32
from opweld.ir.sizes import at_most, product
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form
from opweld.kernels.core.task import fallback
from opweld.kernels.loops.column_reduction import ColumnReduction
from opweld.kernels.loops.pointwise import emit_pointwise
from opweld.kernels.loops.reduction import Reduction
from opweld.kernels.loops.row_reduction import RowReduction
from opweld.kernels.loops.strides import with_usual_strides

_SMALL = 1024  # elements, for which a second version of the loops is not worth compiling


def emit_group(epilogue: Epilogue, tiling: Tiling) -> None:
    group = epilogue.group

    def usual(out: View, *views: View) -> None:
        leaves = {**epilogue.views, **dict(zip(group.streamed, views, strict=True))}
        _emit(Epilogue(group, leaves, [out, *epilogue.results[1:]]), tiling, is_usual=True)

    def otherwise() -> None:
        with fallback():
            _emit(epilogue, tiling, is_usual=False)

    is_one_loop = len(epilogue.shape) == 1 and not group.having(Form.REDUCTION)
    if at_most(product(epilogue.shape), _SMALL) or (is_one_loop and _packing(epilogue) == 1):
        _emit(epilogue, tiling, is_usual=False)
    else:
        streamed = (epilogue.views[leaf] for leaf in group.streamed)
        with_usual_strides(usual, epilogue.view, *streamed, otherwise=otherwise)


def _emit(epilogue: Epilogue, tiling: Tiling, *, is_usual: bool) -> None:
    """Only the usual case gets the loops that take more code."""
    if epilogue.group.having(Form.REDUCTION):
        reduction = Reduction(epilogue)
        nest = (RowReduction if reduction.is_innermost else ColumnReduction)(reduction, tiling)
        (nest.split if is_usual and nest.should_split() else nest.in_blocks)()
    else:
        emit_pointwise(
            epilogue,
            tiling.lanes(f32) * (_packing(epilogue) if is_usual else 1),
        )


def _packing(epilogue: Epilogue) -> int:
    """How many of the group's widest elements take the room of a float32."""
    group = epilogue.group
    if group.having(Form.POINT):
        return 1
    values = [*group.leaves, *(op.result for op in group.ops)]
    return max(f32.bytes // max(x.dtype.computed.bytes for x in values), 1)
