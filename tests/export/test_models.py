"""`opweld export`: models and operators, called as C calls them."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import exported
from benchmarks.workloads import noise
from opweld import Error, Status
from opweld.backend.target import host
from opweld.cli.compile import compile_
from opweld.cli.engines import difference
from opweld.cli.export import export
from tests.support import ROOT
from tests.support.c_interface import OUT, DLTensor, Export, described, words
from tests.support.harness import onnx_model
from tests.support.systems import not_under_qemu

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
on_x86 = pytest.mark.skipif(not host().has("avx2"), reason="needs AVX2")


def needs(*programs):
    lacking = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(lacking), reason=f"needs {' and '.join(lacking)}")


def saved(folder, graph, **weights):
    model = onnx_model(graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def refused(status, pattern, function, *arguments):
    with pytest.raises(Error, match=pattern) as caught:
        function(*arguments)
    assert caught.value.status == status


# Real models, in a program in C

CASES = exported.cases((3, 8, 13), (100, 300))


def assert_like_python(results, tolerance):
    assert list(results) == list(CASES)
    for name, (outputs, _) in results.items():
        assert difference(outputs, exported.in_python(name.split()[0])(CASES[name])) <= tolerance


@pytest.fixture(scope="module")
def three_exports(tmp_path_factory):
    exported.export_all(folder := tmp_path_factory.mktemp("exports"), "x86-64-v3")
    return folder


@on_x86
@pytest.mark.parametrize("compiler", [exported.C99, exported.CPP], ids=["c99", "c++"])
def test_three_exports_link_into_one_program(three_exports, compiler):
    program = exported.build(three_exports, compiler)
    is_same_code = host().tiling.name == "avx2"
    assert_like_python(exported.run([program], three_exports, CASES), 0 if is_same_code else 1e-5)


@on_x86
@needs("valgrind")
def test_the_program_is_clean_under_valgrind(three_exports):
    valgrind = ["valgrind", "-q", "--fair-sched=yes", "--error-exitcode=9", "--leak-check=full"]
    command = [
        *valgrind,
        "--errors-for-leak-kinds=all",
        exported.build(three_exports, exported.C99),
    ]
    assert_like_python(exported.run(command, three_exports, CASES), 1e-5)


@on_x86
@needs("qemu-x86_64-static")
def test_an_older_cpu_gets_a_status(three_exports):
    program = exported.build(three_exports, exported.C99)
    command = ["qemu-x86_64-static", "-cpu", "Nehalem", program, three_exports, "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "status 3: this CPU lacks fma" in done.stderr


@needs("qemu-aarch64-static", "aarch64-linux-gnu-gcc")
def test_an_export_for_aarch64(tmp_path):
    exported.export_all(tmp_path, "aarch64-linux")
    program = exported.build(tmp_path, ["aarch64-linux-gnu-gcc", "-std=c99", "-static"])
    assert_like_python(exported.run(["qemu-aarch64-static", program], tmp_path, CASES), 1e-5)


@pytest.mark.parametrize(
    ("target", "magic"),
    [("x86-64-v3-windows", b"\x64\x86"), ("aarch64-macos", b"\xcf\xfa\xed\xfe")],
)
def test_objects_for_other_systems(tmp_path, target, magic):
    export(folder=tmp_path, operator="mv", target=target, dtypes=["float16"])
    assert (tmp_path / "Mv.o").read_bytes().startswith(magic)


@not_under_qemu("a shell cannot start an Arm program")
def test_the_manuals_example_runs(tmp_path):
    page = (ROOT / "docs/export.md").read_text("utf-8")
    (source,), (commands, *_) = (re.findall(f"```{x}\n(.*?)```", page, re.S) for x in ("c", "sh"))
    (tmp_path / "main.c").write_text(source)
    saved(
        tmp_path, "(float[n,4] x) => (float[n,4] y) { y = Mul(x, w) }", w=np.float32([1, 2, 3, 4])
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    assert subprocess.check_output(["sh", "-ec", commands], **options).endswith("5 12 21 32\n")


# The interface, on small models

W, X = noise(6, 6), noise(5, 6, seed=1)
PICKS = np.int64([4, 0])
_LAYER = """(float[n,6] x, int64[k] picks) => (float[n,6] y, float[k,6] picked) {
    y = MatMul(x, w)
    picked = Gather(y, picks)
}"""


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layer")
    return Export(folder, saved(folder, _LAYER, w=W)).loaded()


def test_strided_and_overlapping_tensors(layer):
    y, picked = layer(X, PICKS, OUT, OUT)
    assert_allclose(y, X @ W, atol=1e-5)
    backwards, apart = np.zeros((6, 5), np.float32)[::-1].T, np.zeros((2, 9), np.float32)
    layer(np.asfortranarray(X), PICKS, backwards, apart[:, :6])
    assert_array_equal(backwards, y)
    assert_array_equal(apart, np.pad(picked, ((0, 0), (0, 3))))
    layer(x := X.copy(), PICKS, x, apart[:, :6])
    assert_array_equal(x, y)
    assert [x.shape for x in layer(X[:0], PICKS[:0], OUT, OUT)] == [(0, 6)] * 2


@pytest.mark.parametrize(
    ("x", "status", "pattern"),
    [
        (None, 1, 'input "x" is missing'),
        (described(X, data=None), 1, 'input "x" has no data'),
        (described(X, shape=None), 2, "has no shape"),
        (described(X, device=2), 2, "device of type 2"),
        (described(X, ndim=33), 2, "rank 33"),
        (described(X, lanes=4), 2, "code 2, 32 bits, 4 lanes"),
        (described(X, byte_offset=17), 2, "not aligned to 4"),
        (described(X, shape=words([-1, 6])), 2, "size -1 on axis 0"),
        (described(X, shape=words([2**62, 6])), 2, "too many elements"),
        (X.astype(float), 2, "has dtype float64, but the model takes float32"),
        (X[0], 2, "has rank 1"),
        (X[:, :5], 2, "has size 5 on axis 1"),
        (X[:4], 2, 'output "y" has size 5 on axis 0, but the result has 4'),
    ],
)
def test_bad_inputs_are_refused(layer, x, status, pattern):
    y = np.zeros_like(X)
    refused(status, pattern, layer, x, PICKS, y, y[:2].copy())
    assert not y.any()


def test_bad_outputs_and_workspaces_are_refused(layer):
    y, picked = layer(X, PICKS, OUT, OUT)
    refused(1, 'output "y" is missing', layer, X, PICKS, None, picked)
    refused(2, "has dtype int32, but the result has float32", layer, X, PICKS, y.view("i4"), picked)
    refused(2, "repeats elements", layer, X, PICKS, np.broadcast_to(y[0], y.shape), picked)
    refused(2, "give room for 0", layer.shapes, X, PICKS, DLTensor(), OUT)
    executor, workspace = layer.plan(X, PICKS, y.T.copy().T, picked)
    refused(Status.WORKSPACE_TOO_SMALL, "but the plan needs", layer.run, executor, workspace[1:])
    refused(1, "the executor is missing", layer.run, None, workspace)
    refused(2, "from 0 to 256", layer.call, "SetThreads", -1)


def test_a_stream_keeps_its_first_failure_and_goes_on(layer):
    stream, outputs = layer.stream(), [layer(X * 0, PICKS, OUT, OUT) for _ in range(2)]
    far = PICKS + 9
    plans = [layer.plan(X, picks, *each) for picks, each in zip((far, PICKS), outputs, strict=True)]
    for executor, workspace in plans:
        layer.run(executor, workspace, stream)
        layer.call("DestroyExecutor", executor)
    refused(Status.RUNTIME_FAULT, "gather", layer.call, "SynchronizeStream", stream)
    assert_allclose(outputs[1][1], (X @ W)[PICKS], atol=1e-5)
    layer.call("DestroyStream", stream)


def test_threads_share_an_export_and_keep_their_own_errors(layer):
    x = noise(3000, 6)
    expected = layer(x, PICKS, OUT, OUT)[0]

    def work(number):
        refused(
            2, f"rank {40 + number}", layer.shapes, described(x, ndim=40 + number), PICKS, OUT, OUT
        )
        return np.array_equal(layer(x, PICKS, OUT, OUT)[0], expected)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(300)))


def test_only_its_own_weights_load(layer, tmp_path):
    other = Export(tmp_path, saved(tmp_path, _LAYER, w=W + 1), "Other")
    refused(1, "the weights are not loaded", other, X, PICKS, OUT, OUT)
    whole = other.weights.read_bytes()
    damaged = {
        "weights of another export": layer.weights.read_bytes(),
        "is cut short": whole[:-1],
        "checksum": whole[:64] + whole[72:80] + whole[64:72] + whole[80:],
        "not a file of exported weights": b"",
    }
    for pattern, data in damaged.items():
        (tmp_path / "bad").write_bytes(data)
        refused(2, pattern, other.call, "LoadWeights", bytes(tmp_path / "bad"))
    refused(2, "nowhere cannot be opened", other.call, "LoadWeights", b"nowhere")
    y, picked = other.loaded().loaded()(X, PICKS, OUT, OUT)
    assert_allclose(y, X @ (W + 1), atol=1e-5)
    executor, workspace = other.plan(X, PICKS, y, picked)
    refused(2, "another export's", layer.run, executor, workspace)
    other.call("Unload")
    refused(1, "the weights are not loaded", other.run, executor, workspace)


def test_sizes_that_only_a_run_knows_and_random_numbers(tmp_path):
    graph = """(float[n] x) => (int64[1,m] places, float[n] noise) {
        places = NonZero(x)
        noise = RandomNormalLike(x)
    }"""
    net, x = Export(tmp_path, saved(tmp_path, graph)).loaded(), np.float32([0, 3, 0, 4])
    assert [each.sizes for each in net.shapes(x, OUT, OUT)] == [(1, -1), (4,)]
    refused(2, "must be NULL", net.plan, x, x, x)
    executor, workspace = net.plan(x, None, drawn := np.zeros_like(x))
    refused(2, "has not run", net.call, "GetOutput", executor, 0, found := DLTensor())
    draws = set()
    for expected in ([1, 3], [0, 1, 3]):
        net.run(executor, workspace)
        net.call("GetOutput", executor, 0, found)
        elements = ctypes.cast(found.data, ctypes.POINTER(ctypes.c_int64))[: found.sizes[1]]
        assert (found.dtype, elements) == (np.int64, expected)
        x[0] = 1
        draws.add(drawn.tobytes())
    assert len(draws) == 2


def test_a_forked_child_runs_on_threads_of_its_own(layer):
    expected = layer(x := noise(30000, 6), PICKS, OUT, OUT)[0]
    if (child := os.fork()) == 0:
        os._exit(not np.array_equal(layer(x, PICKS, OUT, OUT)[0], expected))
    assert os.waitpid(child, 0)[1] == 0


def test_a_loop(tmp_path):
    graph = """(int64 trips, float[3] x) => (float[3] y) {
        y = Loop<body = step (int64 i, bool on, float[3] h) => (bool go, float[3] z) {
            go = Identity(on)
            z = Add(h, h)
        }>(trips, , x)
    }"""
    net = Export(tmp_path, saved(tmp_path, graph)).loaded()
    assert net(np.array(5), np.float32([1, 2, 3]), OUT)[0].tolist() == [32, 64, 96]


def test_a_variant_refuses_the_calls_of_another(tmp_path):
    graph = """(float[] x, int64[1] axis) => (float[] y) {
        shifted = Add(axis, one)
        sums = ReduceSum<keepdims=0>(x, shifted)
        y = Mul(sums, w)
    }"""
    path = saved(tmp_path, graph, one=np.int64([1]), w=np.float32(2))
    np.save(tmp_path / "axis.npy", axis := np.int64([0]))
    net = Export(tmp_path, path, shapes=["x=2x2"], inputs=[f"axis={tmp_path}/axis.npy"]).loaded()
    (y,) = net(X, axis, OUT)
    assert_allclose(y, 2 * X.sum(1), atol=1e-5)
    refused(2, 'input "x" has rank 1', net, X[0], axis, OUT)
    executor, workspace = net.plan(X, axis, untouched := np.zeros_like(y))
    axis[0] = -1
    refused(2, "need another variant of the model: they change", net.run, executor, workspace)
    assert not untouched.any()


def test_a_pack_is_exported_as_its_model(tmp_path):
    compile_(path=saved(tmp_path, _LAYER, w=W), output=tmp_path / "pack")
    net = Export(tmp_path, tmp_path / "pack").loaded()
    assert_allclose(net(X, PICKS, OUT, OUT)[0], X @ W, atol=1e-5)


def test_names_from_a_model_never_become_code(tmp_path):
    model = onnx_model("(float[n] a, float[n] b) => (float[n] c) { c = Add(a, b) }")
    names = ["*/ int main; /*\n#error @NAME@", "*/ int main; /*\n#error @NAME@\\", "int"]
    for value, name in zip([*model.graph.input, *model.graph.output], names, strict=True):
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, "*/ é"
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Add", names[:2], names[2:]))
    onnx.save(model, tmp_path / "model.onnx")
    net = Export(tmp_path, tmp_path / "model.onnx")
    for compiler in (exported.C99, exported.CPP):
        subprocess.run([*compiler, *exported.STRICT, "-fsyntax-only", net.header], check=True)
    assert net(X[0], X[0], OUT)[0].tolist() == (2 * X[0]).tolist()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"name": "a-b"}, "must be a letter"),
        ({"name": "class"}, "already has a use"),
        ({"name": "free"}, "C library"),
        ({"target": "z80"}, "the target must be"),
        ({"operator": "nope"}, "there is no operator nope"),
        ({"operator": "conv"}, "needs an example: --shape x=… and --shape w=…"),
        ({"operator": "max_pool", "shapes": ["x=1x1x9"]}, "window is missing"),
        ({"operator": "max_pool", "shapes": ["x=1x1x9"], "attributes": ["k=2"]}, "no attribute k"),
        ({"shapes": ["a=2x2"]}, "takes its shapes and attributes when it is called"),
        ({"dtypes": ["int8"]}, "mv takes float16"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, options, pattern):
    with pytest.raises(Error, match=pattern):
        export(folder=tmp_path, **{"operator": "mv"} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("graph", "pattern"),
    [
        ("(float[] x) => (float[] y) { y = Relu(x) }", "choose a variant with --input"),
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "sequence"),
        ("(float[2] x) => (int4[2] y) { y = Cast<to=22>(x) }", "under 8 bits"),
    ],
)
def test_models_that_c_cannot_call(tmp_path, graph, pattern):
    with pytest.raises(Error, match=pattern):
        export(folder=tmp_path, path=saved(tmp_path, graph))


def test_the_weights_file_is_version_1(layer):
    data = layer.weights.read_bytes()
    assert data[:16] == b"opweldw\x01" + (len(data) - 64).to_bytes(8, "little")
