"""Times the torch.compile backend beside eager and Inductor, and checks its results.

First calls and peak memory are each measured in a new process with empty caches.
"""

import argparse
import copy
import ctypes
import gc
import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch._inductor.config

from benchmarks import networks
from benchmarks.processes import in_new_process, resident
from opweld.cli.timing import alternate


class MetricLearning(torch.nn.Module):
    """Eight sets of embeddings against one shared set of prototypes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Linear(64, 128)
        self.prototypes = torch.nn.Parameter(torch.randn(512, 128))

    def forward(self, x):
        return (torch.cdist(self.embed(x), self.prototypes, p=1).neg().log_softmax(-1),)


def in_bfloat16(make, *arguments):
    net, inputs = make(*arguments)
    halves = {name: x.bfloat16() for name, x in inputs.items() if x.is_floating_point()}
    return net.bfloat16(), inputs | halves


# Each case is a model with its inputs, and how it is used.
CASES = {
    "MiniLM 1x128, frozen": (networks.minilm, "frozen"),
    "MiniLM 1x128": (networks.minilm, "inference"),
    "ResNet-50, frozen": (partial(networks.resnet, 50), "frozen"),
    "ResNet-50": (partial(networks.resnet, 50), "inference"),
    "MiniLM 1x128, bfloat16": (partial(in_bfloat16, networks.minilm), "frozen"),
    "ResNet-50, bfloat16": (partial(in_bfloat16, networks.resnet, 50), "frozen"),
    "MiniLM 8x128, training": (partial(networks.minilm, 8), "training"),
    "ResNet-18 batch 8, training": (partial(networks.resnet, 18, 8), "training"),
    "metric learning, training": (
        lambda: (MetricLearning(), {"x": torch.randn(8, 256, 64)}),
        "training",
    ),
}

SHAPES = "MiniLM, frozen for six lengths"


def stepper(net, inputs, use, engine):
    """A function that makes one call, or one forward and backward pass."""
    net, frozen = net.train(use == "training"), use == "frozen"
    options = {"freezing": frozen} | ({"fallback": False} if engine == "opweld" else {})
    called = net if engine == "eager" else torch.compile(net, backend=engine, options=options)

    def step():
        net.zero_grad()
        with torch.set_grad_enabled(use == "training"):
            outputs = called(**inputs)
        if use == "training":
            networks.loss_of(outputs).backward()
        return outputs[0].detach()

    return step


def memory_at_rest():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS")


@torch.no_grad()
def shapes_alone(engine):
    """The bytes of the weights, and how many the process gains with each frozen graph."""
    net, _ = networks.minilm()
    called = torch.compile(net.eval(), backend=engine, dynamic=False, options={"freezing": True})
    for weight in net.parameters():
        weight.sum()  # they are mapped, and count only once they are read
    sizes = [memory_at_rest()]
    for length in (16, 32, 64, 96, 128, 256):
        with torch._inductor.config.patch(freezing=engine == "inductor"):
            called(**networks.tokens(1, length))
        sizes.append(memory_at_rest())
    gains = [after - before for before, after in pairwise(sizes)]
    print(json.dumps([sum(weight.nbytes for weight in net.parameters()), gains]))


def compare_shapes(engines, threads):
    print(f"{SHAPES}: the memory that each graph adds")
    for engine in (each for each in engines if each != "eager"):
        weights, gains = in_new_process(
            "benchmarks.pytorch", SHAPES, f"--threads={threads}", "--alone", engine
        )
        each = " ".join(f"{gain / 1e6:4.0f}" for gain in gains)
        print(f"  {engine:9}{each} MB, for {weights / 1e6:.0f} MB of weights", flush=True)


def alone(name, engine):
    """The time of the first call, and the peak memory of later steps: the process's, and the
    model's own, which is its weights, our workspace, and whatever a step adds."""
    make, use = CASES[name]
    net, inputs = make()
    began = time.perf_counter()
    with torch._inductor.config.patch(freezing=use == "frozen" and engine == "inductor"):
        (step := stepper(net, inputs, use, engine))()
    first = time.perf_counter() - began
    net.zero_grad()
    at_rest, kept = memory_at_rest(), sum(weight.nbytes for weight in net.parameters())
    Path("/proc/self/clear_refs").write_text("5")
    if engine == "opweld":
        kept += sum(each.size for each in sys.modules["opweld.torch.compiling"]._WORKSPACES)
    for _ in range(3):
        step()
    print(json.dumps([first, resident("VmHWM"), resident("VmHWM") - at_rest + kept]))


def compare(name, engines, threads, rounds):
    make, use = CASES[name]
    with tempfile.TemporaryDirectory() as caches:
        folders = dict.fromkeys(("OPWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), caches)
        command = ("benchmarks.pytorch", name, f"--threads={threads}", "--alone")
        cold = {engine: in_new_process(*command, engine, **folders) for engine in engines}
        os.environ["OPWELD_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = caches
        net, inputs = make()
        steps, results = {}, {}
        torch._dynamo.reset()
        for engine in engines:
            with torch._inductor.config.patch(freezing=use == "frozen" and engine == "inductor"):
                steps[engine] = stepper(copy.deepcopy(net), inputs, use, engine)
                results[engine] = steps[engine]()
        times = alternate(steps, rounds, turn=0.5)
    wrong = (results["opweld"] - results["eager"]).abs().max() / results["eager"].abs().max()
    print(f"{name}: error {wrong:.0e}")
    for engine, (first, process, own) in cold.items():
        speed, soon = times[engine].median / times["opweld"].median, first / cold["opweld"][0]
        line = (
            f"  {engine:9}{times[engine]} ({speed:.2f}x)  first call {first:5.1f} s ({soon:.1f}x)"
        )
        memory = f"  peak {own / 1e6:4.0f} MB, of the process {process / 1e6:4.0f} MB"
        print(line + memory * (use == "training"), flush=True)
    return wrong <= (2e-2 if results["eager"].dtype is torch.bfloat16 else 1e-4)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("only", nargs="*", help="part of a case's name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--engines", default="opweld,eager,inductor")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.alone:
        (name,), engine = options.only, options.alone
        return shapes_alone(engine) if name == SHAPES else alone(name, engine)
    from opweld.backend.target import host  # not above: LLVM would count in the peers' memory

    print(f"{host().cpu}, {options.threads} threads, PyTorch {torch.__version__}")
    parts, engines = options.only or [""], options.engines.split(",")
    names = [name for name in (*CASES, SHAPES) if any(part in name for part in parts)]
    right = [
        compare(name, engines, options.threads, options.rounds) for name in names if name in CASES
    ]
    if SHAPES in names:
        compare_shapes(engines, options.threads)
    return sys.exit(None if all(right) else "a result differs from eager's by more than rounding")


if __name__ == "__main__":
    main()
