"""Choosing each activation's scale and zero point from the values that it takes on samples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opweld.dtypes import Array
from opweld.errors import Error
from opweld.ir import Builder, Module, Value, yield_
from opweld.model import Model
from opweld.quantisation.samples import Feeds

# A float's top 16 bits are its bin, so a histogram needs no range, and the samples one pass.
_BINS = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
_SHARES = np.geomspace(1, 1 / 8, 25)  # of the range that was seen, to try as the limits


class Grid(NamedTuple):
    """The 256 values that a byte stands for."""

    scale: Array
    zero_point: Array


def calibrated(
    module: Module,
    values: Sequence[Value],
    samples: Sequence[Feeds],
    compiled: Callable[[Module], Model],
) -> dict[Value, Grid]:
    copies: dict[Value, Value] = {}
    body = module.body.clone(copies)
    body.terminator.erase()
    Builder(body).create(yield_, [copies[x] for x in values])
    model = compiled(Module(body, tuple(f"opweld_activation_{i}" for i in range(len(values)))))
    histograms = np.zeros((len(values), len(_BINS)), np.int64)
    for feeds in samples:
        for counts, array in zip(histograms, model.run(feeds).values(), strict=True):
            counts += np.bincount(array.ravel().view(np.uint32) >> 16, minlength=len(_BINS))
    for x, counts in zip(values, histograms, strict=True):
        if counts[~np.isfinite(_BINS)].any():
            raise Error(f'cannot calibrate: on the samples, "{x.name}" holds NaN or infinity')
    return dict(zip(values, map(_best_grid, histograms), strict=True))


def _best_grid(counts: Array) -> Grid:
    """The one with the least squared error. Clipping a few outliers makes every step finer."""
    seen = (counts > 0) & (_BINS != 0)  # zero is always exact
    values, counts = _BINS[seen].astype(np.float64), counts[seen]
    lows, highs = values.min(initial=0) * _SHARES, values.max(initial=0) * _SHARES
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    steps = (highs - lows[:, None]) / 255
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    scale = steps[low, high] if steps[low, high] > np.finfo(np.float32).tiny else 1
    return Grid(np.array(scale, np.float32), np.array(np.rint(-lows[low] / scale), np.uint8))
