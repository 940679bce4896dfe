"""Object code is emitted for every supported system, whichever this one is."""

import pytest

from opweld.backend.target import TILINGS, Target
from opweld.cli.demo import demo_module
from opweld.compiler.driver import Compilation
from tests.kernels.test_kernels import CASES
from tests.support.harness import module_of
from tests.support.random_graphs import TYPES, random_network

AVX2 = ("haswell", "+avx2,+fma,+f16c", TILINGS["avx2"])
AVX512 = ("skylake-avx512", "+avx512f,+fma,+f16c", TILINGS["avx512"])

# Each target, and bytes that its objects' headers have, at an offset.
TARGETS = {
    "linux-avx2": (Target("x86_64-unknown-linux-gnu", *AVX2), 18, b"\x3e\x00"),
    "linux-avx512": (Target("x86_64-unknown-linux-gnu", *AVX512), 18, b"\x3e\x00"),
    "windows": (Target("x86_64-pc-windows-msvc", *AVX2), 0, b"\x64\x86"),
    "linux-arm": (
        Target("aarch64-unknown-linux-gnu", "generic", "+neon", TILINGS["neon"]),
        18,
        b"\xb7\x00",
    ),
    "macos": (
        Target("arm64-apple-macosx12.0", "apple-m1", "+neon", TILINGS["neon"]),
        0,
        b"\xcf\xfa\xed\xfe\x0c",
    ),
}
MISSING_HELPERS = (b"__truncsfhf2", b"__extendhfsf2", b"__truncsfbf2", b"__gnu_f2h", b"__gnu_h2f")


@pytest.mark.parametrize("name", TARGETS)
def test_objects_are_emitted(name):
    target, offset, magic = TARGETS[name]
    kinds = ("matmul f16", "conv bf16", "depthwise", "max pool", "attention f64", "nonzero")
    modules = [demo_module(), *(module_of(*CASES[kind]) for kind in kinds)]
    modules += [module_of(random_network(seed), *TYPES) for seed in range(3)]
    for module in modules:
        image = Compilation(module, target, 2).image()
        for code in (*image.runtime, *image.objects):
            assert code[offset:].startswith(magic)
            assert not any(helper in code for helper in MISSING_HELPERS)
        thread_call = b"CreateThread" if name == "windows" else b"pthread_create"
        assert thread_call in b"".join(image.runtime)
