"""The CUDA back end with no GPU: in Triton's interpreter, and compiled for a stand-in driver."""

import contextlib
import itertools
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opweld import Error, Status, ops
from opweld.kernels.core.declaration import Device
from opweld.ops import operands
from opweld.ops.catalogue import CATALOGUE
from tests.support import ROOT

if sys.platform != "linux":
    pytest.skip("Triton is built only for Linux", allow_module_level=True)

import triton

SIMULATED = {"TRITON_INTERPRET": "1", "OPWELD_SIMULATE_CUDA": "1"}
# The interpreter takes milliseconds for each step of a loop.
SLOW = ["long_sums", "close_points", "finite_difference"]
ON_CUDA = {name: spec for name, spec in CATALOGUE.items() if spec.variants_on(Device.CUDA)}


def python(*arguments, **environment):
    """Triton decides whether to interpret when it is imported, so that takes a new process."""
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    return done.returncode, done.stdout + done.stderr


def test_the_cases_pass_in_the_interpreter(exhaustive):
    chosen = [] if exhaustive else ["-k", " and ".join(f"not {name}" for name in SLOW)]
    fewer = {} if exhaustive else {"OPWELD_EXAMPLES": "3"}
    status, output = python(
        "-m", "pytest", "tests/kernels/cuda_cases.py", *chosen, **SIMULATED, **fewer
    )
    assert status == 0, output


class Driver:
    """Takes the place of Triton's CUDA driver and of `torch.cuda`, and notes what they are asked.

    Everything above it is real, down to `triton.compile` and the cubin.
    """

    numbers = itertools.count()  # Triton keeps each device's loaded kernels apart

    def __init__(self):
        self.number = next(self.numbers)
        self.capability, self.stream, self.is_guarded = 80, "current", False
        self.cubins, self.launches, self.kept, self.utils = [], [], [], self

    def get_current_device(self):
        assert self.is_guarded
        return self.number

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_stream(self, device):
        return self.stream

    def get_device_properties(self, device):
        return {"max_shared_mem": 99 * 1024}  # the least of any GPU from sm_80 on

    def load_binary(self, name, cubin, shared, device):
        self.cubins.append(cubin)
        return "module", len(self.cubins), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        assert not metadata.global_scratch_size, "Triton would allocate at each launch"
        return lambda x, y, z, stream, *_: self.launches.append((metadata, stream))

    @contextlib.contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def ptx(self, executor):
        """Of each kernel that a run launches."""
        self.launches.clear()
        executor.run()
        cache = triton.runtime.cache.get_cache_manager
        paths = [cache(each.hash).get_file(f"{each.name}.ptx") for each, _ in self.launches]
        return [Path(path).read_text() for path in paths]


class Stream(SimpleNamespace):
    pass


@pytest.fixture
def driver(monkeypatch, tmp_path_factory):
    driver = Driver()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "device", lambda _: driver.setting("is_guarded", True))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: driver.setting("stream", stream))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, _: driver.kept.append(x))
    monkeypatch.setattr(operands, "device_of", lambda _: operands.SIMULATED)
    for name in ON_CUDA:
        monkeypatch.setattr(getattr(ops, name), "_plans", {})
    return driver


def planned(name, dtype, *, side=256, p=2, **options):
    a = torch.empty(2, side, side, dtype=getattr(torch, dtype))
    arguments = {
        "mv": (a[0].T, a[0, 0]),
        "bias_add_grad": (a,),
        "matmul": (a, a),
        "cdist": (a, a, p),
        "cdist_backward": (a, a, a, p, a),
    }
    return getattr(ops, name).plan(*arguments[name], **options)


def variants(name, exhaustive):
    """Each dtype and each norm: with one another only if `exhaustive`."""
    dtypes = [each.output.dtype.full_name for each in ON_CUDA[name].variants_on(Device.CUDA)]
    norms = [math.inf, 1, 2, 2.5, 0] if "cdist" in name else [2]
    if exhaustive:
        return itertools.product(dtypes, norms)
    pairs = zip(itertools.cycle(dtypes), itertools.cycle(norms))
    return itertools.islice(pairs, max(len(dtypes), len(norms)))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ON_CUDA)
def test_every_kernel_compiles_to_a_cubin(name, capability, driver, exhaustive):
    driver.capability = capability
    executors = [planned(name, dtype, p=p) for dtype, p in variants(name, exhaustive)]
    executors.append(planned(name, "float32", side=1))  # Triton makes a constant of each 1
    assert len(driver.cubins) >= len(executors) - 1
    assert all(cubin.startswith(b"\x7fELF") for cubin in driver.cubins)
    for executor in executors:
        texts = driver.ptx(executor)
        assert texts
        for ptx in texts:
            assert f".target sm_{capability}" in ptx
            assert not re.search(r"\s(atom|red)\.", ptx), "an atomic sum has no fixed order"
            assert not re.search(r"\.tf32|\.ftz\.f32", ptx), "precision is lost unasked"


@pytest.mark.parametrize("capability", [80, 90])
def test_tf32_is_used_on_request(capability, driver):
    driver.capability = capability
    (ptx,) = driver.ptx(planned("matmul", "float32", math="allow_fp32_down_precision"))
    assert re.search(r"mma\S*\.tf32", ptx)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.calls.append(function)
        return function(*arguments, **options or {})


def test_a_run_only_launches_on_its_stream(driver):
    executor, stream = planned("bias_add_grad", "float32"), Stream(device=torch.device("cpu"))
    workspace, loaded = torch.empty(executor.workspace_size, dtype=torch.uint8), len(driver.cubins)
    assert not driver.launches
    with Recorder() as recorder:
        executor.run(workspace, stream)
        executor.run(workspace)
    assert [each for _, each in driver.launches] == [stream, stream, "current", "current"]
    assert (set(recorder.calls) - {torch.ops.aten.detach.default}, len(driver.cubins)) == (
        set(),
        loaded,
    )
    assert list(map(id, driver.kept[1:])) == [id(executor.out), id(workspace)]
    with pytest.raises(Error, match="the stream is on cuda:1"):
        executor.run(workspace, Stream(device=torch.device("cuda:1")))


def test_a_lazy_conjugate_is_kept_for_a_stream_without_a_copy(driver):
    a = torch.empty(1, 1, dtype=torch.complex64)
    ops.mv.plan(a.conj(), a[0]).run(None, Stream(device=a.device))
    assert (driver.kept[0].data_ptr(), driver.kept[0].is_conj()) == (a.data_ptr(), False)


def test_simulating_needs_the_interpreter(driver, monkeypatch):
    monkeypatch.setattr(operands, "SIMULATES_CUDA", True)
    with pytest.raises(Error, match="needs TRITON_INTERPRET=1"):
        planned("mv", "float32")


def test_a_kernel_that_assumes_alignment_gets_no_other_tensor(driver):
    memory = torch.empty(16 * 32 + 1)
    executor = ops.bias_add_grad.plan(memory[:-1].view(16, 32))
    assert "ld.global.v" in driver.ptx(executor)[0]
    executor.rebind(memory[1:].view(16, 32))
    assert "ld.global.v" not in driver.ptx(executor)[0]


def test_a_failure_of_the_driver_is_an_error(driver):
    driver.get_current_device = lambda: int("no driver")
    with pytest.raises(Error, match=r"Triton failed.*no driver") as raised:
        planned("mv", "float32")
    assert raised.value.status is Status.RUNTIME_FAULT


def test_only_cuda_tensors_need_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import numpy, torch; from opweld import ops;"
        "print(ops.bias_add_grad(numpy.ones((2, 1))), flush=True);"
        "ops.bias_add_grad(torch.ones(2, 1))"
    )
    _, output = python("-c", program, **SIMULATED)
    assert output.startswith("[2.]")
    assert "bias_add_grad: CUDA tensors need Triton" in output and "'.[triton]'" in output
