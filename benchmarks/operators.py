"""Times the operator library beside PyTorch and NumPy, and checks its results."""

import os

for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)

import argparse
import itertools
import math
import statistics
import sys
import timeit
from functools import partial

import numpy as np
import torch

from opweld import ops
from opweld.backend.target import host
from opweld.cli.peaks import read_meter
from opweld.cli.timing import alternate

EXACT, INEXACT = "donot_use_mm_for_euclid_dist", "use_mm_for_euclid_dist"
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.complex64: 1e-5}
CDIST_SHAPES = [
    ((1024, 3), (1024, 3)),
    ((512, 16), (768, 16)),
    ((512, 64), (512, 64)),
    ((256, 512), (256, 512)),
    ((8, 1, 128, 3), (4, 256, 3)),
    ((8, 128, 64), (256, 64)),
    ((4, 1, 64, 512), (2, 128, 512)),
]


def noise(*shape, dtype=torch.float32):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return (torch.randn(shape, dtype=wide) * (1 if dtype.is_floating_point else 9)).to(dtype)


def wide(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def error(ours, exact):
    return ((wide(ours) - exact).abs().max() / exact.abs().max()).item()


class Table:
    """Prints a line for each case, and keeps its ratio to the fastest peer."""

    def __init__(self, title, rounds):
        self.rounds, self.ratios = rounds, []
        print(f"\n{title}")

    def case(self, name, operator, arguments, peers, exact, note=lambda seconds: ""):
        """Both forms get the same tensors as the peer that they are held against."""
        calls, given = dict(peers), {"PyTorch": arguments}
        if "NumPy" in peers:
            given["NumPy"] = [x.numpy() if isinstance(x, torch.Tensor) else x for x in arguments]
        for peer, own in given.items():
            calls |= {
                f"one call, {peer}": partial(operator, *own),
                f"planned, {peer}": operator.plan(*own).run,
            }
        result = operator(*arguments)
        wrong = error(result, exact)
        if not wrong <= TOLERANCES.get(result.dtype, 1e-12):
            sys.exit(f"{name}: the result is off by {wrong:.1e} of the largest")
        times = alternate(calls, self.rounds, turn=0.06)
        best = min(peers, key=lambda peer: times[peer].median)
        ours = times[f"one call, {best}"]
        ratios = [times[best].median / each.median for each in (ours, times[f"planned, {best}"])]
        self.ratios.append(ratios)
        columns = f"{ours}  {best:8}{times[best]}  {ratios[0]:6.2f}x  planned {ratios[1]:6.2f}x"
        print(f"{name:44}{columns}  error {wrong:.0e}{note(ours.median)}", flush=True)

    def close(self):
        for form, ratios in zip(
            ("one call", "planned"), zip(*self.ratios, strict=True), strict=True
        ):
            mean = statistics.geometric_mean(ratios)
            print(f"{form}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")


def spelled(*shapes):
    return " ".join("x".join(map(str, shape)) for shape in shapes)


def cdist(rounds, _):
    table = Table("cdist and cdist_backward", rounds)
    for p, shapes in itertools.product((0.5, 1, 2, 3, math.inf), CDIST_SHAPES):
        x1, x2 = (noise(*shape) for shape in shapes)
        theirs = partial(torch.cdist, p=p, compute_mode=EXACT)
        exact = theirs(wide(x1), wide(x2))
        peers = {"PyTorch": partial(theirs, x1, x2)}
        table.case(f"forward  p={p} {spelled(*shapes)}", ops.cdist, (x1, x2, p), peers, exact)
        arguments = (noise(*exact.shape), x1, x2, p, ops.cdist(x1, x2, p))
        backward = torch.ops.aten._cdist_backward
        # At p = inf, float64 would break ties that float32 has.
        exact = wide(backward(*arguments))
        if p != math.inf:
            exact = backward(*map(wide, arguments[:3]), p, theirs(wide(x1), wide(x2)))
        peers = {"PyTorch": partial(backward, *arguments)}
        table.case(
            f"backward p={p} {spelled(*shapes)}", ops.cdist_backward, arguments, peers, exact
        )
    table.close()


def cdist_against_matmul(rounds, _):
    table = Table("cdist at p = 2, against PyTorch's inexact matmul mode", rounds)
    kinds = {
        "plain": lambda x: x,
        "offset": lambda x: x + 1000,
        "clustered": lambda x: x / 1000 + noise(8, x.shape[1])[torch.arange(len(x)) % 8],
    }
    for (kind, made), c in itertools.product(kinds.items(), (3, 64, 256, 512)):
        x1, x2 = made(noise(2048, c)).split(1024)
        exact = torch.cdist(wide(x1), wide(x2), compute_mode=EXACT)
        theirs = partial(torch.cdist, x1, x2, compute_mode=INEXACT)
        own, other = (((y - exact).abs() / exact).max() for y in (ops.cdist(x1, x2), theirs()))
        note = f"; of one distance {own:.0e}, theirs {other:.0e}"
        name = f"{kind} {spelled(x1.shape, x2.shape)}"
        table.case(name, ops.cdist, (x1, x2), {"PyTorch": theirs}, exact, lambda _, n=note: n)
    table.close()


def bandwidth_note(tensor, bandwidth):
    return lambda seconds: f"  {tensor.nbytes / seconds / bandwidth:4.0%} of memory bandwidth"


def mv(rounds, bandwidth):
    table = Table("mv", rounds)
    dtypes = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    layouts = {
        "plain": lambda n, m, dtype: noise(n, m, dtype=dtype),
        "transposed": lambda n, m, dtype: noise(m, n, dtype=dtype).T,
        "strided": lambda n, m, dtype: noise(n, 2 * m, dtype=dtype)[:, ::2],
    }
    for name, layout, (n, m) in itertools.product(dtypes, layouts, [(512, 768), (4096, 4096)]):
        dtype = getattr(torch, name)
        a, x = layouts[layout](n, m, dtype), noise(m, dtype=dtype)
        peers = {"PyTorch": partial(torch.mv, a, x)}
        if dtype is not torch.bfloat16:
            peers["NumPy"] = partial(np.matmul, a.numpy(), x.numpy())
        note = bandwidth_note(a, bandwidth)
        table.case(f"{name} {layout} {n}x{m}", ops.mv, (a, x), peers, wide(a) @ wide(x), note)
    table.close()


def bias_add_grad(rounds, bandwidth):
    table = Table("bias_add_grad", rounds)
    cases = [
        ("NHWC", (1024, 384), False),
        ("NHWC", (32, 56, 56, 256), False),
        ("NHWC", (16, 224, 224, 3), False),
        ("NCHW", (32, 256, 56, 56), False),
        ("NCHW", (32, 512, 7, 7), False),
        ("NCHW", (32, 64, 28, 28), True),
    ]
    for name, (data_format, shape, last) in itertools.product(
        ("float32", "bfloat16", "int32"), cases
    ):
        grad = noise(*shape, dtype=getattr(torch, name))
        grad = grad.contiguous(memory_format=torch.channels_last) if last else grad
        axes = tuple(
            i for i in range(grad.ndim) if i != (1 if data_format == "NCHW" else grad.ndim - 1)
        )
        peers = {"PyTorch": partial(torch.sum, grad, axes, dtype=grad.dtype)}
        if name != "bfloat16":
            peers["NumPy"] = partial(np.sum, grad.numpy(), axes, name)
        table.case(
            f"{name} {data_format} {spelled(shape)}{' channels-last' * last}",
            ops.bias_add_grad,
            (grad, data_format),
            peers,
            wide(grad).sum(axes),
            bandwidth_note(grad, bandwidth),
        )
    table.close()


def overhead(rounds, _):
    a, x = noise(16, 16).numpy(), noise(16).numpy()
    executor = ops.mv.plan(a, x)
    workspace = np.empty(executor.workspace_size, np.uint8)
    calls = {
        "NumPy": lambda: a @ x,
        "planned": lambda: executor.run(workspace),
        "planned, with a lent workspace": lambda: executor.run(),
        "one call": lambda: ops.mv(a, x),
    }
    turns = [
        [timeit.timeit(c, number=5000) / 5000 for c in calls.values()] for _ in range(4 * rounds)
    ]
    medians = [statistics.median(column) for column in zip(*turns, strict=True)]
    print("\nmv of 16x16")
    for name, seconds in zip(calls, medians, strict=True):
        print(f"{name:32}{seconds * 1e6:6.2f} us  {seconds / medians[0]:5.1f} times NumPy's")


def main():
    parts = {f.__name__: f for f in (cdist, cdist_against_matmul, mv, bias_add_grad, overhead)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["OPWELD_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    measure = read_meter(options.threads)
    bandwidth = statistics.median(measure() for _ in range(15))
    print(f"{host().cpu}, {options.threads} threads, reading memory at {bandwidth / 1e9:.1f} GB/s")
    for name in options.only or parts:
        parts[name](options.rounds, bandwidth)


if __name__ == "__main__":
    main()
