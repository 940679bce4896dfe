"""Steps of a sum of products, for which some CPUs have one instruction."""

from opweld.dsl.function import current, target
from opweld.dsl.values import Val, intrinsic, val, where
from opweld.dtypes import f32, i32


def twice_the_sign(x: Val) -> Val:
    """2, -2 or 0, for any number but -0."""
    if x.dtype is f32 and x.lanes == 8 and target().has("avx2"):
        # One instruction, since negating the bits of 2.0 as an integer gives those of -2.0.
        bits = [each.bitcast(i32).llvm for each in (val(2, f32, 8), x)]
        return Val(current().call("llvm.x86.avx2.psign.d", bits[0].type, bits), i32, 8).bitcast(f32)
    return where(x == 0, 0, intrinsic("copysign", 2.0, x))
