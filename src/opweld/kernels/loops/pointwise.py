"""The loop nest of a group without reductions."""

from collections.abc import Sequence

from opweld.dsl.layout import Run
from opweld.dsl.values import Val
from opweld.dsl.view import Point, View
from opweld.ir import Value
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import Form
from opweld.kernels.loops.nest import runs_of, sweep


def emit_pointwise(epilogue: Epilogue, lanes: int) -> None:
    runs = runs_of(epilogue, epilogue.view.layout.order)
    if _has_short_rows(epilogue, runs, lanes):
        _several_rows_at_once(epilogue, runs, lanes)
        return
    known: dict[Value, Val] = {}

    def hoist(row: Point) -> None:
        """LLVM would load these again and again, in case a store changed them."""
        for leaf, view in epilogue.streamed.items():
            if view.strides[runs[-1].axis] == 0:
                known[leaf] = view.load(row)

    sweep(runs, lanes, epilogue.cost, lambda at: epilogue.finish(at, known), before_row=hoist)


def _has_short_rows(epilogue: Epilogue, runs: Sequence[Run], lanes: int) -> bool:
    """Whether a vector holds several rows, as of pixels' colours, and one load fetches them."""
    if len(runs) < 2 or epilogue.group.having(Form.POINT):
        return False
    (down, _), (along, size) = runs[-2:]
    if not isinstance(size, int) or not 0 < size <= lanes // 2:
        return False
    steps = [(x.strides[down], x.strides[along]) for x in epilogue.layouts]
    is_near = all(row in range(size + 1) and item in (-1, 0, 1) for row, item in steps)
    return is_near and steps[-1] == (size, 1) and not epilogue.view.dtype.is_complex


def _several_rows_at_once(epilogue: Epilogue, runs: Sequence[Run], lanes: int) -> None:
    *outer, (along, size) = runs
    assert isinstance(size, int)
    down, height = outer[-1].axis, lanes // size

    def load(view: View, rows: Point) -> Val:
        row, item = view.strides[down], view.strides[along]
        assert isinstance(row, int) and isinstance(item, int)
        before = size - 1 if item < 0 else 0
        count = (rows.count - 1) * row + abs(item) * (size - 1) + 1
        span = (view.pointer(rows.index) + -before).load(lanes, count)
        return span.shuffled([before + i // size * row + i % size * item for i in range(lanes)])

    def body(rows: Point) -> None:
        known = {leaf: load(view, rows) for leaf, view in epilogue.streamed.items()}
        point = rows.along(along, 0, lanes, rows.count * size)
        epilogue.finish(point, known)

    sweep(outer, height, epilogue.cost, body)
