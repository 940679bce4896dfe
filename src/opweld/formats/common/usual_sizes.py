"""Guesses at the sizes that an input leaves open, for when the user gives no hints."""

import math
from collections.abc import Sequence

from opweld.dtypes import DType

_BATCH, _LEAST, _MOST = 2, 64, 4096
_SAMPLE = 3 * 256 * 256  # elements of a picture, a recording or a sentence's features


def usual_sizes(dtype: DType, shape: Sequence[object]) -> list[int]:
    """Every axis's size. Those that are not integers in `shape` are open.

    The first axis is taken for a small batch. Integers are taken for tokens, which are few.
    """
    has_batch = len(shape) > 1 or not dtype.is_float
    sample = shape[has_batch:]
    fixed = [max(size, 1) for size in sample if isinstance(size, int)]
    guess = _LEAST
    if dtype.is_float and (open_axes := len(sample) - len(fixed)):
        guess = min(max(round((_SAMPLE // math.prod(fixed)) ** (1 / open_axes)), _LEAST), _MOST)
    guesses = [_BATCH] * has_batch + [guess] * len(sample)
    return [size if isinstance(size, int) else n for size, n in zip(shape, guesses, strict=False)]
