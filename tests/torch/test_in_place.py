"""Writing part of an input touches only that part, unless the old contents are still needed."""

import pytest
import torch

import opweld
from tests.torch.test_backend import agree, compiled, fresh, reports  # noqa: F401

ROWS = 1000


def assign_row(buffer, row, index):
    buffer[3] = row


def assign_at_index(buffer, row, index):
    buffer[index] = row


def assign_block(buffer, row, index):
    buffer[:900, 2:5] = row[:3]


def assign_within_a_row(buffer, row, index):
    buffer[7][1::2] += row[:4]


def copy_at_index_of_a_slice(buffer, row, index):
    buffer[1:].index_copy_(0, index, row[None])


def accumulate(buffer, row, index):
    buffer.index_put_((index,), row, accumulate=True)


def swap_rows(buffer, row, index):
    buffer[1], buffer[2] = buffer[2].clone(), buffer[1].clone()


def return_the_old_rows(buffer, row, index):
    old, gathered = buffer[3].clone(), buffer[index]
    buffer[index], buffer[3] = row, -row
    return old, gathered + buffer[3]


def keep_the_old_contents(buffer, row, index):
    old = buffer.clone()
    buffer[index] = row
    return [old * buffer.sum(0)]


def shift(buffer, row, index):
    buffer[1:] = buffer[:-1].clone()
    buffer[0] = row


def change_a_copy(buffer, row, index):
    changed = buffer.clone()
    changed[index] = row
    buffer.copy_(changed.flip(0))
    return [changed]


PARTIAL = [assign_row, assign_at_index, assign_block, assign_within_a_row]
PARTIAL += [copy_at_index_of_a_slice, accumulate, swap_rows, return_the_old_rows]


def arguments(index=5):
    return torch.randn(ROWS, 8), torch.randn(8), torch.tensor([index])


@pytest.mark.parametrize("function", PARTIAL)
def test_the_buffer_is_not_copied(function, reports):  # noqa: F811
    agree(lambda *given: function(*given) or (), *arguments())
    (report,) = reports
    assert not any(f"[{rows}," in report for rows in (ROWS, ROWS - 1, 900)), report


@pytest.mark.parametrize("function", [keep_the_old_contents, shift, change_a_copy])
def test_old_contents_that_are_needed_survive(function):
    agree(lambda *given: function(*given) or (), *arguments())


def test_a_row_that_overlaps_the_buffer():
    ours, theirs = (torch.arange(80.0).reshape(10, 8) for _ in range(2))
    with pytest.warns(UserWarning, match="overlaps"):
        compiled(shift)(ours, ours[4], None)
    shift(theirs, theirs[4], None)
    assert torch.equal(ours, theirs)


def test_a_bad_index_leaves_the_buffer_as_it_was():
    buffer, row, _ = arguments()
    before = buffer.clone()
    with pytest.raises(opweld.Error, match=f"index {ROWS} is out of range"):
        compiled(assign_at_index)(buffer, row, torch.tensor([0, ROWS]))
    assert torch.equal(buffer, before)
