"""How time and memory grow with threads, batch, the number of shapes, and callers."""

import itertools
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import opweld
from benchmarks.processes import resident
from benchmarks.workloads import WORKLOADS, image, minilm, resnet, tokens
from opweld.cli.engines import onnx_runtime
from opweld.cli.peaks import peak_meter
from opweld.cli.timing import alternate, format_time

_CALLERS = 8


def more_threads(threads, rounds):
    """The same is measured for bare FMAs, since virtual cores may share a real one."""
    for workload in (each for each in WORKLOADS if each.is_large):
        feeds, path = workload.inputs(), workload.model()
        calls = {n: partial(opweld.load(path, n).run, feeds) for n in (1, threads)}
        calls |= {f"FMA {n}": peak_meter(n) for n in (1, threads)}
        times = {name: each.median for name, each in alternate(calls, rounds, 0.15).items()}
        print(
            f"{workload.name}: {threads} threads are {times[1] / times[threads]:.2f}x as fast as 1"
            f" (bare FMAs: {threads * times['FMA 1'] / times[f'FMA {threads}']:.2f}x)",
            flush=True,
        )
    return True


def larger_batches(threads, rounds):
    cases = {"MiniLM": (minilm, partial(tokens, length=128)), "ResNet-50": (resnet, image)}
    for name, (path, feeds) in cases.items():
        model = opweld.load(path(), threads)
        one, ten = alternate({n: partial(model.run, feeds(n)) for n in (1, 10)}, rounds).values()
        small, large = (model.plan(feeds(n)).workspace_size for n in (1, 10))
        print(
            f"{name}: ten times the batch takes {ten.median / one.median:.1f}x the time "
            f"and {large / small:.1f}x the workspace"
        )
    return True


def many_shapes(threads, rounds):
    model, sizes = opweld.load(minilm(), threads), []
    shapes = np.random.default_rng(0).permutation([*itertools.product(range(1, 9), range(1, 126))])
    for batch, length in shapes:
        model.run(tokens(batch, length))
        sizes.append(resident("VmRSS"))
    marks = ", ".join(f"{sizes[n - 1] / 1e6:.0f} MB after {n}" for n in (100, 500, len(shapes)))
    print(f"MiniLM, resident memory over different shapes: {marks}")
    return True


def eight_callers(threads, rounds, seconds=1.5):
    """They share one model, and each makes its next call as soon as the last returns."""
    feeds, latencies, rates = tokens(1, 128), defaultdict(list), defaultdict(list)
    engines = {
        "opweld": opweld.load(minilm(), threads).run,
        "ONNX Runtime": onnx_runtime(minilm(), threads),
    }

    def caller(engine, deadline):
        times = []
        while (began := time.perf_counter()) < deadline:
            engine(feeds)
            times.append(time.perf_counter() - began)
        return times

    with ThreadPoolExecutor(_CALLERS) as pool:
        for _, (name, engine) in itertools.product(range(rounds), engines.items()):
            time.sleep(0.15)
            began = time.perf_counter()
            by_caller = pool.map(caller, [engine] * _CALLERS, [began + seconds] * _CALLERS)
            calls = list(itertools.chain(*by_caller))
            rates[name].append(len(calls) / (time.perf_counter() - began))
            latencies[name] += calls
    for name in engines:
        print(
            f"MiniLM 1x128, {_CALLERS} callers, {name}: "
            f"{statistics.median(rates[name]):.1f} calls/s, "
            f"99th percentile {format_time(np.percentile(latencies[name], 99))}"
        )
    return True
