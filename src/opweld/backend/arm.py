"""Asking the system for an Arm CPU's dot-product features, which LLVM may not report."""

import ctypes
import sys
from typing import NamedTuple


class Question(NamedTuple):
    """How each system is asked about one feature."""

    auxiliary: int  # Linux: the entry of `getauxval`, and the bit in it
    bit: int
    sysctl: str  # macOS
    processor_feature: int  # Windows


_HWCAP, _HWCAP2 = 16, 26
QUESTIONS = {
    "dotprod": Question(_HWCAP, 20, "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": Question(_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM", 66),
}


def _is_present(question: Question) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(question.processor_feature))
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
        places = ctypes.byref(answer), ctypes.byref(size)
        libc.sysctlbyname(question.sysctl.encode(), *places, None, ctypes.c_size_t())
        return bool(answer.value)
    asked = getattr(libc, "getauxval", lambda _: 0)
    return bool(asked(ctypes.c_ulong(question.auxiliary)) >> question.bit & 1)


def host_features() -> list[str]:
    return ["neon", *(name for name, question in QUESTIONS.items() if _is_present(question))]
