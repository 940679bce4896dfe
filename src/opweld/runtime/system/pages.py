"""A model's long-lived memory. It is mapped directly, so freeing returns it to the system."""

import ctypes
import mmap
from typing import BinaryIO

import numpy as np

from opweld.dtypes import Array
from opweld.runtime import abi
from opweld.runtime.interop.tensors import address_of, too_large

_LEAST_MAPPED = 1 << 18  # bytes; a process may have only so many mappings
HUGE_PAGE = 2 << 20
ALWAYS_FRESH = 32 << 20  # above this, malloc maps new pages unless a freed block fits


def allocate(what: str, size: int) -> Array:
    """Aligned bytes. Large sizes bypass malloc, which would keep them after they are freed."""
    if size < _LEAST_MAPPED:
        block, alignment = np.empty(size + abi.ALIGNMENT, np.uint8), abi.ALIGNMENT
    else:
        try:
            pages = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)  # copied by a fork
        except (OSError, OverflowError):
            raise too_large(what, size) from None
        block, alignment = np.frombuffer(pages, np.uint8), HUGE_PAGE
    start = -address_of(block) % alignment
    _advise_huge(address_of(block) + start, size)
    return block[start : start + size]


def mapped(file: BinaryIO) -> Array:
    """A file's own pages, which all processes share. They outlast its deletion or replacement."""
    block = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    _advise_huge(address_of(block), block.size)
    return block


def prime_malloc() -> None:
    """Make malloc keep freed blocks for the next run. See `abi.PRIMING_BLOCK`."""
    np.empty(abi.PRIMING_BLOCK, np.uint8)


def prefer_huge(address: int, size: int) -> None:
    """Ask for huge pages for a new tensor. NumPy does so itself, but PyTorch does not."""
    if size >= ALWAYS_FRESH:
        _advise_huge(address + -address % mmap.PAGESIZE, size - mmap.PAGESIZE)


def _advise_huge(address: int, size: int) -> None:
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (address, size)), mmap.MADV_HUGEPAGE)
