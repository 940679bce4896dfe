"""From the start of a process to its first result: with an empty cache, and with a warm one."""

import compileall
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import opweld
from benchmarks.processes import in_new_process
from benchmarks.workloads import WORKLOADS, page_of_text

_WAYS = {"ONNX Runtime": "onnxruntime", "cold": "opweld", "warm": "opweld"}  # in this order


def _starts(threads, rounds, model, inputs):
    compileall.compile_dir(Path(opweld.__file__).parent, quiet=1)  # as pip does on installing
    runs = {way: [] for way in _WAYS}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for way, engine in _WAYS.items():
                arguments = ("benchmarks.first_result", engine, threads, model, inputs)
                began = time.monotonic()  # a clock that all processes share
                run = in_new_process(*arguments, OPWELD_CACHE_DIR=cache)
                runs[way].append(run | {"first": run["done"] - began})
    return runs


def _report(name, runs, figure, unit, scale=1):
    middle = {way: statistics.median(run[figure] for run in each) for way, each in runs.items()}
    theirs = middle["ONNX Runtime"]
    parts = (f"{way} {x / scale:.2f} {unit} ({x / theirs:.2f}x)" for way, x in middle.items())
    print(f"{name}: {', '.join(parts)}", flush=True)


def first_results(threads, rounds):
    for workload in (each for each in WORKLOADS if each.name in ("MiniLM 1x128", "ResNet-50")):
        with tempfile.TemporaryDirectory() as folder:
            np.savez(inputs := Path(folder, "inputs.npz"), **workload.inputs())
            runs = _starts(threads, rounds, workload.model(), inputs)
        _report(f"{workload.name}, to the first result", runs, "first", "s")
        _report(f"{workload.name}, peak memory", runs, "memory", "MB", 1e6)
    return True


def ocr_page(threads, rounds):
    with tempfile.TemporaryDirectory() as folder:
        page_of_text().save(picture := Path(folder, "page.png"))
        runs = _starts(threads, max(rounds // 4, 1), "page", picture)
    _report("rapidocr, to the first page", runs, "first", "s")
    _report("rapidocr, each further page", runs, "again", "s")
    return len({tuple(run["text"]) for each in runs.values() for run in each}) == 1
