"""The memory that a model with narrow weights takes to compile, and then in each process.

The models are generated: a table of embeddings, and a stack of products. Run as a module, with
`THREADS MODEL`, it is the process that is measured.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import opweld
from benchmarks.processes import in_new_process, resident

WIDTH, BLOCK = 2048, 32
_TABLE_SHARE = 8  # the table is this part of the file


class _Writer:
    """Writes a tensor at a time. Protobuf merges the messages that follow each other in a file."""

    def __init__(self, path, is_external):
        self._path, self._data = path, path.with_name(f"{path.name}.data") if is_external else None
        self._random, self.nodes, self.size = np.random.default_rng(0), [], 0
        for each in filter(None, (path, self._data)):
            each.write_bytes(b"")

    def weight(self, element, shape, data):
        import onnx

        tensor = onnx.TensorProto(name=f"w{self.size}", data_type=element, dims=shape)
        if self._data:
            tensor.data_location = tensor.EXTERNAL
            place = {"location": self._data.name, "offset": self.size, "length": len(data)}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            with self._data.open("ab") as file:
                file.write(data)
        else:
            tensor.raw_data = data
        self._append(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])))
        self.size += len(data)
        return tensor.name

    def codes(self, element, bits, *shape):
        return self.weight(element, shape, self._random.bytes(int(np.prod(shape)) * bits // 8))

    def floats(self, dtype, scale, *shape):
        from onnx import helper

        values = np.resize((scale * self._random.uniform(-1, 1, 10007)).astype(dtype), shape)
        return self.weight(helper.np_dtype_to_tensor_dtype(values.dtype), shape, values.tobytes())

    def node(self, operator, *inputs, outputs=1, **attributes):
        from onnx import helper

        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def finish(self, result):
        from onnx import TensorProto, helper

        self.nodes.append(helper.make_node("Cast", [result], ["y"], to=TensorProto.FLOAT))
        ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"])
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", None])
        versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "stack", [ids], [y])
        self._append(helper.make_model(graph, opset_imports=versions, ir_version=10))

    def _append(self, model):
        with self._path.open("ab") as file:
            file.write(model.SerializeToString())


_UINT8, _INT8, _INT4 = 2, 3, 22  # ONNX's element types


def _block_table(bits, writer, rows):
    codes = writer.codes(_UINT8, 8, rows, WIDTH * bits // 8)
    scales = writer.floats(np.float32, 2.0**-bits, rows, WIDTH // BLOCK)
    how = {"domain": "com.microsoft", "bits": bits, "block_size": BLOCK}
    return writer.node("GatherBlockQuantized", codes, "ids", scales, **how)


def _block_layer(bits, writer, x):
    codes = writer.codes(_UINT8, 8, WIDTH, WIDTH // BLOCK, BLOCK * bits // 8)
    scales = writer.floats(np.float32, 2.0**-bits / 8, WIDTH, WIDTH // BLOCK)
    how = {"domain": "com.microsoft", "bits": bits, "block_size": BLOCK, "accuracy_level": 4}
    return writer.node("MatMulNBits", x, codes, scales, K=WIDTH, N=WIDTH, **how)


def _dequantised(writer, rows, axis):
    codes = writer.codes(_INT4, 4, rows, WIDTH)
    blocks = (rows, WIDTH // BLOCK) if axis else (rows // BLOCK, WIDTH)
    scales = writer.floats(np.float32, 2.0**-7, *blocks)
    return writer.node("DequantizeLinear", codes, scales, axis=axis, block_size=BLOCK)


def _dequantised_table(writer, rows):
    return writer.node("Gather", _dequantised(writer, rows, 1), "ids")


def _dequantised_layer(writer, x):
    return writer.node("MatMul", x, _dequantised(writer, WIDTH, 0))


def _dynamic_table(writer, rows):
    codes = writer.node("Gather", writer.codes(_INT8, 8, rows, WIDTH), "ids")
    return writer.node("DequantizeLinear", codes, writer.floats(np.float32, 2.0**-7))


def _dynamic_layer(writer, x):
    codes, scale, zero_point = writer.node("DynamicQuantizeLinear", x, outputs=3)
    sums = writer.node("MatMulInteger", codes, writer.codes(_INT8, 8, WIDTH, WIDTH), zero_point)
    scales = writer.node("Mul", scale, writer.floats(np.float32, 2.0**-11, WIDTH))
    return writer.node("Mul", writer.node("Cast", sums, to=1), scales)


def _half_table(writer, rows):
    return writer.node("Gather", writer.floats(np.float16, 1, rows, WIDTH), "ids")


def _half_layer(writer, x):
    return writer.node("MatMul", x, writer.floats(np.float16, 2.0**-5, WIDTH, WIDTH))


KINDS = {
    "4-bit MatMulNBits": (4, partial(_block_table, 4), partial(_block_layer, 4)),
    "4-bit DequantizeLinear": (4, _dequantised_table, _dequantised_layer),
    "8-bit MatMulNBits": (8, partial(_block_table, 8), partial(_block_layer, 8)),
    "8-bit MatMulInteger": (8, _dynamic_table, _dynamic_layer),
    "float16": (16, _half_table, _half_layer),
}


def save(path, kind, size, is_external):
    """A model of at least `size` bytes. Returns how many it has."""
    writer, (bits, table, layer) = _Writer(path, is_external), KINDS[kind]
    x = table(writer, size // _TABLE_SHARE * 8 // bits // WIDTH)
    while writer.size < size:
        x = writer.node("Tanh", layer(writer, x))
    writer.finish(x)
    return writer.size


def footprint(threads, rounds, size=10**9, kinds=KINDS):
    print(f"{'':32}{'file':>8}{'cold peak':>20}{'warm':>8}{'private':>9}{'read':>9}")
    for kind in kinds:
        for place in ("embedded", "external"):
            with tempfile.TemporaryDirectory() as folder:
                stored = save(path := Path(folder, "model.onnx"), kind, size, place == "external")
                measure = partial(
                    in_new_process, __name__, threads, path, OPWELD_CACHE_DIR=f"{folder}/cache"
                )
                cold, warm = measure(), measure("beside another")
            peak = f"{cold['peak'] / 1e6:.0f} of {2.5 * stored / 1e6 + 300:.0f} MB"
            shares = (f"{warm[name] / stored:7.2f}x" for name in ("added", "private", "read"))
            print(f"{kind + ', ' + place:32}{stored / 1e6:5.0f} MB{peak:>20}", *shares, flush=True)
    return True


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _private():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) * 1024


def main(threads, path, role=""):
    before, private, read = resident("VmRSS"), _private(), _bytes_read()
    model = opweld.load(path, int(threads))
    assert np.isfinite(model.run({"ids": np.arange(4)})["y"]).all()
    figures = {"peak": resident("VmHWM"), "added": resident("VmRSS") - before}
    figures |= {"private": _private() - private, "read": _bytes_read() - read}
    if role:  # what a second process has to itself, while this one holds the model
        figures["private"] = in_new_process(__spec__.name, threads, path)["private"]
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
