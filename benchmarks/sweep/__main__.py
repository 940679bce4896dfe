"""Times every ONNX operator beside ONNX Runtime and the machine's limits, worst first."""

import argparse
import math
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np

import opweld
from benchmarks.sweep import CASES
from opweld.backend.target import host
from opweld.cli.engines import difference, onnx_runtime
from opweld.cli.peaks import peak_meter, read_meter
from opweld.cli.timing import alternate, format_time

_TURN = 0.015  # seconds
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Row(NamedTuple):
    name: str
    ours: float
    ratio: float  # NaN if ONNX Runtime cannot run the case
    of_limit: float
    is_right: bool
    is_named_slow: bool

    def __str__(self):
        notes = "WRONG " * (not self.is_right) + "(reported as slow) " * self.is_named_slow
        figures = f"{self.ratio:6.2f}x {format_time(self.ours):>9} {self.of_limit:5.0%}"
        return f"{figures}  {notes}{self.name[:140]}"


def _multiply_adds(case, arrays, result):
    x, w, *others = *arrays.values(), None, None
    match case.title:
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "Gemm":
            return result.size * x.shape[0 if "transA" in case.details else -1]
        case "Conv" | "ConvInteger" | "DeformConv":
            return result.size * w[0].size
        case "QLinearConv":
            return result.size * others[1][0].size
        case "ConvTranspose":
            return x.size * w[0].size
        case "RNN" | "GRU" | "LSTM":
            return x[..., 0].size * (w.size + others[0].size)
        case "Attention":
            return 2 * x.size * w.shape[-2]
    return 0


def _agree(ours, theirs):
    """Quantised values may fall one step the other way."""
    if ours.dtype.itemsize == 1 and ours.dtype != bool and ours.shape == theirs.shape:
        return np.abs(ours.astype(int) - theirs).max() <= 1
    tolerance = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-9}.get(ours.dtype.name, 0)
    return difference([ours], [theirs]) <= tolerance


def _measure(case, options, flops, bandwidth):
    arrays = case.arrays()
    source, feeds = case.model(arrays)
    model = opweld.load(source, options.threads)
    results = list(model.run(feeds).values())
    calls, is_right = {"ours": partial(model.run, feeds)}, True
    try:
        expected = onnx_runtime(source, 1)(feeds)  # with more threads, its scatters race
    except Exception as refusal:  # its exceptions have no common base
        print(f"ONNX Runtime cannot run {case.name}: {type(refusal).__name__}", file=sys.stderr)
    else:
        calls["theirs"] = partial(onnx_runtime(source, options.threads), feeds)
        is_right = case.title.startswith(_RANDOM) or all(map(_agree, results, expected))
    times = alternate(calls, options.rounds, _TURN, options.clock)
    ours = times["ours"].median
    ratio = times["theirs"].median / ours if "theirs" in times else math.nan
    moved = sum(array.nbytes for array in (*arrays.values(), *results))
    limit = max(moved / bandwidth, 2 * _multiply_adds(case, arrays, results[0]) / flops)
    return Row(case.name, ours, ratio, limit / ours, is_right, "slow:" in model.report())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("only", nargs="*", help="part of a case's name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy host: one thread's CPU time, no limits"
    )
    options = parser.parse_args()
    if options.cpu_time:
        options.threads, options.rounds, options.clock = 1, 2, time.thread_time
        limits = [math.inf, math.inf]
    else:
        options.clock = time.perf_counter
        meters = (peak_meter(options.threads), read_meter(options.threads))
        limits = [max(meter() for _ in range(3)) for meter in meters]
        print(f"{host().cpu}, {limits[0] / 1e9:.0f} GFLOP/s, {limits[1] / 1e9:.0f} GB/s")
    chosen = [case for case in CASES if any(part in case.name for part in options.only or [""])]
    rows = [_measure(case, options, *limits) for case in chosen]
    print(f"{'ratio':>7} {'opweld':>9} {'limit':>5}")
    print(*sorted(rows, key=lambda row: (math.isnan(row.ratio), row.ratio)), sep="\n")
    if ratios := [row.ratio for row in rows if not math.isnan(row.ratio)]:
        slower, cliffs = (sum(ratio < bar for ratio in ratios) for bar in (1, 0.8))
        print(f"{len(ratios)} cases: median {statistics.median(ratios):.2f}x,", end=" ")
        print(f"least {min(ratios):.2f}x, {slower} under 1x, {cliffs} under 0.8x")
    if not all(row.is_right for row in rows):
        sys.exit("a result differs from ONNX Runtime's")


main()
