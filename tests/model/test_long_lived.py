"""A model in a long-lived process: threads, forks, pickles, quotas, Ctrl-C and memory."""

import ctypes
import gc
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx
import psutil
import pytest

import opweld
from opweld import Error, Status, extend, ops, opset
from opweld.backend.library import Library
from opweld.backend.linker import link
from opweld.backend.target import host
from opweld.dsl.routine import units_of
from opweld.model import loader
from opweld.runtime import process
from opweld.runtime.native.cores import least_quota, move_off, physical_cores
from tests.support import ROOT
from tests.support.harness import load_text, module_of, onnx_model
from tests.support.processes import Child
from tests.support.systems import (
    IS_QEMU,
    IS_WINDOWS,
    IS_WINE,
    needs_fork,
    not_on_windows,
    not_under_qemu,
    only_on_linux,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

W = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
X = np.random.default_rng(1).standard_normal((900, 64), np.float32)
LAYERS = "(float[n,64] x) => (float[n,64] y) { h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w) }"
UNRANKED = "(float[] x) => (float[] y) { y = Mul(x, w) }"
LOOP = """(int64 trips, float[n,64] x) => (float[n,64] y) {
    y = Loop<body = step (int64 i, bool on, float[n,64] h) => (bool go, float[n,64] t) {
        go = Identity(on) m = MatMul(h, w) t = Tanh(m)
    }>(trips, , x)
}"""
FOREVER = 2**62


@pytest.fixture(scope="module")
def model():
    return opweld.load(onnx_model(LAYERS, w=W).SerializeToString(), threads=2)


@pytest.fixture(scope="module")
def loop():
    return load_text(LOOP, w=W)


@contextmanager
def meanwhile(function):
    """Another thread calls it over and over."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            function()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()


@contextmanager
def signals(handler, delay, interval):
    """The system's timer needs no thread and no GIL. Windows has a thread for Ctrl-C instead."""
    number, done = getattr(signal, "SIGALRM", signal.SIGINT), threading.Event()

    def press():
        for seconds in itertools.chain([delay], itertools.repeat(interval)):
            if done.wait(seconds):
                return
            signal.raise_signal(number)

    usual, console = signal.signal(number, handler), threading.Timer(0, press)
    try:
        console.start() if IS_WINDOWS else signal.setitimer(signal.ITIMER_REAL, delay, interval)
        yield
    finally:
        done.set()
        console.join() if IS_WINDOWS else signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, usual)


@contextmanager
def ctrl_c_after(seconds):
    """It repeats, as a user would: Python drops what a finaliser or a collector callback raises."""
    with pytest.raises(KeyboardInterrupt), signals(signal.default_int_handler, seconds, 2):
        yield


def thread_total():
    return psutil.Process().num_threads() - IS_QEMU  # which has one of its own


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root = ROOT
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=root)


def test_eight_threads_make_mixed_calls_with_the_same_bits_and_flat_memory(model, loop, exhaustive):
    def refused(n):
        with pytest.raises(Error, match="out of range") as caught:
            gather.run({"x": X[:n], "i": [n]})
        return np.array(str(caught.value))

    def streamed(n):
        with opweld.Stream() as stream:
            return model.plan({"x": X[:n]}).run(stream=stream)["y"]

    unranked = load_text(UNRANKED, w=np.float32(2))
    nonzero = load_text("(float[n,64] x) => (int64[2,m] y) { r = Relu(x) y = NonZero(r) }")
    gather = load_text("(float[n,64] x, int64[1] i) => (float[1,64] y) { y = Gather(x, i) }")
    kinds = [
        lambda n: model.run({"x": X[:n]})["y"],
        lambda n: model.run({"x": X[::-1][:n]})["y"],
        lambda n: loop.run({"trips": 3, "x": X[:n]})["y"],
        lambda n: unranked.run({"x": X[:n].reshape([-1, 2, 2][: 1 + n % 3])})["y"],
        lambda n: nonzero.run({"x": X[:n]})["y"],
        lambda n: ops.mv(X[:n], W[0]),
        refused,
        streamed,
    ]
    calls = [(kind, n) for kind in kinds for n in (1, 7, 32, 65, 300, 900)]
    alone = {call: call[0](call[1]).tobytes() for call in calls}
    random, sizes = np.random.default_rng(0), []
    with ThreadPoolExecutor(8) as callers:
        for _ in range(10):
            chosen = [
                calls[i] for i in random.integers(len(calls), size=1000 if exhaustive else 200)
            ]
            assert all(callers.map(lambda call: call[0](call[1]).tobytes() == alone[call], chosen))
            gc.collect(0)
            sizes.append(psutil.Process().memory_info().rss)
    if IS_QEMU:
        pytest.skip("qemu itself keeps 250 kB for each thread that has ended")
    assert sizes[-1] - sizes[4] < 20e6, sizes  # a leak of outputs or workspaces is five times that


def test_a_new_variant_holds_up_no_call_of_another(monkeypatch):
    unranked, compiled = load_text(UNRANKED, w=np.float32(3)), loader.compiled
    unranked.run({"x": [1]})

    def while_compiling(*arguments):
        results.append(pool.submit(unranked.run, {"x": [2]}).result(60)["y"].tolist())
        return compiled(*arguments)

    results, pool = [], ThreadPoolExecutor(1)
    monkeypatch.setattr(loader, "compiled", while_compiling)
    assert (unranked.run({"x": [[1]]})["y"].tolist(), results) == ([[3]], [[6]])


def test_forking_while_another_thread_runs(model):
    executor, before = model.plan({"x": X}), model.run({"x": X})["y"]

    def in_child():
        results = executor.run()["y"], model.run({"x": X})["y"]
        return all(np.array_equal(y, before) for y in results), thread_total()

    with meanwhile(executor.run):
        results = {Child(in_child).result() for _ in range(10)}
    assert results == {(True, min(2, process.current().usable_cores()))}


_FORK_WHILE_COMPILING = """
import sys, threading, time, numpy as np, opweld
from tests.support.processes import Child
load, paths = opweld.load, sys.argv[1:]

def use(path, rank):
    return float(load(path).run({"x": np.ones([1] * rank, "f4")})["y"].sum())

other = threading.Thread(target=lambda: [use(paths[0], rank) for rank in range(1, 5)])
other.start()
children = []
while other.is_alive() and len(children) < 4:
    time.sleep(0.05)
    children.append(Child(use, paths[1], len(children)))
print({child.result() for child in children})
"""


@needs_fork
def test_forking_while_another_thread_imports_the_compiler_and_compiles(tmp_path):
    for factor in (5, 7):
        onnx.save(onnx_model(UNRANKED, w=np.float32(factor)), tmp_path / f"{factor}.onnx")
    done = python(_FORK_WHILE_COMPILING, tmp_path / "5.onnx", tmp_path / "7.onnx")
    assert done.stdout == "{7.0}\n", done.stderr


@only_on_linux("affinity calls")
def test_no_more_workers_start_than_there_are_cores(model):
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        crowded = opweld.load(onnx_model(LAYERS, w=W).SerializeToString(), threads=8)
        return crowded.run({"x": X})["y"].tobytes(), thread_total()

    assert Child(on_one_core).result() == (model.run({"x": X})["y"].tobytes(), 1)


def test_forked_children_draw_their_own_random_numbers():
    noise = load_text("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }")
    children = [Child(lambda: noise.run({"x": X[0, :4]})["y"].tobytes()) for _ in range(3)]
    assert len({child.result() for child in children}) == 3


@opweld.rule(lambda x: opset.tanh(x))
def no_tanh(x):
    return -x


def test_a_model_is_pickled_with_its_options(model, tmp_path):
    module = module_of(lambda x: opset.tanh(opset.matmul(x, opset.constant(value=W))), "f32[n,64]")
    for original, name in (model, "x"), (opweld.load(module, 1, rules=[no_tanh]), "x0"):
        module.body.first.attributes["value"] = -W  # too late to matter
        twin = pickle.loads(pickle.dumps(original))
        assert (twin.inputs, twin.threads) == (original.inputs, original.threads)
        np.testing.assert_equal(twin.run({name: X}), original.run({name: X}))
    local = opweld.rule(lambda x: opset.tanh(x))(lambda x: x)
    with pytest.raises(Error, match="cannot be pickled"):
        pickle.dumps(opweld.load(module, rules=[local]))


def test_a_pickle_is_the_same_model_whatever_has_become_of_its_files(tmp_path, compiles):
    def save(factor):
        (tmp_path / "w").unlink(missing_ok=True)
        model = onnx_model(LAYERS, w=W * factor)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(2**18), "ballast"))
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w")

    save(1)
    original = opweld.load(tmp_path / "m.onnx")
    data, expected = pickle.dumps(original), original.run({"x": X})
    compiles.clear()
    for change in (lambda: None), lambda: save(2), (tmp_path / "m.onnx").unlink:
        change()
        twin = pickle.loads(pickle.dumps(pickle.loads(data)))
        np.testing.assert_equal(twin.run({"x": X}), expected)
    assert not compiles
    with pytest.raises(Error, match=r"a pickle holds the model's files, but .* has been changed"):
        pickle.dumps(original)


def test_errors_cross_between_processes(model):
    with pytest.raises(Error) as caught:
        model.run({})
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (str(twin), twin.status) == (str(caught.value), Status.MISSING_ARGUMENT)


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a", {"a/cpu.max": "200000 100000", "other/cpu.max": "1 100000"}, 2),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 10, "cpu/cpu.cfs_period_us": 2}, 5),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": 6, "cpu/a/cpu.cfs_period_us": 1}, 6),
        ("4:cpuset:/b\n3:cpu:/a", {"cpu/b/cpu.cfs_quota_us": 6, "cpu/b/cpu.cfs_period_us": 1}, 64),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_the_thread_count_follows_the_cpu_quota(tmp_path, membership, files, count):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n", newline="")
    assert min(native(least_quota)(bytes(tmp_path / "self"), bytes(tmp_path)), 64) == count


def native(routine):
    library = Library(
        link([unit.compile() for unit in units_of([routine], host())], [routine.name])
    )
    return lambda *arguments: ctypes.CFUNCTYPE(ctypes.c_int64)(library[routine.name])(*arguments)


@only_on_linux("affinity calls")
@pytest.mark.parametrize("count", [1, 2])
def test_a_worker_that_moves_off_a_core_keeps_its_affinity(count):
    allowed = set(sorted(os.sched_getaffinity(0))[:count])

    def after_moving():
        os.sched_setaffinity(0, allowed)
        move = native(move_off)
        for cpu in (-1, *allowed, *allowed):
            move(ctypes.c_int64(cpu))
        return os.sched_getaffinity(0)

    assert Child(after_moving).result() == allowed


def test_siblings_count_as_one_core(tmp_path):
    for cpu, siblings in {0: "0,64", 64: "0,64", 9: "9-10", 10: "9-10", 1000: "1000"}.items():
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    count = native(physical_cores)
    for allowed, cores in {(0, 64): 1, (64, 10): 2, (0, 9, 10, 1000): 3, (0, 1): 0}.items():
        mask = sum(1 << cpu for cpu in allowed).to_bytes(128, "little")
        assert count(bytes(tmp_path), mask) == cores


@pytest.mark.parametrize("way", ["run", "workspace", "synchronize", "block"])
def test_ctrl_c_ends_an_endless_loop(loop, way):
    feeds, stream = {"trips": np.array(FOREVER), "x": X[:4]}, opweld.Stream()
    before, executor = loop.run(feeds | {"trips": 100}), loop.plan(feeds)
    with ctrl_c_after(0.1):
        if way == "block":
            with stream:
                executor.run(stream=stream)
                time.sleep(60)
        workspace = bytearray(executor.workspace_size) if way == "workspace" else None
        executor.run(workspace, stream if way == "synchronize" else None)
        stream.synchronize()
    if way == "synchronize":
        with pytest.raises(Error, match="the run was interrupted"):
            stream.synchronize()
    feeds["trips"][()] = 100
    with stream:
        executor.run(stream=stream)
    np.testing.assert_equal(executor.outputs, before)
    np.testing.assert_equal(executor.run(), before)


@not_on_windows("timer of CPU time")
def test_a_handler_that_raises_nothing_lets_a_loop_go_on(loop):
    def handler(*_):
        results.append(loop.run({"trips": 1, "x": X[:1]}))
        if len(results) == 3:
            raise TimeoutError

    results, usual = [], signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.06, 0.06)
    try:
        with pytest.raises(TimeoutError):
            loop.run({"trips": FOREVER, "x": X})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    assert len(results) == 3


def test_ctrl_c_is_not_lost_on_the_way_into_a_python_operation():
    @extend.python_operation(lambda x: x)
    def same(x):
        return x.type

    def network(x):
        return same(opset.reduce_sum(opset.matmul(x, x), axes=(0, 1)))

    slow, x = opweld.load(module_of(network, "f32[n,n]")), np.ones((1024, 1024), np.float32)
    with ctrl_c_after(0.05):
        for _ in range(200):
            assert slow.run({"x0": x}).popitem()[1] == 2**30


def test_ctrl_c_while_queueing_loses_no_order():
    stream, total = opweld.Stream(), np.zeros(1, np.int64)
    executor = ops.add.plan(total, 1, out=total)
    for round in range(30):
        with ctrl_c_after(0.02 + round / 10_000):
            while True:
                executor.run(stream=stream)
        stream.synchronize()
        assert total[0] == stream._last_ticket


def test_ctrl_c_during_a_compile_leaves_all_as_it_was(exhaustive):
    def source(width):
        graph = LAYERS.replace("64", str(width))
        return onnx_model(graph, w=np.eye(width, dtype=np.float32)).SerializeToString()

    settings, widths = (gc.isenabled(), sys.getswitchinterval()), iter(range(65, 10**4))
    for delay in np.random.default_rng(0).uniform(0.01, 0.2, 40 if exhaustive else 6):
        with ctrl_c_after(delay):
            for width in widths:
                opweld.load(source(width))
        assert (gc.isenabled(), sys.getswitchinterval()) == settings
        with ThreadPoolExecutor(1) as other:  # which would wait for any lock that was left held
            y = (
                other.submit(opweld.load, source(width))
                .result(100)
                .run({"x": np.ones((1, width), "f4")})
            )
        np.testing.assert_allclose(y["y"], np.tanh(1), rtol=1e-6)


_CTRL_C_WHILE_IMPORTING = """
import signal, sys, numpy as np, opweld

def press(event, arguments):  # in the middle of protobuf's imports
    if event == "import" and arguments[0].endswith("descriptor_pool") and not pressed:
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)

pressed = []
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press)
try:
    opweld.load(sys.argv[1])
except KeyboardInterrupt:
    print(opweld.load(sys.argv[1]).run({"x": [1]})["y"])
"""


def test_ctrl_c_while_the_compiler_is_imported_breaks_nothing(tmp_path):
    onnx.save(onnx_model(UNRANKED, w=np.float32(11)), tmp_path / "m.onnx")
    done = python(_CTRL_C_WHILE_IMPORTING, tmp_path / "m.onnx")
    assert done.stdout == "[11.]\n", done.stderr


_EXIT_WHILE_BUSY = """
import sys, threading, time, numpy as np, opweld
model, x = opweld.load(sys.argv[1], 2), np.ones((900, 64), "f4")
for trips in (1, 2**62):
    def serve(trips=trips):
        while True:
            model.run({"trips": trips, "x": x})
    threading.Thread(target=serve, daemon=True).start()
stream, out = opweld.Stream(), np.memmap(sys.argv[2], "f4", "w+", shape=x.shape)
executor = model.plan({"trips": 500, "x": x})
executor.run(stream=stream)
executor.rebind(outputs={"y": out})
executor.run(stream=stream)
"""


def test_exit_finishes_queued_work_and_abandons_daemon_threads(loop, tmp_path):
    onnx.save(onnx_model(LOOP, w=W), tmp_path / "m.onnx")
    done = python(_EXIT_WHILE_BUSY, tmp_path / "m.onnx", tmp_path / "y")
    assert (done.returncode, done.stderr) == (0, "")
    expected = loop.run({"trips": 500, "x": np.ones_like(X)})["y"]
    assert (tmp_path / "y").read_bytes() == expected.tobytes()


_LOAD_AND_DROP = """
import gc, json, sys, weakref, numpy as np, opweld, psutil

resident = lambda: psutil.Process().memory_info().rss
gc.disable()
x, sizes = np.ones((int(sys.argv[2]), 2048), "f4"), []
for _ in range(4):  # compiled, and then from the cache
    model = opweld.load(sys.argv[1])
    model.run({"x": x})
    code, held = weakref.ref(model._program._library), resident()
    del model
    assert code() is None
    sizes.append((held, resident()))
print(json.dumps(sizes))
"""


@pytest.mark.parametrize(
    ("graph", "rows", "kept"),
    [
        pytest.param(LAYERS, 2048, 2, id="direct", marks=not_under_qemu("its products time out")),
        pytest.param(UNRANKED, 1, 1, id="variants"),
    ],
)
def test_a_dropped_model_gives_its_memory_back_at_once(tmp_path, monkeypatch, graph, rows, kept):
    """Its weights and workspace, though malloc gives nothing back, as with a heap full of holes."""
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "0")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**40))
    w = np.ones((2048, 2048), np.float32)
    onnx.save(onnx_model(graph.replace("64", "2048"), w=w), tmp_path / "m.onnx")
    done = python(_LOAD_AND_DROP, tmp_path / "m.onnx", rows)
    assert done.returncode == 0, done.stderr
    held, left = np.transpose(json.loads(done.stdout))
    assert min(held - left) > 0.9 * kept * w.nbytes
    assert left[-1] - left[1] < 0.5 * w.nbytes


_LOOPBACK_ONLY = """
import sys

def refuse_others(event, arguments):
    address = arguments[1] if event in ("socket.bind", "socket.connect") else None
    if isinstance(address, tuple) and address[0] != "127.0.0.1":
        with open("refused", "a") as file:
            print(event, address, file=file)
        raise OSError("this test keeps to the loopback interface")

sys.addaudithook(refuse_others)
"""


@pytest.mark.skipif(IS_WINE, reason="Dask cannot calibrate its clock under Wine")
def test_the_dask_example_agrees_with_one_process(model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(_LOOPBACK_ONLY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    onnx.save(onnx_model(LAYERS, w=W), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    example = ROOT / "examples/dask_batches.py"
    command = [sys.executable, example, "m.onnx", "x.npy", "y.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    assert not (refused := tmp_path / "refused").exists(), refused.read_text()
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["y"], model.run({"x": X})["y"], atol=1e-6
    )
