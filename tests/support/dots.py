"""A target for each row of the table of dot-product instructions, and ways to run its code."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from opweld.backend import codegen
from opweld.backend.library import Library
from opweld.backend.linker import link
from opweld.backend.target import TILINGS, Target, host, named
from opweld.dsl.routine import units_of

_MAIN = """
#include <stdio.h>
static char memory[1 << 22];
void %s(char *);
int main(void) {
    size_t size = fread(memory, 1, sizeof memory, stdin);
    %s(memory);
    return fwrite(memory, 1, size, stdout) != size;
}
"""


TARGET_NAMES = {
    "ssse3": "x86-64-v2",
    "avx2": "x86-64-v3",
    "avx-vnni": "x86-64-v3+vnni",
    "avx512": "x86-64-v4",
    "avx512-vnni": "x86-64-v4+vnni",
    "avx512-bf16": "x86-64-v4+bf16",
    "amx": "x86-64-v4+amx",
    "neon": "aarch64",
    "sdot": "aarch64+dotprod",
    "i8mm": "aarch64+i8mm",
}


def target_of(row):
    """The oldest CPU that has the row's instructions."""
    if row == "portable":
        return Target(host().triple, "generic", "", TILINGS["sse"])
    return named(TARGET_NAMES[row])


def runs_here(target):
    return target.needs <= host().needs


def run(routine, target, memory):
    """The bytes after a routine of one pointer has changed them, here or under emulation."""
    units = list(units_of([routine], target))
    if runs_here(target):
        library = Library(link([unit.compile() for unit in units], [routine.name]))
        memory = memory.copy()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library[routine.name])(memory.ctypes.data)
        return memory
    code = codegen.one_object(units, target, [routine.name])
    compiler = shutil.which("aarch64-linux-gnu-gcc")
    if not (target.is_arm and compiler and shutil.which("qemu-aarch64-static")):
        pytest.skip("compiled, but neither this CPU nor an emulator can run it")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "routine.o").write_bytes(code)
        Path(folder, "main.c").write_text(_MAIN % (routine.name, routine.name))
        subprocess.run([compiler, "-static", "main.c", "routine.o"], cwd=folder, check=True)
        command = ["qemu-aarch64-static", "-cpu", "max", "a.out"]
        output = subprocess.check_output(command, cwd=folder, input=memory.tobytes())
    return np.frombuffer(output, memory.dtype).reshape(memory.shape)
