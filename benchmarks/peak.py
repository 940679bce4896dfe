"""This machine's FMA peak, measured with the same threads and compiler as the models."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opweld.dsl.control import loop
from opweld.dsl.linker import Library
from opweld.dsl.routine import PointerTo, routine, units_of
from opweld.dsl.target import host
from opweld.dsl.values import Var, fma
from opweld.dtypes import f32, i64

CHAINS = 12  # independent, and enough to fill every FMA unit's pipeline
TRIPS = 50_000_000


@routine(PointerTo(f32), i64)
def fma_chains(data, trips):
    lanes = host().tiling.lanes(f32)
    a, b, *starts = ((data + i * lanes).load(lanes) for i in range(CHAINS + 2))
    totals = [Var(start) for start in starts]
    with loop(trips):
        for total in totals:
            total.set(fma(a, b, total))
    for i, total in enumerate(totals):
        (data + i * lanes).store(total.get())


def peak_meter(threads):
    """A function that does nothing but FMAs on each thread, and sums their FLOP/s."""
    library = Library([u.compile() for u in units_of([fma_chains], host())], [fma_chains.name], {})
    lanes, pool = host().tiling.lanes(f32), ThreadPoolExecutor(threads)

    def rate(_):
        data = np.ones((CHAINS + 2) * lanes, np.float32)
        native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library[fma_chains.name])
        began = time.perf_counter()
        native(data.ctypes.data, TRIPS)
        return 2 * lanes * CHAINS * TRIPS / (time.perf_counter() - began)

    return lambda: sum(pool.map(rate, range(threads)))
