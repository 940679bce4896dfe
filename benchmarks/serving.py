"""What a service asks of a model: steady memory, no cost when idle, and tolerance of crowding."""

import os
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import opweld
from benchmarks.processes import resident
from benchmarks.workloads import WORKLOADS, audio, minilm, silero, tokens

_CALLERS, _CROWDING = 8, 4


def mixed_calls(threads, rounds, calls=10_000):
    """Eight callers share two models, and each result is compared with that of a lone call."""
    text, voice = opweld.load(minilm(), threads), opweld.load(silero(), threads)
    kinds = [partial(text.run, tokens(batch, n)) for batch in (1, 2) for n in (1, 3, 8, 13, 24)]
    kinds += [
        partial(voice.run, audio(batch, rate)) for batch in range(1, 6) for rate in (8000, 16000)
    ]

    def bits(kind):
        return b"".join(y.tobytes() for y in kind().values())

    alone, random, sizes, wrong = (
        {kind: bits(kind) for kind in kinds},
        np.random.default_rng(0),
        [],
        0,
    )
    with ThreadPoolExecutor(_CALLERS) as callers:
        for _ in range(10):
            chosen = random.choice(kinds, calls // 10)
            wrong += sum(callers.map(lambda kind: bits(kind) != alone[kind], chosen))
            sizes.append(resident("VmRSS") / 1e6)
    marks = ", ".join(f"{sizes[i - 1]:.1f} MB after {i * calls // 10}" for i in (1, 5, 10))
    print(f"{calls} calls from {_CALLERS} threads: {wrong} differ; {marks}")
    return not wrong


def idle(threads, rounds, seconds=3):
    """From the moment that a call returns, so the workers' last spin is counted."""
    model = opweld.load(minilm(), threads)
    time.sleep(0.5)  # for the threads that NumPy starts
    model.run(tokens(1, 128))
    began = time.process_time()
    time.sleep(seconds)
    print(f"an idle model uses {(time.process_time() - began) / seconds:.3%} of a core")
    return True


def _rate(call, callers, seconds=0.5):
    def count(deadline):
        done = 0
        while time.perf_counter() < deadline:
            call()
            done += 1
        return done

    with ThreadPoolExecutor(callers) as pool:
        began = time.perf_counter()
        return sum(pool.map(count, [began + seconds] * callers)) / (time.perf_counter() - began)


def crowding(threads, rounds):
    """Calls per second with too many threads in the pool, too many callers, or both."""
    cores = os.cpu_count()
    many = _CROWDING * cores
    sensible, crowded = [(1, cores), (cores, 1)], [(1, many), (many, 1), (many, many)]
    for workload in WORKLOADS:
        if workload.name in ("MiniLM 1x16", "MiniLM 1x128", "ResNet-50", "Silero VAD"):
            path, feeds, rates = workload.model(), workload.inputs(), defaultdict(list)
            calls = {n: partial(opweld.load(path, n).run, feeds) for n in (1, cores, many)}
            for callers, pool in [*sensible, *crowded] * rounds:
                rates[callers, pool].append(_rate(calls[pool], callers))
            rate = {setting: statistics.median(each) for setting, each in rates.items()}
            best = max(rate.values())
            parts = (f"{c} x {p}: {best / rate[c, p]:.2f}x" for c, p in rate)
            print(
                f"{workload.name}, best rate over callers x threads of",
                *parts,
                sep="  ",
                flush=True,
            )
    return True
