"""A target for each row of the table of dot-product instructions, and ways to run its code."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from opweld.backend import codegen
from opweld.backend.dots import DOTS
from opweld.backend.linker import Library
from opweld.backend.target import Target, host, named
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


def target_of(row):
    """The oldest CPU that has the row's instructions."""
    needs = set(DOTS[row].needs)
    if not needs:
        return Target(host().triple, "generic", "", host().tiling).tiled_as("sse")
    levels = {"dotprod": "aarch64", "avx512bw": "x86-64-v4", "avx2": "x86-64-v3"}
    base = named(next((levels[each] for each in levels if each in needs), "x86-64-v2"))
    features = ",".join(f"+{feature}" for feature in sorted(base.needs | needs))
    return Target(base.triple, base.cpu, features, base.tiling).tiled_as(base.tiling.name)


def runs_here(target):
    return target.needs <= host().needs


def run(routine, target, memory):
    """The bytes after a routine of one pointer has changed them, here or under emulation."""
    code = codegen.one_object(units_of([routine], target), target, [routine.name])
    if runs_here(target):
        library, memory = Library([code], [routine.name], {}), memory.copy()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library[routine.name])(memory.ctypes.data)
        return memory
    compiler = shutil.which("aarch64-linux-gnu-gcc")
    if not (target.is_arm and compiler and shutil.which("qemu-aarch64")):
        pytest.skip("compiled, but neither this CPU nor an emulator can run it")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "routine.o").write_bytes(code)
        Path(folder, "main.c").write_text(_MAIN % (routine.name, routine.name))
        subprocess.run([compiler, "-static", "main.c", "routine.o"], cwd=folder, check=True)
        command = ["qemu-aarch64", "-cpu", "max", "a.out"]
        output = subprocess.check_output(command, cwd=folder, input=memory.tobytes())
    return np.frombuffer(output, memory.dtype).reshape(memory.shape)
