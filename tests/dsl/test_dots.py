"""Every row of the table of dot-product instructions sums exactly, at the ends of its ranges."""

import itertools

import numpy as np
import pytest

from opweld.backend.dots import DOTS
from opweld.dsl.control import loop
from opweld.dsl.dots import ByteDot
from opweld.dsl.routine import PointerTo, Routine
from opweld.dtypes import i32
from tests.support.dots import run, target_of

RANGES = [(0, 255), (-128, 127), (-127, 127), (0, 15), (-8, 7)]
STEPS, TRIALS = 10, 8  # more steps than 16 bits hold of 4-bit weights


@pytest.mark.parametrize("row", DOTS)
def test_sums_of_bytes_are_exact(row):
    target, random = target_of(row), np.random.default_rng(0)
    dots = [ByteDot(target.tiling.dots, *ranges) for ranges in itertools.product(RANGES, RANGES)]
    assert target.tiling.dots.name == row
    operands = np.zeros((len(dots), TRIALS, 2, STEPS, 16, 4), int)
    for case, dot in zip(operands, dots, strict=True):
        for side, (low, high) in enumerate((dot.left, dot.right)):
            case[:, side] = random.integers(low, high + 1, case[:, side].shape)
        for trial, ends in enumerate(itertools.product(dot.left, dot.right)):
            case[trial, 0], case[trial, 1] = ends
    widths = [(target.tiling.lanes(i32), 2, 16)[max(i % 8 - 5, 0)] for i in range(len(dots))]

    def body(memory):
        for case, (dot, lanes) in enumerate(zip(dots, widths, strict=True)):
            with loop(case * TRIALS, (case + 1) * TRIALS) as trial:
                first = memory + trial * (2 * STEPS * 16)
                vectors = [(first + 16 * i).load(lanes) for i in range(2 * STEPS)]
                first.store(dot.sum(list(zip(vectors[:STEPS], vectors[STEPS:], strict=True))))

    routine = Routine("sums", [PointerTo(i32)], body=body)
    sums = run(routine, target, operands.astype(np.uint8).view(np.int32))[:, :, 0, 0, :, 0]
    expected = operands.prod(2).sum((2, 4))
    for dot, lanes, ours, exact in zip(dots, widths, sums, expected, strict=True):
        np.testing.assert_array_equal(ours[:, :lanes], exact[:, :lanes], str(dot))
