"""The sizes of this CPU's caches, as Linux reports them."""

from contextlib import suppress
from pathlib import Path

_CPU = Path("/sys/devices/system/cpu/cpu0")
_PLAUSIBLE = {1: range(16 << 10, 257 << 10), 2: range(128 << 10, 4097 << 10)}  # hypervisors invent


def bytes_per_core(cpu: Path = _CPU) -> dict[int, int]:
    """One core's share of the L1 and L2 data caches, by level. What is unknown is left out."""
    shares = {}
    for cache in cpu.glob("cache/index*"):
        with suppress(OSError, ValueError, ZeroDivisionError):
            level, kind, size = ((cache / x).read_text().strip() for x in ("level", "type", "size"))
            cores = _count(cache / "shared_cpu_map") // _count(cpu / "topology/thread_siblings")
            share = (int(size.removesuffix("K")) << 10) // cores
            if kind != "Instruction" and share in _PLAUSIBLE.get(int(level), ()):
                shares[int(level)] = share
    return shares


def _count(mask: Path) -> int:
    return int(mask.read_text().replace(",", ""), 16).bit_count()
