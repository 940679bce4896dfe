"""A sample of `python -m tools.fuzz`."""

import ctypes
import random
from collections import Counter
from types import SimpleNamespace

import opweld
from opweld.formats.reading import read_model
from tests.support.systems import not_under_qemu
from tools.fuzz import nodes, samples, trials
from tools.fuzz.subjects import KINDS, OfSample


def test_the_samples_run_as_they_are():
    for _, model, feeds in samples.own_samples():
        assert opweld.load(model.SerializeToString()).run(feeds)


def test_mutations_give_a_result_or_an_error():
    subjects = list(map(OfSample, samples.own_samples()))
    outcomes = [outcome for _, outcome in trials.campaign(subjects, range(600))]
    assert [outcome for outcome in outcomes if outcome.verdict == "fault"] == []
    counts = Counter((outcome.kind, outcome.verdict) for outcome in outcomes)
    assert counts.total() == 600 and len(counts) == 2 * len(set(KINDS))


def spin():
    while True:
        pass


@not_under_qemu("a limit on memory has no effect")
def test_every_kind_of_fault_is_noticed(monkeypatch):
    monkeypatch.setattr(trials, "MOST_SECONDS", 0.1)
    calls = [lambda: ctypes.string_at(8), spin, lambda: bytearray(2**31), lambda: 1 / 0, int]
    subject = SimpleNamespace(kind=str, mutated=lambda seed, _: calls[seed])
    found = [outcome.detail[:11] for outcome in trials.outcomes(subject, range(len(calls)))]
    assert found == ["exit status", "out of time", "MemoryError", "ZeroDivisio", ""]


def test_every_translation_takes_any_operands():
    verdicts = Counter()
    for operator in nodes.operators():
        for seed in range(15):
            try:
                read_model(nodes.random_node(operator, random.Random(f"{operator}{seed}"))[0], {})
                verdicts["read"] += 1
            except opweld.Error:
                verdicts["refused"] += 1
    assert min(verdicts["read"], verdicts["refused"]) > 500
