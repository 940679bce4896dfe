"""Products of narrow weights on each of Arm's dot-product rows, exported and then emulated."""

import subprocess

import numpy as np
import pytest

import opweld
from opweld.cli.export import export
from tests.export.test_models import needs, saved
from tests.support.dots import TARGET_NAMES

pytestmark = needs("qemu-aarch64-static", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump")

# The oldest emulated CPU that has each row, and an instruction of that row.
CPUS = {"neon": ("cortex-a53", "adalp"), "sdot": ("neoverse-n1", "sdot"), "i8mm": ("max", "usdot")}
GRAPH = """(float[n, 288] x) => (float[n, 160] y) {
    bytes = Cast <to = 2> (x)
    product = MatMulInteger(bytes, matrix, zero_point)
    rows = Unsqueeze(bytes, first)
    image = Transpose <perm = [0, 2, 1]> (rows)
    picture = Unsqueeze(image, third)
    convolved = ConvInteger <pads = [1, 0]> (image, filters, zero_point)
    plane = Squeeze(convolved, first)
    pixels = Transpose(plane)
    steps = QLinearConv <group = 288, pads = [1, 1, 1, 1]>
        (picture, one, zero_point, taps, one, none, coarse, zero_point)
    gates = com.microsoft.QLinearSigmoid(steps, fine, zero_point, fine, zero_point)
    flat = Reshape(gates, by_channel)
    turned = Transpose(flat)
    mixed = MatMulInteger(turned, matrix)
    both = Add(product, mixed)
    integers = Concat <axis = 1> (both, pixels)
    exact = Cast <to = 1> (integers)
    widened = Cast <to = 1> (halves)
    of_halves = MatMul(x, widened)
    of_nibbles = com.microsoft.MatMulNBits
        <K = 288, N = 40, bits = 4, block_size = 32, accuracy_level = 4> (x, nibbles, scales)
    y = Concat <axis = 1> (exact, of_halves, of_nibbles)
}"""
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "Net.h"

int main(void) {
    static float x[99][288], y[99][160];
    int64_t rows = fread(x, sizeof *x, 99, stdin), shapes[2][2] = {{rows, 288}, {rows, 160}};
    DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shapes[0], NULL, 0}, out = in;
    out.data = y, out.shape = shapes[1];
    uint64_t size;
    OpweldExecutor *executor;
    if (NetLoadWeights("Net.weights") || NetGetWorkspaceSize(&in, &out, &size, &executor)
        || Net(malloc(size), size, executor, NULL))
        return fputs(NetGetLastError(), stderr), 1;
    return fwrite(y, sizeof *y, rows, stdout) != rows;
}
"""


@pytest.mark.parametrize("row", CPUS)
def test_a_row_gives_the_hosts_sums(row, tmp_path):
    random, (cpu, instruction) = np.random.default_rng(0), CPUS[row]
    path = saved(
        tmp_path,
        GRAPH,
        matrix=random.choice(np.int8([-128, 127, 3]), (288, 40)),
        filters=random.choice(np.int8([-128, 127, 3]), (40, 288, 2)),
        halves=random.integers(-9, 9, (288, 40)).astype(np.float16),
        nibbles=random.choice(np.uint8([0, 0xFF, 0x37]), (40, 9, 16)),
        scales=np.ones((40, 9), np.float32),
        zero_point=np.uint8(7),
        first=np.int64([0]),
        third=np.int64([2]),
        by_channel=np.int64([288, -1]),
        taps=random.integers(-128, 128, (288, 1, 3, 3), np.int8),
        none=np.int8(0),
        **{name: np.float32(x) for name, x in {"one": 1, "coarse": 256, "fine": 1 / 64}.items()},
    )
    export(folder=tmp_path, path=path, name="Net", target=f"{TARGET_NAMES[row]}-linux")
    (tmp_path / "main.c").write_text(MAIN)

    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, **options)

    run("aarch64-linux-gnu-gcc", "-static", "main.c", "Net.o", "-lm", "-pthread", check=True)
    assert instruction.encode() in run("aarch64-linux-gnu-objdump", "-d", "Net.o").stdout
    model = opweld.load(path)
    for rows in 1, 59:
        x = random.choice(np.float32([0, 255, 128]), (rows, 288))
        output = run(
            "qemu-aarch64-static", "-cpu", cpu, "a.out", input=x.tobytes(), check=True
        ).stdout
        ours, hosts = np.frombuffer(output, np.float32).reshape(rows, -1), model.run({"x": x})["y"]
        np.testing.assert_array_equal(ours[:, :120], hosts[:, :120])
        np.testing.assert_allclose(ours, hosts, atol=0.1)
    if row != "neon":
        refusal = run("qemu-aarch64-static", "-cpu", "cortex-a53", "a.out", input=x.tobytes())
        assert b"this CPU lacks dotprod" in refusal.stderr
