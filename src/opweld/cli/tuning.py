"""Finding the fastest value of each kernel's tunables, by timing the kernels inside their model."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from fractions import Fraction

from opweld.cli.timing import Call
from opweld.compiler.diagnostics.tracing import Tracer
from opweld.kernels.core.task import Tuning

Build = Callable[[Tuning, Tracer], Call]

_FACTORS = (Fraction(1, 8), Fraction(1, 2), Fraction(2), Fraction(8))
_SECONDS, _FEWEST_PAIRS = 1.0, 8  # of runs, for each comparison
_WORTHWHILE = 0.98  # of the usual time, in three quarters of the runs


class _Candidate:
    def __init__(self, build: Build, tuning: Tuning) -> None:
        self.tracer = Tracer()
        self._call = build(tuning, self.tracer)
        self.times()

    def times(self) -> Counter[str]:
        """Each kernel's nanoseconds in a run, after another that brings the weights into cache."""
        for _ in range(2):
            self._call()
            events = self.tracer.take()
        totals = Counter[str]()
        for event in events:
            totals[self.tracer.sites[event.site].kernel] += max(event.end - event.start, 1)
        return totals


def _ratios(trial: _Candidate, usual: _Candidate) -> dict[str, float]:
    """For each kernel, the upper quartile of its time in `trial` over that in `usual`."""
    ratios, pairs, deadline = defaultdict(list), 0, time.perf_counter() + _SECONDS
    while pairs < _FEWEST_PAIRS or time.perf_counter() < deadline:
        new, old, pairs = trial.times(), usual.times(), pairs + 1
        for kernel in new.keys() & old.keys():
            ratios[kernel].append(new[kernel] / old[kernel])
    return {kernel: statistics.quantiles(x)[-1] for kernel, x in ratios.items() if len(x) == pairs}


def search(build: Build, say: Callable[[str], None]) -> Tuning:
    """Each trial scales one tunable in every kernel that has it, so there are few trials."""
    usual = _Candidate(build, {})
    sites = usual.tracer.sites
    winners = defaultdict[str, dict[str, Fraction]](dict)
    for name in dict.fromkeys(name for site in sites for name in site.tunables):
        best = {site.kernel: _WORTHWHILE for site in sites if name in site.tunables}
        for factor in _FACTORS:
            trial = _Candidate(build, {kernel: {name: factor} for kernel in best})
            faster = {k: x for k, x in _ratios(trial, usual).items() if x < best.get(k, 0)}
            for kernel in faster:
                winners[kernel][name] = factor
            best |= faster
            say(f"{name} x {factor}: {len(faster)} of {len(best)} kernels are faster")
    return dict(winners)
