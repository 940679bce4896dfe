"""Memory that a model keeps. It comes from the system, so that all of it can go back there."""

import ctypes
import mmap

import numpy as np

from opweld.dtypes import Array
from opweld.runtime import abi
from opweld.runtime.interop.tensors import address_of, too_large

_LEAST_MAPPED = 1 << 18  # bytes; a process may have only so many mappings
_HUGE_PAGE = 2 << 20
_ALWAYS_FRESH = 32 << 20  # from which malloc takes new pages unless it has a hole to fill


def allocate(what: str, size: int) -> Array:
    """Aligned bytes. malloc would keep them in the process when they are freed."""
    if size < _LEAST_MAPPED:
        block, alignment = np.empty(size + abi.ALIGNMENT, np.uint8), abi.ALIGNMENT
    else:
        try:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)  # not a fork's too
        except (OSError, OverflowError):
            raise too_large(what, size) from None
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    start = -address_of(block) % alignment
    _advise_huge(address_of(block) + start, size)
    return block[start : start + size]


def prefer_huge(address: int, size: int) -> None:
    """For a new tensor that is about to be filled. NumPy asks for them, but PyTorch does not."""
    if size >= _ALWAYS_FRESH:
        _advise_huge(address + -address % mmap.PAGESIZE, size - mmap.PAGESIZE)


def _advise_huge(address: int, size: int) -> None:
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (address, size)), mmap.MADV_HUGEPAGE)
