"""Steps of a sum of products, for which some CPUs have one instruction."""

from opweld.dsl.function import current, llvm_type, target
from opweld.dsl.values import Val, intrinsic, val, where
from opweld.dtypes import f32, i16, i32, u8


def twice_the_sign(x: Val) -> Val:
    """2, -2 or 0, for any number but -0."""
    if x.dtype is f32 and x.lanes == 8 and target().has("avx2"):
        # One instruction, since negating the bits of 2.0 as an integer gives those of -2.0.
        bits = [each.bitcast(i32).llvm for each in (val(2, f32, 8), x)]
        return Val(current().call("llvm.x86.avx2.psign.d", bits[0].type, bits), i32, 8).bitcast(f32)
    return where(x == 0, 0, intrinsic("copysign", 2.0, x))


def add_pair_products(a: Val, b: Val, total: Val) -> Val:
    """Each i32 lane of `a` and `b` holds two i16s. Adds the products of both to the total's."""
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512", 4: "sse2.pmadd.wd"}.get(a.lanes)
    if name and target().has({8: "avx2", 16: "avx512bw", 4: "sse2"}[a.lanes]):
        halves = [current().builder.bitcast(x.llvm, llvm_type(i16, 2 * a.lanes)) for x in (a, b)]
        total += a.like(current().call(f"llvm.x86.{name}", a.llvm.type, halves))
        # Or else LLVM would regroup a chain of these sums, and run out of registers.
        return intrinsic("arithmetic.fence", total.bitcast(f32)).bitcast(i32)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def add_byte_products(a: Val, b: Val, total: Val) -> Val:
    """Each i32 lane of `a` holds four u8s, and of `b` four i8s. Adds their products."""
    if name := _byte_dot_product(a.lanes):
        left, right = (
            current().builder.bitcast(x.llvm, llvm_type(u8, 4 * a.lanes)) for x in (a, b)
        )
        return total.like(current().call(name, a.llvm.type, [total.llvm, left, right]))
    for shift in range(0, 32, 8):
        total += (a >> shift & 0xFF) * (b << 24 - shift >> 24)
    return total


def _byte_dot_product(lanes: int) -> str | None:
    has = target().has
    if target().is_arm:
        return "llvm.aarch64.neon.usdot.v4i32.v16i8" if lanes == 4 and has("i8mm") else None
    is_native = (has("avx512vnni") and has("avx512vl")) or (has("avxvnni") and lanes < 16)
    return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}" if is_native else None
