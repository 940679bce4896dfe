"""Users' rules and operations, and `opweld check` finding the ones that are wrong."""

import re
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import opweld
from opweld import extend, opset
from opweld.ir import Invalid, Trait
from opweld.ir.context import PUBLIC, USERS_OWN
from opweld.opset.libm import round_even
from tests.support import ROOT
from tests.support.harness import module_of, onnx_model


def python(*arguments, status=0):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("own_rule", r"\[0.6931472 +inf\]\n\[6.931472e-01 1.000000e\+03\]"),
        ("own_kernel", r"(?s)\[ 0. 30.\].*1  add \+ soft_cap"),
        ("own_python", r"(?s)\[2.\].*calls Python, holding the GIL: 1 determinant"),
    ],
)
def test_example(name, expected):
    assert re.match(expected, python(ROOT / "examples" / f"{name}.py"))


def test_a_python_function_sees_strided_operands_and_its_failures_are_errors():
    def lookup(x, *, offset):
        if x.size == 2:
            return x[:1]
        return np.sort(x, axis=0) + offset + 1 // (x.size - 1) * 0

    @extend.python_operation(lookup)
    def ranked(x, *, offset: int):
        return x.type

    model = opweld.load(module_of(lambda x: -ranked(opset.swap_last(x), offset=5), "i32[n,m]"))
    with pytest.raises(opweld.Error, match="ranked failed: ZeroDivisionError") as caught:
        model.run({"x0": [[1]]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(opweld.Error, match=r"returned the shape \(1, 1\), not \(2, 1\)"):
        model.run({"x0": [[1, 2]]})
    assert model.run({"x0": [[2, 1], [3, 4]]})["out0"].tolist() == [[-6, -8], [-7, -9]]
    assert model.run({"x0": np.zeros((0, 3), np.int32)})["out0"].shape == (3, 0)


def test_an_operation_defined_anew_gets_new_code(tmp_path):
    for factor in (2, 3):

        @extend.primitive(np.copy, Trait.ELEMENTWISE)
        def scaled(x):
            return x.type

        extend.element_kernel(scaled)(lambda x, factor=factor: x * factor)
        if factor == 2:
            opweld.write(module_of(scaled, "f32[1]"), tmp_path / "m.opw")
        assert opweld.load(tmp_path / "m.opw").run({"x0": [1]})["out0"] == factor


def test_an_operation_without_code_is_refused_and_never_run_by_its_reference(tmp_path):
    @extend.primitive(np.cumsum)
    def running_sum(x):
        return x.type

    module = module_of(running_sum, "f32[n]")
    with pytest.raises(opweld.Error, match="running_sum: there is no kernel"):
        opweld.load(module)
    with pytest.raises(opweld.Error, match="running_sum: cannot be written as ONNX"):
        opweld.write(module, tmp_path / "m.onnx")


def test_built_in_operations_cannot_be_replaced():
    def relu(x):
        return x

    with pytest.raises(Invalid, match="relu is the name of a built-in operation"):
        extend.composite(relu)
    with pytest.raises(opweld.Error, match="rules must be a list"):
        opweld.load(module_of(opset.exp, "f32[n]"), rules=[relu])


def test_no_more_names_are_taken_from_users():
    taken = """abs add and assert attention average_pool batch_norm bias_add bias_add_grad
    broadcast_to cast cdist cdist_backward ceil concat constant conv conv_transpose cos div equal
    erf exp floor from_sizes gather gelu hard_sigmoid hard_swish if iota layer_norm less less_equal
    linear log log_softmax matmul max max_pool mean min mul mv name_size narrow neg not or pad
    padded_average_pool pow prelu read_size reduce_max reduce_min reduce_prod reduce_sum relu
    reshape rms_norm rotary sigmoid silu sin softmax sqrt sub tanh transpose true_indices where
    while"""
    assert sorted(PUBLIC) == taken.split()


def test_an_internal_operation_gives_way_to_a_users(tmp_path):
    path, feeds = tmp_path / "m.opw", {"x0": np.float32([0.25, 1.75])}
    opweld.write(module_of(round_even, "f32[2]"), path)

    def result():
        return next(iter(opweld.load(path).run(feeds).values())).tolist()

    assert result() == [0, 2]
    with mock.patch.dict(USERS_OWN):

        @extend.composite
        def round(x):
            return x + x

        assert result() == [0.5, 3.5]
        opweld.write(module_of(lambda x: round(round_even(x)), "f32[2]"), path)
        assert "opweld.round(" in path.read_text() and result() == [0, 4]


WRONG_RULE = """
import opweld
from opweld.opset import exp, tanh

@opweld.rule(lambda x: exp(-x))
def harmless(x):
    return 1 / exp(x)

@opweld.rule(lambda x: tanh(x))
def small_angle(x):
    return x
"""
WRONG_KERNEL = """
import numpy as np
from opweld import extend, ir

@extend.primitive(np.tanh, ir.Trait.ELEMENTWISE)
def my_tanh(x):
    return x.type

extend.element_kernel(my_tanh)(lambda x: x)
OPERATORS = {"Tanh": my_tanh}
"""


@pytest.mark.parametrize(
    ("source", "status", "verdict"),
    [
        ("", 0, "native code agrees with the reference"),
        (WRONG_RULE, 1, r'after rewrite #2 small_angle: tanh -> nothing, at node "t" in m.onnx'),
        (WRONG_KERNEL, 1, r'(?s)to differ is unpacked_matmul \+ my_tanh.*node "h"'),
    ],
)
def test_check_names_what_differs_first(tmp_path, source, status, verdict):
    graph = """(float[n,4] x) => (float[n,4] y) {
        m = Neg(x)  e = Exp(m)  h = MatMul(e, w)  t = Tanh(h)  k = MatMul(t, w)  y = Div(k, two)
    }"""
    onnx.save(
        onnx_model(graph, w=np.eye(4, dtype=np.float32), two=np.float32(2)), tmp_path / "m.onnx"
    )
    (tmp_path / "mine.py").write_text(source)
    command = ["-m", "opweld", "check", tmp_path / "m.onnx", "--rules", tmp_path / "mine.py"]
    assert re.search(verdict, python(*command, status=status))
