"""Products with weights of a few bits: against memory bandwidth, and beside the peers."""

import os
import statistics
import time
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opweld
from benchmarks.workloads import Workload, minilm, noise, once, tokens
from opweld.cli.peaks import read_meter

INT8 = 4  # the accuracy level that lets activations be rounded to bytes
_STREAMED = 192 << 20  # bytes of weights, which no cache holds


def _one_node(operator, dtype, depth, weights, **attributes):
    node = helper.make_node(operator, ["a", *weights], ["y"], **attributes)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    a, y = (
        helper.make_tensor_value_info(name, element, ["rows", size])
        for name, size in (("a", depth), ("y", None))
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", [a], [y], tensors)
    return helper.make_model(graph, opset_imports=versions, ir_version=10)


def block_product(depth, columns, bits=4, block=32, level=0, has_zero_points=False):
    """A MatMulNBits with random codes."""
    random, blocks = np.random.default_rng(0), depth // block

    def codes(*shape):
        return np.frombuffer(random.bytes(np.prod(shape)), np.uint8).reshape(shape)

    scales = (1 + random.random((columns, blocks), np.float32)) / 2**bits
    weights = {"codes": codes(columns, blocks, block * bits // 8), "scales": scales}
    if has_zero_points:
        weights["zero_points"] = codes(columns, -(-blocks * bits // 8))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    return _one_node("MatMulNBits", np.float32, depth, weights, domain="com.microsoft", **sizes)


def half_product(depth, columns):
    weights = np.tile(noise(depth, 256).astype(np.float16), columns // 256)
    return _one_node("MatMul", np.float16, depth, {"b": weights})


def weight_bandwidth(threads, rounds, depth=4096):
    """One row times a matrix beyond the cache. Each call is held against a reading just before."""
    cases = {"float16": (16, half_product)}
    for bits, block in (4, 32), (8, 128):
        for level, sums in (0, "floats"), (INT8, "integers"):
            make = partial(block_product, bits=bits, block=block, level=level)
            cases[f"{bits} bits in {sums}"] = bits, make
    measure = read_meter(threads)
    for name, (bits, make) in cases.items():
        source = make(depth, _STREAMED * 8 // bits // depth).SerializeToString()
        model, size = opweld.load(source, threads), len(source)
        del source
        feeds = {"a": noise(1, depth).astype(np.float16 if bits == 16 else np.float32)}
        rates, peaks = [], []
        for _ in range(3 * rounds):
            time.sleep(0.01)
            peaks.append(measure())
            model.run(feeds)  # wakes the workers
            began = time.perf_counter()
            model.run(feeds)
            rates.append(size / (time.perf_counter() - began))
        share = statistics.median(np.divide(rates, peaks))
        rate, peak = (statistics.median(each) / 1e9 for each in (rates, peaks))
        print(f"one row, {name:19}{rate:5.1f} GB/s of {peak:.1f}: {share:.0%}", flush=True)
    return True


def saved_product(level, size=4096):
    def save(folder):
        onnx.save(block_product(size, size, level=level), folder / "model.onnx")

    return once(f"product-{size}-4-bits-level-{level}", save) / "model.onnx"


def minilm_in_4_bits(level):
    """As ONNX Runtime's quantiser writes it: blocks of 32, with zero points."""

    def quantise(folder):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        tool = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, accuracy_level=level)
        tool.process()
        onnx.save(tool.model.model, folder / "model.onnx")

    return once(f"minilm-4-bits-level-{level}", quantise) / "model.onnx"


def _rows(count):
    return {"a": noise(count, 4096)}


def _workloads(level, suffix):
    sentence, exact = partial(tokens, 1, 128), partial(saved_product, 0) if level else None
    yield Workload(f"MiniLM {suffix}", partial(minilm_in_4_bits, level), sentence, minilm)
    for rows in (1, 64):
        product = partial(saved_product, level)
        yield Workload(f"{rows} rows {suffix}", product, partial(_rows, rows), exact)


FOUR_BITS = list(_workloads(INT8, "4-bit, int8"))
FOUR_BITS_IN_FLOATS = list(_workloads(0, "4-bit"))
