"""Merging the pieces of a concat that already lie side by side, so that they can stay there."""

from collections import defaultdict
from collections.abc import Sequence

from opweld.ir import Module, Size, Value
from opweld.opset import concat, narrow, reshape
from opweld.opset.folding import FoldingBuilder


def merge_pieces(module: Module) -> None:
    """A concat may start with all the pieces of an earlier one, or with both halves of a split."""
    earlier: dict[object, list[tuple[list[Value], Value]]] = defaultdict(list)
    for op in (each for each in module.walk() if each.definition is concat):
        pieces, axis, result = list(op.operands), op.attributes["axis"], op.result
        alike, fewer = earlier[op.block, axis, pieces[0]], pieces
        for start, joined in alike:
            if start == pieces[: len(start)] and len(pieces) - len(start) + 1 < len(fewer):
                fewer = [joined, *pieces[len(start) :]]
        with FoldingBuilder.at(op):
            fewer = _with_slices_merged(fewer, axis)
            if len(fewer) < len(pieces):
                joined = concat(*fewer, axis=axis) if len(fewer) > 1 else fewer[0]
                op.result.replace_with(result := reshape(joined, shape=result.shape))
                op.erase()
        alike.append((pieces, result))


def _with_slices_merged(pieces: Sequence[Value], axis: int) -> list[Value]:
    merged = [pieces[0]]
    for piece in pieces[1:]:
        (x, start, stop), (y, following, end) = _range(merged[-1], axis), _range(piece, axis)
        if x is y and x is not piece and stop == following:
            is_whole = (start, end) == (0, x.shape[axis])
            merged[-1] = x if is_whole else narrow(x, axis=axis, start=start, count=end - start)
        else:
            merged.append(piece)
    return merged


def _range(piece: Value, axis: int) -> tuple[Value, Size, Size]:
    """The tensor that a piece is a slice of along the axis, and where it starts and stops."""
    op = piece.producer
    if (
        op
        and op.definition is narrow
        and (op.attributes["axis"], op.attributes["step"]) == (axis, 1)
    ):
        return op.operands[0], op.attributes["start"], op.attributes["start"] + piece.shape[axis]
    return piece, 0, piece.shape[axis]
