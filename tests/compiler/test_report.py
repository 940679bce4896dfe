"""The report names the operations that are on a slow path."""

import pytest

from tests.support.harness import load_text

SCATTER = """(float[4,{n}] x, int64[4,{n}] i) => (float[4,{n}] y) {{
    y = ScatterElements<axis={axis}>(x, i, x)
}}"""


def slow_lines(text):
    lines = load_text(text).report().splitlines()
    return [line.removeprefix("slow:").strip() for line in lines if line.startswith("slow:")]


@pytest.mark.parametrize(
    ("n", "axis", "expected"),
    [(50_000, 1, ["updates one element at a time: 1 scatter"]), (50, 1, []), (50_000, 0, [])],
)
def test_a_slow_path_is_named_if_it_is_large(n, axis, expected):
    assert slow_lines(SCATTER.format(n=n, axis=axis)) == expected


def test_a_kernel_that_no_thread_shares_is_named():
    lines = slow_lines("(float[300,300] x) => (int64[2,n] y) { y = NonZero(x) }")
    assert any(line.startswith("runs on one thread: 1 ") for line in lines)
