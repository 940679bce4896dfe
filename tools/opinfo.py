"""Runs PyTorch's own OpInfo samples through the backend, in float32, forward and backward.

A sample counts only if Dynamo hands it to the backend whole. An entry passes if it has such a
sample, and each one equals eager with no fallback. Results are kept as they come, so a run that is
stopped goes on where it left off.

`--errors` runs the calls that eager refuses instead: OpInfo's `error_inputs`, and samples with one
element changed. Each must raise. `--extremes` runs samples with huge, tiny and infinite values.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from opweld.torch import backend, partition

ENTRIES = {entry.full_name: entry for entry in op_db}
UNREPEATABLE = re.compile(r"empty|resize")  # whose elements are unspecified
OUTCOMES = {
    "wrong": "A result differs from eager's",
    "error": "The backend raises an error",
    "fallback": "Right, but an operator runs in eager",
    "random": "Compiled; random or unspecified, so only shapes and dtypes are compared",
    "pass": "Pass",
    "untraced": "Dynamo or AOTAutograd never hands a sample over, or there is no float32 sample",
}


def evaluate(function, sample, dtype=torch.float32):
    """The results, and their gradients for fresh copies of the inputs."""

    def fresh(x):
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return x
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone())
        whole = whole.to(dtype) if x.dtype is torch.float32 else whole
        twin = torch.empty(0, dtype=whole.dtype).set_(
            whole.untyped_storage(), x.storage_offset(), x.shape, x.stride()
        )
        return twin.requires_grad_(x.requires_grad)

    arguments, options = tree_map(fresh, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    before = torch.get_rng_state()
    results = tree_leaves(function(*arguments, **options))
    is_random = not torch.equal(before, torch.get_rng_state())
    inputs, outputs = (
        [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
        for leaves in (tree_leaves((arguments, options)), results)
    )
    if inputs and outputs:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
        results += torch.autograd.grad(
            outputs, inputs, seeds, allow_unused=True, materialize_grads=True
        )
    return results, is_random


def difference(ours, theirs, *, values=True):
    """What is wrong, if anything."""
    try:
        assert len(ours) == len(theirs)
        for a, b in zip(ours, theirs, strict=True):
            if not isinstance(b, torch.Tensor):
                assert a == b or (a != a and b != b), f"{a} is not {b}"
            elif not values:
                assert (a.dtype, a.shape) == (b.dtype, b.shape)
            else:
                slack = {}
                if b.is_floating_point() and b.itemsize > 2:
                    sizes = b.detach().to_dense().nan_to_num(0, 0, 0).abs()
                    slack = {"rtol": 1e-4, "atol": 1e-5 * max([1, *sizes.flatten().tolist()])}
                torch.testing.assert_close(a, b, equal_nan=True, **slack)
    except AssertionError as error:
        return " ".join(str(error).split())[:200] or "they differ"
    return ""


def judge(entry, sample):
    function = plain(entry)

    def counting(graph, inputs):
        seen.append(graph)
        return backend(graph, inputs)

    try:
        expected, is_random = evaluate(function, sample)
    except Exception:
        return "untraced", "eager refuses it"
    seen, is_random = [], is_random or UNREPEATABLE.search(entry.name)
    torch._dynamo.reset()
    partition._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ours, _ = evaluate(torch.compile(function, backend=counting, fullgraph=True), sample)
        except Exception as error:
            if not seen or not traces(function, sample):
                return "untraced", type(error).__name__
            return "error", " ".join(str(error).split())[:300]
    if not seen:
        return "untraced", "it has no graph"
    if problem := difference(ours, expected, values=not is_random):
        try:  # eager's float32 may be the less exact of the two
            exact, _ = evaluate(function, sample, torch.float64)
            problem = (
                problem
                if difference(ours, [x.to(y.dtype) for x, y in zip(exact, ours, strict=True)])
                else ""
            )
        except Exception:
            pass
    if problem:
        return "wrong", problem
    for warning in caught:
        if found := re.match(r"opweld runs (\S+)", str(warning.message)):
            return "fallback", found[1]
    return "random" if is_random else "pass", ""


def traces(function, sample):
    """Whether PyTorch's own backend, which only traces, gets through it."""
    torch._dynamo.reset()
    try:
        evaluate(torch.compile(function, backend="aot_eager", fullgraph=True), sample)
    except Exception:
        return False
    return True


def plain(entry):
    def function(*arguments, **options):
        return entry.op(*arguments, **options)

    return function


def called(function, sample):
    """The results, or None if it raises."""
    try:
        with torch.no_grad():
            return evaluate(function, sample)
    except Exception:
        return None


def compiled_anew(entry):
    """The compiled operator, and a list that gains each graph that reaches the backend."""
    seen = []

    def counting(graph, inputs):
        seen.append(graph)
        return backend(graph, inputs)

    torch._dynamo.reset()
    return torch.compile(plain(entry), backend=counting, dynamic=False), seen


def altered(sample, changes):
    """The sample with each change made to each of its tensors in turn, where that applies."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    for place, x in enumerate(leaves):
        if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel():
            for name, change in changes.get(x.dtype, {}).items():
                first, rest, options = spec.unflatten(
                    [*leaves[:place], change(x), *leaves[place + 1 :]]
                )
                yield f"{name} in tensor {place}", SampleInput(first, args=rest, kwargs=options)


def with_first(value):
    def change(x):
        x = x.clone()
        x[(0,) * x.ndim] = value
        return x

    return change


BAD_ELEMENTS = {
    dtype: {str(value): with_first(value) for value in values}
    for dtype, values in {
        torch.float32: (-1.5, 1.5, torch.nan),
        torch.int64: (-1, 0, 1000),
        torch.int32: (-1, 0, 1000),
    }.items()
}
EXTREMES = {
    torch.float32: {
        "huge values": lambda x: x * 1e20,
        "tiny values": lambda x: x * 1e-25,
        "NaN": with_first(torch.nan),
        "infinity": with_first(torch.inf),
    }
}


def chosen_samples(entry, most, dtype=torch.float32, requires_grad=False):
    """Numbered: all of them, or a seeded choice of `most`."""
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples = list(enumerate(entry.sample_inputs("cpu", dtype, requires_grad=requires_grad)))
    return random.Random(0).sample(samples, min(most or len(samples), len(samples)))


def judge_refusals(entry, most):
    for number, case in enumerate(entry.error_inputs("cpu") if entry.error_inputs_func else ()):
        if not called(entry.op, case.sample_input):
            accepted = called(compiled_anew(entry)[0], case.sample_input)
            yield "wrong" if accepted else "error input refused", f"error input {number}"
    has_floats = torch.float32 in entry.supported_dtypes("cpu")
    has_integers = isinstance(entry, BinaryUfuncInfo) or not has_floats
    for dtype in [torch.float32] * has_floats + [torch.int64] * has_integers:
        for number, sample in chosen_samples(entry, most, dtype):
            changes = altered(sample, BAD_ELEMENTS) if called(entry.op, sample) else ()
            refused = {what: each for what, each in changes if not called(entry.op, each)}
            function, seen = compiled_anew(entry)
            if refused and called(function, sample) and seen:  # or a refusal would show nothing
                for what, each in refused.items():
                    outcome = "wrong" if called(function, each) else "changed sample refused"
                    yield outcome, f"{dtype} sample {number}, {what}"


def judge_extremes(entry, most):
    """A result must be near eager's in float32 or float64, each element by its own size."""

    def is_near(a, b):
        if isinstance(a, torch.Tensor) and a.is_complex():
            return is_near(*(torch.view_as_real(z.resolve_conj()) for z in (a, b)))
        if not isinstance(a, torch.Tensor) or not a.is_floating_point():
            return not difference([a], [b])
        scale = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        return torch.allclose(a, b.to(a.dtype), 1e-3, max(1e-5 * scale, 1e-37), equal_nan=True)

    for number, sample in chosen_samples(entry, most):
        function, seen = compiled_anew(entry)
        for what, changed in altered(sample, EXTREMES):
            expected = called(entry.op, changed)
            if not expected or expected[1] or UNREPEATABLE.search(entry.name):
                continue
            if not (ours := called(function, changed)) or not seen:
                yield "untraced", ""
                break
            right = all(map(is_near, ours[0], expected[0]))
            with contextlib.suppress(Exception):
                exact = evaluate(entry.op, changed, torch.float64)[0]
                right = right or all(map(is_near, ours[0], exact))
            yield "pass" if right else "wrong", f"sample {number}, {what}"


def judge_samples(entry, most):
    learns = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    for number, sample in chosen_samples(entry, most, requires_grad=learns):
        outcome, detail = judge(entry, sample)
        yield outcome, f"sample {number}: {detail}"


def run_entry(name, most=None, judging=judge_samples):
    """The worst outcome of its samples, or of a seeded choice of `most`, and how many had each."""
    outcomes = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for outcome, detail in judging(ENTRIES[name], most):
            outcomes[outcome].append(detail)
    worst = next((each for each in (*OUTCOMES, *outcomes) if each in outcomes), "untraced")
    counts = {outcome: len(details) for outcome, details in outcomes.items()}
    return {"name": name, "outcome": worst, "counts": counts, "detail": outcomes[worst][:4]}


def work(folder, names, most, judging):
    """Entries are claimed by creating their files, so one that crashes stays empty."""
    torch.set_num_threads(1)
    for name in names:
        try:
            with (folder / f"{name}.json").open("x") as file:
                json.dump(run_entry(name, most, judging), file)
        except FileExistsError:
            continue


def table(results, most):
    counts = Counter()
    for result in results:
        counts.update(result["counts"])
    extent = f"up to {most} samples of each entry, chosen at random" if most else "every sample"
    lines = [
        "# PyTorch's operator tests",
        "",
        f"`python -m tools.opinfo` writes this table. It ran {extent},",
        f"in float32, forward and backward, with PyTorch {torch.__version__.partition('+')[0]}.",
        f"Of {counts.total():,} samples,",
        f"{counts.total() - counts['untraced']:,} reached the backend.",
        "",
        "| outcome | entries | names |",
        "|---|---|---|",
    ]
    for outcome, meaning in OUTCOMES.items():
        names = sorted(result["name"] for result in results if result["outcome"] == outcome)
        lines.append(f"| {meaning} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.opinfo", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="entries to run; by default all, and the page is written"
    )
    parser.add_argument("--samples", type=int, help="at most this many of each entry")
    parser.set_defaults(judging=judge_samples)
    for flag, judging, words in (
        ("--errors", judge_refusals, "check that calls which eager refuses raise"),
        ("--extremes", judge_extremes, "check huge, tiny and infinite values"),
    ):
        parser.add_argument(flag, dest="judging", action="store_const", const=judging, help=words)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, help="a folder for the results, to resume from")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, names = options.results or Path(tempfile.mkdtemp()), options.names or list(ENTRIES)
    if options.worker:
        return work(folder, names, options.samples, options.judging)
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{name}.json" for name in names]
    for path in paths:
        if path.exists() and not path.stat().st_size:
            path.unlink()
    command = [sys.executable, "-m", "tools.opinfo", *sys.argv[1:], "--worker", "--results", folder]
    environment = os.environ | {"OPWELD_CACHE_DIR": str(folder / "cache")}
    while not all(path.exists() for path in paths):
        for worker in [subprocess.Popen(command, env=environment) for _ in range(options.jobs)]:
            worker.wait()
    crashed = {"outcome": "error", "counts": {}, "detail": ["the process crashed"]}
    results = [json.loads(p.read_text() or "null") or crashed | {"name": p.stem} for p in paths]
    for result in results:
        if result["outcome"] in ("wrong", "error") or options.names:
            print(*result.values())
    print("entries:", dict(Counter(result["outcome"] for result in results)))
    print("calls:", dict(sum((Counter(result["counts"]) for result in results), Counter())))
    if not options.names and options.judging is judge_samples:
        page = Path(__file__).parents[1] / "docs/torch-operators.md"
        _, heading, sections = page.read_text("utf-8").partition("\n## ")
        page.write_text(table(results, options.samples) + heading + sections, "utf-8")
    return sys.exit(any(result["outcome"] == "wrong" for result in results))


if __name__ == "__main__":
    main()
