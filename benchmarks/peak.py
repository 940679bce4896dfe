"""This machine's FMA peak and memory bandwidth, measured with the compiler that the kernels use."""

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
STREAMS = 4  # of memory, read side by side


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


@routine(PointerTo(f32), i64)
def read_streams(data, length):
    lanes = 2 * host().tiling.lanes(f32)
    totals = [Var(data.load(lanes)) for _ in range(STREAMS)]
    with loop(0, length, lanes) as position:
        for i, total in enumerate(totals):
            total.set(total + (data + length * i + position).load(lanes))
    data.store(sum(totals[1:], totals[0].get()))


def read_meter(threads):
    """A function that reads far more than any cache holds on each thread, and gives bytes/s."""
    library = Library(
        [u.compile() for u in units_of([read_streams], host())], [read_streams.name], {}
    )
    arrays = [np.full((STREAMS, 1 << 24), 0.0, np.float32) for _ in range(threads)]
    pool = ThreadPoolExecutor(threads)

    def rate(data):
        native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library[read_streams.name])
        began = time.perf_counter()
        native(data.ctypes.data, data.shape[1])
        return data.nbytes / (time.perf_counter() - began)

    return lambda: sum(pool.map(rate, arrays))
