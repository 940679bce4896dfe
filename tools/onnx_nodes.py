"""Runs ONNX's node tests through `opweld.onnx_backend`, and writes the table of support.

A case passes within its own tolerance, is refused with `Unsupported`, or is a known difference.
Anything else is a fault.
"""

import argparse
import os
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from opweld import onnx_backend
from opweld.errors import Unsupported
from opweld.formats.onnx.nodes import all_nodes, operator_of

RUNS = 300  # of a random case, for its distribution
KNOWN_DIFFERENCES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what overhangs the padding, unlike PyTorch and ONNX Runtime"
    )
}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def as_array(value):
    if isinstance(value, list):
        return list(map(as_array, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def expected_means(model, inputs):
    """Of the outputs of a case that draws random numbers, and otherwise None."""
    operators = {node.op_type for node in all_nodes(model.graph.node)}
    if "Dropout" in operators and len(inputs) == 3 and inputs[1] and inputs[2]:
        return [inputs[0], np.full(inputs[0].shape, 1 - inputs[1])]
    if "Bernoulli" in operators:
        return inputs
    if "RandomUniformLike" in operators:  # Bernoulli's body, as it is written
        return inputs if "Less" in operators else [1 - inputs[0]]
    return None


def check_distribution(prepared, inputs, expected, means):
    draws = zip(*(prepared.run(inputs) for _ in range(RUNS)), strict=True)
    for drawn, example, mean in zip(draws, expected, means, strict=False):
        assert (drawn[0].dtype, drawn[0].shape) == (example.dtype, example.shape)
        drawn = np.array(drawn, np.float64)
        error = drawn.std(0) / RUNS**0.5 + 1 / RUNS
        assert (abs(drawn.mean(0) - mean) < 5 * error).all(), "the mean is off"


def tensors_in(outputs):
    """The runner cannot compare a sequence that holds a scalar."""
    lengths = [len(each) if isinstance(each, list) else -1 for each in outputs]
    items = (x for each in outputs for x in (each if isinstance(each, list) else [each]))
    return [np.array(lengths), *map(np.asarray, items)]


def is_near(ours, theirs):
    """Within one rounding step of the largest element."""
    alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    slack = np.finfo(ours.dtype).eps * abs(theirs).max(initial=0) if ours.dtype.kind == "f" else 0
    return alike and np.allclose(ours, theirs, 0, slack)


def outcome(name):
    """ "passed", "near", "differs", "refused" or "fault", and why."""
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, threads=1)
        for inputs, expected in case.data_sets:
            inputs, expected = as_array(list(inputs)), as_array(list(expected))
            if means := expected_means(case.model, inputs):
                check_distribution(prepared, inputs, expected, means)
            else:
                ours, theirs = tensors_in(prepared.run(inputs)), tensors_in(expected)
                try:
                    Runner.assert_similar_outputs(theirs, ours, case.rtol, case.atol)
                except AssertionError:
                    if name in KNOWN_DIFFERENCES:
                        return "differs", KNOWN_DIFFERENCES[name]
                    if not all(map(is_near, ours, theirs)) or len(ours) != len(theirs):
                        raise
                    return "near", "the expected values round another way"
    except Unsupported as refusal:
        return "refused", " ".join(str(refusal).split())
    except Exception as error:
        return "fault", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return "passed", ""


def subject(name):
    """The operator that a case is of, even where it is written out as its body."""
    model = cases().get(name.partition("_expanded")[0], cases()[name]).model
    names = [operator_of(node) for node in model.graph.node if node.op_type != "Constant"]
    return names[-1] if names else "Constant"


def table(outcomes):
    totals, by_operator = Counter(kind for kind, _ in outcomes.values()), defaultdict(Counter)
    reasons = defaultdict(set)
    for name, (kind, why) in outcomes.items():
        by_operator[subject(name)][kind] += 1
        reasons[subject(name)].add(
            re.sub(r'^input "\w*": |^the model uses | \(\d+ nodes?\)| from node.*', "", why)
        )
    whole = (op for op, counts in sorted(by_operator.items()) if counts.keys() == {"passed"})
    lines = [
        "# ONNX's node tests",
        "",
        f"`python -m tools.onnx_nodes` writes this page. Of the {len(outcomes):,} cases in onnx",
        f"{onnx.__version__}, {totals['passed']:,} pass ({totals['passed'] / len(outcomes):.1%}),",
        f"{totals['refused']} are refused by name, and {totals['fault']} are wrong or crash.",
        f"In {totals['differs']}, opweld follows PyTorch and ONNX Runtime against the test.",
        f"The other {totals['near']} miss their tolerance by less than one rounding step of their",
        "largest element. A test shows that float64 is nearer to opweld there than to the values",
        "that they expect. A case that draws random numbers is judged by shape, dtype, and the",
        f"means of {RUNS} runs.",
        "",
        "| operator | pass | refused | near or different | why |",
        "|---|---|---|---|---|",
    ]
    for operator, counts in sorted(by_operator.items()):
        if counts.keys() != {"passed"}:
            why = min(filter(None, reasons[operator]), key=len)
            passed, refused = counts["passed"], counts["refused"]
            others = counts.total() - passed - refused
            lines.append(f"| {operator} | {passed} | {refused} | {others} | {why} |")
    every = ", ".join(f"{op} ({by_operator[op]['passed']})" for op in whole)
    return "\n".join([*lines, "", f"Every case passes for: {every}.", ""])


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.onnx_nodes", description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only the cases whose names match this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.pattern or "", name)]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.jobs) as pool:
        os.environ["OPWELD_CACHE_DIR"] = folder
        outcomes = dict(zip(names, pool.map(outcome, names, chunksize=8), strict=True))
    for name, (kind, why) in outcomes.items():
        if kind != "passed":
            print(f"{name}: {kind}: {why}")
    print(dict(totals := Counter(kind for kind, _ in outcomes.values())))
    if not options.pattern:
        (Path(__file__).parents[1] / "docs/onnx-operators.md").write_text(table(outcomes), "utf-8")
    return sys.exit(bool(totals["fault"]))


if __name__ == "__main__":
    main()
