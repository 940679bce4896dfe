"""Sequences and optionals at the edge of a program, which knows only tensors.

A sequence is the elements of all its items in one vector, and a table with a row for each item.
An optional output has a second output that says whether it is there.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error

TABLE, PRESENT = "\0table", "\0present"  # suffixes that name a container's pieces
START, RANK, SIZES = range(3)  # a row of the table. Sizes past the rank are 1
MOST_AXES = 8
ROW = SIZES + MOST_AXES


def flatten(name: str, items: Sequence[Array], dtype: np.dtype[Any]) -> dict[str, Array]:
    table, start = np.ones((len(items), ROW), np.int64), 0
    for row, item in zip(table, items, strict=True):
        if item.dtype != dtype:
            raise Error(f'input "{name}" holds dtype {item.dtype}, but the model takes {dtype}')
        if item.ndim > MOST_AXES:
            raise Error(f'input "{name}" holds rank {item.ndim}; the most is {MOST_AXES}')
        row[: SIZES + item.ndim] = (start, item.ndim, *item.shape)
        start += item.size
    elements = np.concatenate([np.empty(0, dtype), *(item.ravel() for item in items)])
    return {name: elements, name + TABLE: table}


def unflatten(pieces: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild each value from its pieces: as an array, a list of arrays, or None."""

    def whole(name: str) -> Any:
        if not pieces.get(name + PRESENT, True):
            return None
        if name + TABLE not in pieces:
            return pieces[name]
        rows = pieces[name + TABLE].tolist()
        shapes = ((row[START], row[SIZES:][: row[RANK]]) for row in rows)
        return [pieces[name][at : at + math.prod(shape)].reshape(shape) for at, shape in shapes]

    return {name: whole(name) for name in pieces if not is_piece(name)}


def is_piece(name: str) -> bool:
    return name.endswith((TABLE, PRESENT))


def owner(piece: str) -> str:
    return piece.rpartition("\0")[0]


def legible(name: str) -> str:
    """A piece's name for people to read, such as "items.table"."""
    return name.replace("\0", ".") if is_piece(name) else name
