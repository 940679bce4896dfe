"""How far a quantised model's outputs are from the float model's."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opweld.dtypes import Array, DType
from opweld.model import Model
from opweld.quantisation.samples import Feeds


class Deviation(NamedTuple):
    """For floats, `error` is the norm of the difference as a share of the float output's norm.

    For other dtypes it is the share of elements that differ, and there is no cosine. It is
    infinite if a shape differs, or where NaN and infinity lie.
    """

    error: float
    cosine: float | None = None


def worst(deviations: Mapping[str, Deviation]) -> float:
    return max((each.error for each in deviations.values()), default=0)


def deviation(ours: Sequence[Array], exact: Sequence[Array]) -> Deviation:
    """Of one output, over several calls."""
    if any(a.shape != b.shape for a, b in zip(ours, exact, strict=True)):
        return Deviation(math.inf)
    a, b = (np.concatenate([x.ravel() for x in side]) for side in (ours, exact))
    if not DType.of(b.dtype).is_float:
        return Deviation(np.count_nonzero(a != b) / max(b.size, 1))
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return Deviation(math.inf)
    a, b = a[finite], b[finite]
    own, size, apart = (float(np.linalg.norm(x)) for x in (a, b, a - b))
    if not (own and size):
        return Deviation(1 if size else math.inf, 0) if apart else Deviation(0, 1)
    return Deviation(apart / size, float(np.sum(a * b)) / own / size)


class Judge:
    """Holds the float model's outputs for the samples."""

    def __init__(self, exact: Model, samples: Sequence[Feeds]) -> None:
        self.samples, self._exact = samples, [exact.run(feeds) for feeds in samples]
        if worst(self.deviations(exact.run, 1)):
            warnings.warn("the model draws random numbers, which add to the error", stacklevel=3)

    def deviations(
        self, run: Callable[[Feeds], Mapping[str, Array]], most_calls: int | None = None
    ) -> dict[str, Deviation]:
        exact, ours = self._exact[:most_calls], list(map(run, self.samples[:most_calls]))
        return {
            name: deviation([each[name] for each in ours], [each[name] for each in exact])
            for name in exact[0]
        }
