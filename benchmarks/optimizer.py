"""`opweld optimize`: its node counts beside onnxslim's, and how its time grows with the graph."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import opweld
from benchmarks.workloads import WORKLOADS, noise
from opweld.cli.engines import difference, onnx_runtime
from opweld.formats.onnx.reader import operator_counts

TOLERANCE = 1e-4

# Twenty nodes, nearly all of which some rule rewrites.
_LAYER = """
    m# = MatMul(x@, w#) a# = Add(m#, b#)
    d# = Div(a#, root) e# = Erf(d#) f# = Add(e#, one) g# = Mul(a#, f#) h# = Mul(g#, half)
    t# = Transpose(h#) r# = Relu(t#) u# = Transpose(r#) s# = Add(u#, x@)
    mean# = ReduceMean<axes=[1]>(s#) c# = Sub(s#, mean#) p# = Pow(c#, two)
    v# = ReduceMean<axes=[1]>(p#) ve# = Add(v#, eps) q# = Sqrt(ve#) n# = Div(c#, q#)
    k# = Mul(n#, gain#) x# = Add(k#, b#)
"""


def long_chain(nodes):
    layers = nodes // 20
    body = "".join(_LAYER.replace("@", str(i)).replace("#", str(i + 1)) for i in range(layers))
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(
        f"{header} g (float[n,8] x0) => (float[n,8] x{layers}) {{ {body} }}"
    )
    weights = {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2, "eps": 1e-5}
    for i in range(1, layers + 1):
        weights |= {
            f"w{i}": noise(8, 8, seed=i),
            f"b{i}": noise(8, seed=i),
            f"gain{i}": noise(8, seed=i) + 2,
        }
    for name, value in weights.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(value, np.float32), name)
        )
    return model.SerializeToString()


def node_counts(threads, rounds):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxslim imports onnxruntime
    import onnxslim

    right = True
    print(f"{'nodes':19}{'original':>9}{'onnxslim':>9}{'opweld':>9}    error in ONNX Runtime")
    for workload in {w.model(): w for w in WORKLOADS}.values():
        path, feeds = workload.model(), workload.inputs()
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "out.onnx")
            result = opweld.optimize(path, output)
            onnx.checker.check_model(output, full_check=True)
            error = difference(*(onnx_runtime(each, threads)(feeds) for each in (output, path)))
        slim = operator_counts(onnxslim.slim(onnx.load(path)).graph)
        totals = (f"{counts.total():9}" for counts in (result.before, slim, result.after))
        print(f"{workload.name:19}{''.join(totals)}    {error:.1e}")
        right &= error <= TOLERANCE
    return right


def optimizer_scaling(threads, rounds):
    models = {nodes: long_chain(nodes) for nodes in (5_000, 50_000)}
    times = {nodes: [] for nodes in models}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(min(rounds, 3)):
            for nodes, model in models.items():
                began = time.perf_counter()
                opweld.optimize(model, Path(folder, "out.onnx"))
                times[nodes].append(time.perf_counter() - began)
    small, large = map(statistics.median, times.values())
    print(f"optimize: 5,000 nodes {small:.2f} s, 50,000 nodes {large:.1f} s, {large / small:.1f}x")
    return True
