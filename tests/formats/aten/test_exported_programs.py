"""`.pt2` files take the inputs that PyTorch's own module takes, and refuse the others."""

import math
import zipfile
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import opweld
from opweld.formats.aten import guards
from opweld.ir import Block
from opweld.opset.folding import FoldingBuilder

ROWS = {0: Dim.AUTO}
Case = namedtuple("Case", "path model")


@pytest.fixture
def export(tmp_path):
    def exported(forward, *examples, shapes=None, **options):
        net, path = type("Net", (torch.nn.Module,), {"forward": forward})(), tmp_path / "m.pt2"
        program = torch.export.export(net, examples, dynamic_shapes=shapes, **options)
        torch.export.save(program, path)
        return Case(path, opweld.load(path))

    return exported


def ramp(*shape):
    return torch.arange(1.0, np.prod(shape) + 1).reshape(shape)


def result(model, **inputs):
    return torch.from_numpy(model.run(inputs)["output_0"])


def refuses(model, message, **inputs):
    with pytest.raises(opweld.Error, match=message):
        model.run(inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_guards_on_nested_inputs_and_constants(export, strict):
    def forward(self, pair, n):
        x, y = pair["x"], pair["y"][0]
        return x * n if x.shape[0] > y.shape[0] + n and x.shape[0] % 4 else -x

    example, shapes = {"x": ramp(7), "y": [ramp(3)]}, ({"x": ROWS, "y": [ROWS]}, None)
    model = export(forward, example, 2, shapes=shapes, strict=strict).model
    assert_close(result(model, pair_x=ramp(5), pair_y_0=ramp(2)), 2 * ramp(5))
    refuses(model, "exported only for.* > ", pair_x=ramp(5), pair_y_0=ramp(3))
    refuses(model, "exported only for.* % 4", pair_x=ramp(8), pair_y_0=ramp(3))
    refuses(model, '"n"', pair_x=ramp(5), pair_y_0=ramp(2), n=np.int64(3))


def test_guards_on_an_integer_input_and_on_floats(export):
    def forward(self, *args):
        x, n = args
        return x * n if x.shape[0] > n and x.shape[0] / 2 > 1.7 else x

    model = export(forward, ramp(7), 3, shapes=((ROWS, Dim.AUTO),)).model
    assert_close(result(model, args_0=ramp(4), args_1=np.int64(2)), 2 * ramp(4))
    refuses(model, "exported only for", args_0=ramp(4), args_1=np.int64(4))
    refuses(model, "1.7", args_0=ramp(3), args_1=np.int64(2))


@pytest.mark.parametrize(
    "guard",
    [
        "a % 4 != 0 and (a > b or not b)",
        "(a - 9) // -2 >= (b - 4) % 3",
        "max(a, b, 3) ** 2 <= min(9223372036854775807, 5 * abs(b - a))",
        "(a if a < b else b + 1) == 2",
        "math.trunc(1.5 * a) + round(b / 2) > math.ceil(a / 3) + 4",
    ],
)
def test_a_guard_means_what_it_does_in_python(guard):
    for a, b in np.ndindex(7, 7):
        with FoldingBuilder(Block()):
            ours = guards.holds(guard, {"a": a, "b": b})
        assert ours == bool(eval(guard, {"a": a, "b": b, "math": math}))


@pytest.mark.parametrize("guard", ["open('{}', 'w')", "L['x'].stride()[0] == 1", "1 +"])
def test_a_guard_that_is_not_understood_refuses_the_file_and_does_not_run(export, tmp_path, guard):
    path, _ = export(lambda self, x: x + 1, ramp(3))
    guard, changed = guard.format((tmp_path / "ran").as_posix()), tmp_path / "changed.pt2"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            text = f'"guards_code": ["{guard}"]'.encode()
            new.writestr(name, old.read(name).replace(b'"guards_code": []', text))
    with pytest.raises(opweld.Error, match="cannot check the guard"):
        opweld.load(changed)
    assert not (tmp_path / "ran").exists()


def test_derived_sizes_and_the_range_of_an_unused_input(export):
    n = Dim("n", min=3, max=20)
    shapes = ({0: 2 * n}, {0: 2 * n + 1}, {0: Dim("m", min=4)})
    examples = ramp(8), ramp(9), ramp(5)
    model = export(lambda self, x, y, z: x + y[1:], *examples, shapes=shapes).model
    assert_close(result(model, x=ramp(6), y=ramp(7), z=ramp(4)), 2 * ramp(6) + 1)
    refuses(model, '"x": the size 7 on axis 0 does not have', x=ramp(7), y=ramp(8), z=ramp(4))
    refuses(model, '"y": the size 9 on axis 0 does not have', x=ramp(6), y=ramp(9), z=ramp(4))
    refuses(model, "size 4 .* not from 6 to 40", x=ramp(4), y=ramp(5), z=ramp(4))
    refuses(model, '"z": the size 3 on axis 0 is under 4', x=ramp(6), y=ramp(7), z=ramp(3))


def test_checks_on_numbers_that_are_read_from_tensors(export):
    def forward(self, x, n):
        count, total = n.item(), x.sum().item()
        torch.sym_constrain_range(count, min=1, max=5)
        torch._check(count != 3)
        torch._check(total > 0.5)
        return x[:count] * total

    model = export(forward, ramp(7), torch.tensor(2)).model
    assert_close(result(model, x=ramp(7), n=np.int64(4)), 28 * ramp(4))
    for sign, n in ((1, 0), (1, 3), (1, 6), (-1, 2)):
        refuses(model, "assert", x=sign * ramp(7), n=np.int64(n))


def test_a_count_that_is_asserted_does_not_stretch(export):
    def forward(self, x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] == 3)
        return chosen + 1

    model = export(forward, ramp(4) - 1).model
    assert_close(result(model, x=ramp(4) - 1), ramp(3) + 1)
    refuses(model, "3", x=ramp(4) - 3)


def test_assertions_in_branches_and_loops_fail_only_when_reached(export):
    def forward(self, x):
        def checked(x):
            torch._assert_async(x.sum() > 3, "too {small}")
            return x + 1

        def trip(i, y):
            torch._assert_async(y.amax() < 100, "too large")
            return i + 1, y * 2

        torch.cond(x.sum() > 0, checked, lambda x: x - 1, (x,))  # its result is unused
        return torch.while_loop(lambda i, _: i < 3, trip, (torch.tensor(0), x))[1]

    model = export(forward, ramp(3)).model
    assert_close(result(model, x=ramp(3)), 8 * ramp(3))
    assert_close(result(model, x=-ramp(3)), -8 * ramp(3))
    refuses(model, "too .small", x=ramp(3) / 4)
    refuses(model, "too large", x=10 * ramp(3))


@pytest.mark.parametrize("suffix", [".opw", ".onnx"])
def test_written_models_keep_their_checks(export, suffix):
    def forward(self, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x * 2 if x.shape[0] % 4 else x

    path, _ = export(forward, ramp(6), shapes=(ROWS,))
    opweld.optimize(path, path.with_suffix(suffix))
    model = opweld.load(path.with_suffix(suffix))
    assert_close(result(model, x=ramp(5)), 2 * ramp(5))
    refuses(model, "exported only for|out of range", x=ramp(8))
    refuses(model, "must be positive|out of range", x=-ramp(5))


def assigning(x):
    y = x.clone()
    y[:2] = 0
    return y


@pytest.mark.parametrize("rows", [Dim.AUTO, Dim("rows")], ids=["automatic", "named"])
def test_slices_of_few_rows(export, rows):
    def forward(self, x):
        return torch.cat([x[-2:], x[:2] * 2, assigning(x)])

    model = export(forward, ramp(7, 3), shapes=({0: rows},)).model
    for count in (0, 1, 2, 9):
        assert_close(result(model, x=ramp(count, 3)), forward(None, ramp(count, 3)))
    assert "variants:  2 more" in model.report()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(0) + 1,
        lambda x: x[-2:] + ramp(2, 3),
        lambda x: F.interpolate(x.t()[None], x.shape[0], mode="linear", align_corners=True),
        lambda x: F.interpolate(x[None, None], scale_factor=1.3),
    ],
    ids=["squeeze", "broadcast", "corners", "scale"],
)
def test_one_row(export, function):
    model = export(lambda self, x: function(x), ramp(7, 3), shapes=(ROWS,)).model
    for count in (1, 4):
        assert_close(result(model, x=ramp(count, 3)), function(ramp(count, 3)))
    assert_close(
        torch.from_numpy(model.plan({"x": ramp(1, 3)}).run()["output_0"]), function(ramp(1, 3))
    )


@pytest.mark.parametrize(
    ("function", "count"),
    [(lambda x: x.amax(0), 0), (lambda x: F.pad(x.t(), (1, 1), "reflect"), 1)],
    ids=["amax", "reflect"],
)
def test_sizes_that_an_operator_refuses(export, function, count):
    model = export(lambda self, x: function(x), ramp(7, 3), shapes=(ROWS,)).model
    assert_close(result(model, x=ramp(2, 3)), function(ramp(2, 3)))
    refuses(model, "assumes", x=ramp(count, 3))


def test_an_ordinary_model_takes_one_row_without_a_variant(export):
    def forward(self, x):
        return F.group_norm(x.transpose(1, 2).contiguous(), 2)[:, :, -1:].flatten(1)

    model = export(forward, ramp(2, 5, 4), shapes=({0: Dim("batch"), 1: Dim.AUTO},)).model
    assert_close(result(model, x=ramp(1, 3, 4)), forward(None, ramp(1, 3, 4)))
    assert "variants" not in model.report()
    assert "f64" not in str(opweld.read(export(forward, ramp(2, 5, 4)).path))
