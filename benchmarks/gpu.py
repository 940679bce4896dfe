"""Tests the CUDA back end on this machine's GPU, and then times it beside PyTorch."""

import argparse
import itertools
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import triton
import triton.testing

from benchmarks.operators import EXACT, TOLERANCES, error, noise, spelled, wide
from opweld import ops


def seconds(call):
    """On the GPU's own clock, with the second-level cache emptied before each call."""
    return triton.testing.do_bench(call, return_mode="median") / 1000


def copy_bandwidth(side):
    """The bytes that PyTorch's copy reads and writes in a second."""
    source = noise(side, side)
    return 2 * source.nbytes / seconds(partial(torch.empty_like(source).copy_, source))


def case(name, executor, theirs, exact, *, tolerance=None, streamed=0):
    """`streamed` is the time that copying takes to move as many bytes as the operator reads."""
    workspace = executor.out.new_empty(executor.workspace_size, dtype=torch.uint8)
    wrong = error(executor.run(workspace), exact)
    if not wrong <= (tolerance or TOLERANCES.get(executor.out.dtype, 1e-12)):
        sys.exit(f"{name}: the result is off by {wrong:.1e} of the largest")
    ours, peer = seconds(partial(executor.run, workspace)), seconds(theirs)
    note = f"  {streamed / ours:4.0%} of copy bandwidth" if streamed else ""
    times = f"{ours * 1e6:9.1f} us  PyTorch {peer * 1e6:9.1f} us  {peer / ours:6.2f}x"
    print(f"{name:48}{times}  error {wrong:.0e}{note}", flush=True)


def cdist(side, _):
    backward = torch.ops.aten._cdist_backward
    for p, c in itertools.product((1, 2, 3, math.inf), (3, 64, 256)):
        x1, x2, name = noise(side // 8, c), noise(side // 8, c), f"p={p} {spelled((side // 8, c))}"
        theirs = partial(torch.cdist, p=p, compute_mode=EXACT)
        forward, exact = ops.cdist.plan(x1, x2, p), theirs(wide(x1), wide(x2))
        case(f"cdist {name}", forward, partial(theirs, x1, x2), exact)
        arguments = (noise(*exact.shape), x1, x2, p, forward.out)
        if p == math.inf:  # float64 would break ties that float32 has
            exact = wide(backward(*arguments))
        else:
            exact = backward(*map(wide, arguments[:3]), p, exact)
        executor = ops.cdist_backward.plan(*arguments)
        case(f"cdist_backward {name}", executor, partial(backward, *arguments), exact)


def mv(side, bandwidth):
    for name in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"):
        a, x = (noise(*shape, dtype=getattr(torch, name)) for shape in ((side, side), (side,)))
        for layout, matrix in {"plain": a, "transposed": a.T}.items():
            case(
                f"mv {name} {layout} {spelled(a.shape)}",
                ops.mv.plan(matrix, x),
                partial(torch.mv, matrix, x),
                wide(matrix) @ wide(x),
                streamed=a.nbytes / bandwidth,
            )


def bias_add_grad(side, bandwidth):
    images = max(side // 128, 1)
    shapes = {"NHWC": (images, 56, 56, side // 64), "NCHW": (images, side // 64, 56, 56)}
    for name, (data_format, shape) in itertools.product(("float32", "bfloat16"), shapes.items()):
        grad = noise(*shape, dtype=getattr(torch, name))
        axes = (0, 1, 2) if data_format == "NHWC" else (0, 2, 3)
        case(
            f"bias_add_grad {name} {data_format} {spelled(shape)}",
            ops.bias_add_grad.plan(grad, data_format),
            partial(torch.sum, grad, axes),
            wide(grad).sum(axes),
            streamed=grad.nbytes / bandwidth,
        )


def matmul(side, _):
    for name, tf32 in (("float16", 0), ("bfloat16", 0), ("float32", 1), ("float32", 0)):
        a, b = noise(2, side // 4, side // 4, dtype=getattr(torch, name))
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        case(
            f"matmul {'TF32' if tf32 else name} {spelled(a.shape)}",
            ops.matmul.plan(a, b, math=tf32),
            partial(torch.matmul, a, b),
            wide(a) @ wide(b),
            tolerance=5e-3 * tf32,
        )


PARTS = {f.__name__: f for f in (cdist, mv, bias_add_grad, matmul)}


def measure(names, side):
    """Every size follows from `side`, that of the largest matrix."""
    bandwidth = copy_bandwidth(side)
    print(f"copying moves {bandwidth / 1e9:.0f} GB/s")
    for name in names:
        PARTS[name](side, bandwidth)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"time these, and test nothing: {', '.join(PARTS)}")
    options = parser.parse_args()
    for name in set(options.only) - PARTS.keys():
        parser.error(f"there is no part {name}")
    if not torch.cuda.is_available() or triton.knobs.runtime.interpret:
        sys.exit("this needs an NVIDIA GPU, a CUDA build of PyTorch, and TRITON_INTERPRET unset")
    if not options.only:
        tests = [sys.executable, "-m", "pytest", "tests/kernels/cuda_cases.py"]
        if status := subprocess.call(tests, cwd=Path(__file__).parents[1]):
            sys.exit(status)
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    with torch.device("cuda"):
        measure(options.only or PARTS, 16384)


if __name__ == "__main__":
    main()
