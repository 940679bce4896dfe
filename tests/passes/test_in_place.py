"""Updates and appends happen where a value lies, and only where nothing needs its old contents."""

import numpy as np
import pytest

from opweld import opset
from opweld.opset.indexing import update_slice
from opweld.opset.loops import scan
from tests.compiler.test_foundations import counted
from tests.support.harness import Compiled


def with_first_row(x, row):
    return update_slice(x, row, axis=0, start=0)


def test_an_update_overwrites_a_value_that_dies_but_never_an_input():
    compiled = Compiled(
        lambda x, row: [with_first_row(y, row) for y in (x, -x)], "f32[9,n]", "f32[1,n]"
    )
    compiled.check(n=5)
    assert compiled.kernels == {"neg": 1, "copy": 1, "update_slice": 2}


def test_a_loop_updates_its_value_without_copying_it():
    def network(trips, x):
        def step(y):
            return [with_first_row(y, opset.narrow(y, axis=0, start=0, count=1) + 1)]

        return counted(trips, [x], step)

    compiled = Compiled(network, "i64[]", "f32[9,5]")
    for trips in (0, 1, 4):
        compiled.check(np.int64(trips), compiled.inputs()[1])
    assert "1 f32[9,5]" in compiled.program.interface.report  # of the input, into the output


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_nested_loops_append_along_any_axis_and_still_read_the_old_value(axis):
    def network(trips, x):
        def inner(y, total):
            grown = opset.concat(y, x * total, x, axis=axis)
            return [grown, opset.reshape(opset.mean(y, axes=(0, 1, 2)), shape=())]

        start = [x, opset.literal(1, x.dtype)]
        return counted(trips, start, lambda *both: counted(trips, both, inner))

    compiled = Compiled(network, "i64[]", "f32[2,3,4]")
    for trips in (0, 1, 5):
        compiled.check(np.int64(trips), compiled.inputs()[1])
    copies = compiled.program.interface.report.partition("copies:")[2]
    assert compiled.kernels["append"] == 1 and copies.count("?") == (axis > 0)


def test_a_scan_of_known_length_allocates_nothing():
    def network(x):
        (last,), (stack,) = scan(x.shape[0], [x], lambda _, y: ([y + 1], [opset.tanh(y)]))
        return last, stack

    compiled = Compiled(network, "f32[n,5]")
    for n in (0, 1, 4):
        compiled.check(n=n)
    assert not compiled.program.interface.allocates


def test_nested_growing_loops_are_not_traced_exponentially_often():
    traces = []

    def nested(depth, x, y):
        if depth == 0:
            traces.append(y)
            return opset.concat(y, x, axis=0)
        (last,), _ = scan(2, [y], lambda _, y: ([nested(depth - 1, x, y)], [x]))
        return last

    compiled = Compiled(lambda x: nested(6, x, x), "f32[1,3]")
    assert len(traces) == 2 * 7  # for the reference too
    compiled.check()
