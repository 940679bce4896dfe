"""What code is compiled for. A new kind of CPU is a new row of `TILINGS`."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import llvmlite.binding as llvm

from opweld.dtypes import DType
from opweld.errors import Error


@dataclass(frozen=True)
class Tiling:
    """How kernels cut their work to fit a CPU's registers and caches."""

    name: str
    vector_bytes: int
    rows: int  # the register tile is `rows` by `vectors` accumulators
    vectors: int
    l1_bytes: int
    l2_bytes: int
    broad_vectors: int = 0  # of a second tile, with as many accumulators but fewer loads

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.computed.bytes, 4)

    def width(self, dtype: DType) -> int:
        """The columns of a register tile, and so of a packed panel."""
        return self.lanes(dtype) * self.vectors

    def width_for(self, dtype: DType, columns: int) -> int:
        """The broad tile's width, where a matrix is wide enough to leave little of it unused."""
        broad = self.lanes(dtype) * self.broad_vectors
        fills = broad and columns > 8 * broad and -columns % broad * 50 < columns
        return broad if fills else self.width(dtype)

    def with_width(self, dtype: DType, width: int) -> "Tiling":
        vectors = width // self.lanes(dtype)
        return replace(self, rows=self.rows * self.vectors // vectors, vectors=vectors)


TILINGS = {
    tiling.name: tiling
    for tiling in (
        Tiling("sse", 16, 4, 2, 32 << 10, 256 << 10),
        Tiling("avx2", 32, 6, 2, 32 << 10, 512 << 10, broad_vectors=3),
        Tiling("avx512", 64, 8, 2, 32 << 10, 1 << 20),
        Tiling("neon", 16, 6, 4, 64 << 10, 1 << 20),
    )
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    tiling: Tiling

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @cached_property
    def needs(self) -> frozenset[str]:
        """The features that its code may use."""
        return frozenset(each[1:] for each in self.features.split(",") if each.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self.needs

    def tiled_as(self, name: str) -> "Target":
        """The same machine with another's tiling. LLVM splits vectors that are too wide for it."""
        return replace(self, tiling=TILINGS[name])


@cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, TILINGS["sse"])
    if target.is_arm:
        return target.tiled_as("neon")
    if target.has("avx512f"):
        return target.tiled_as("avx512")
    return target.tiled_as("avx2") if target.has("avx2") else target


_X86_LEVELS = {
    "x86-64-v2": ("sse", "cx16 popcnt sse2 sse3 ssse3 sse4.1 sse4.2"),
    "x86-64-v3": ("avx2", "avx avx2 bmi bmi2 f16c fma lzcnt movbe"),
    "x86-64-v4": ("avx512", "avx512f avx512bw avx512cd avx512dq avx512vl"),
}


def x86_level(name: str) -> Target:
    """This system on any CPU of one of the x86-64 levels."""
    if not host().is_x86:
        raise Error(f"this machine is {host().triple}, so it cannot build for {name}")
    features: list[str] = []
    for level, (tiling, added) in _X86_LEVELS.items():
        features += (f"+{feature}" for feature in added.split())
        if level == name:
            return Target(host().triple, name, ",".join(features), TILINGS[tiling])
    raise Error(f"the CPU must be one of {', '.join(_X86_LEVELS)}, not {name}")


def llvm_version() -> tuple[int, ...]:
    return tuple(llvm.llvm_version_info)
