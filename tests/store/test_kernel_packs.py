"""Kernel declarations, the choice among them, manifests and packs."""

import json
import os
import shutil
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from typer.testing import CliRunner

from opweld import Error, Status, extend, ops, opset
from opweld.cli.commands import app
from opweld.dsl.values import val
from opweld.dtypes import f32
from opweld.kernels.core.formats import Format
from opweld.kernels.core.registry import Form, Takes, kernel
from opweld.ops import packs, planning, programs
from opweld.ops.catalogue import CATALOGUE
from opweld.store import kernel_pack
from tests.support import STORED
from tests.support.harness import Compiled

A, X = np.ones((3, 4), np.float32), np.ones(4, np.float32)


def kernels(*arguments):
    return CliRunner().invoke(app, ["kernels", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("built") / "pack"
    kernels("build", path, "--op", "bias_add_grad", "--op", "softmax", "--dtype", "float32")
    return path


@pytest.fixture
def pack(built, tmp_path, monkeypatch):
    """A copy of the pack, and a process that has loaded no operator."""
    monkeypatch.setattr(planning, "PROGRAMS", programs.Programs())
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OPWELD_KERNELS", str(shutil.copytree(built, tmp_path / "pack")))
    for name in CATALOGUE:
        getattr(ops, name)._plans.clear()
    return tmp_path / "pack"


def test_selection_in_models_follows_shapes_values_and_formats():
    @extend.primitive(lambda x, *, mode: x)
    def probe(x, *, mode: int):
        return x.type

    declared = {
        1: {},
        2: {"inputs": [Takes(shape=(-1, 7))]},
        3: {"values": {"mode": 9}},
        4: {"inputs": [Takes(Format.ND, (-1,) * 4)]},
        5: {"inputs": [Takes(Format.NHWC, (-1,) * 4)]},
    }
    for number, declaration in declared.items():
        kernel(probe, Form.POINT, **declaration)(lambda *_, mode, n=number: val(n, f32))

    def chosen(type, mode=0, before=lambda x: x):
        compiled = Compiled(lambda x: probe(before(x), mode=mode), type)
        return compiled(*compiled.inputs())[0].flat[0]

    def channels_last(x):
        return opset.transpose(opset.concat(x, x, axis=0), perm=(0, 3, 1, 2))

    assert [chosen("f32[2,6]"), chosen("f32[2,7]"), chosen("f32[2,6]", 9)] == [1, 2, 3]
    assert chosen("f32[2,3,4,5]") == 1  # whose strides are unknown, so the others need a copy
    assert chosen("f32[2,3,4,5]", before=lambda x: opset.concat(x, x, axis=0)) == 4
    assert chosen("f32[2,3,4,5]", before=channels_last) == 5


def test_bias_add_grad_is_agnostic_in_every_dtype():
    variants = json.loads(kernels("list", "bias_add_grad", "--json").output)["bias_add_grad"]
    dtypes = ["int32", "int64", "float16", "bfloat16", "float32", "float64"]
    port = {"format": "ND", "paramType": "required", "shape": [-2]}
    port |= {"format_match_mode": "FormatAgnostic"}
    assert variants == [
        {
            "device": device,
            "inputs": [{"name": "grad", "dtype": dtype, **port}],
            "outputs": [{"name": "out", "dtype": dtype, **port}],
            "attrs": [{"name": "data_format", "dtype": "string", "value": None}],
        }
        for device in ("cpu", "cuda")
        for dtype in dtypes
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "cdist float32[4,3] f32[5,3] --attr p=inf",
            ["p=inf) ->", "is inf, not 2.0", "less specific"],
        ),
        ("max_pool_indices float32[1,8,4,4]", ["with a conversion: x: format is ND, not NHWC"]),
        ("concat int8[2] int8[3] int8[4]", ["others*: int8", "first: dtype is int8, not bool"]),
        ("mv f16[2,3] f16[3] --device cuda", ["device is cuda, not cpu", "on cuda\n      chosen"]),
        ("layer_norm float64[2,3]", ["gain?: float64", "chosen"]),
    ],
)
def test_explain(arguments, expected):
    output = kernels("explain", *arguments.split()).output
    assert output.count("* (") == 1
    assert all(words in output for words in expected)


@pytest.mark.parametrize(
    "arguments",
    ["bias_add_grad float32[2,8]:PANELS", "mv float32[2,3,4] float32[4]", "mv f32[2,3]"],
)
def test_explain_with_no_match(arguments):
    with pytest.raises(Error, match="no variant"):
        kernels("explain", *arguments.split())


def test_every_usual_variant_has_a_valid_declaration():
    schema = json.loads(kernel_pack.SCHEMA.read_text())
    partial = jsonschema.Draft202012Validator(schema | {"required": []})
    for spec in CATALOGUE.values():
        for interface in packs.usual_graphs(spec).values():
            partial.validate(interface)


def test_a_read_only_deployment_compiles_nothing(pack):
    schema = json.loads(kernel_pack.SCHEMA.read_text())
    for path in pack.glob("*/*.json"):
        jsonschema.validate(json.loads(path.read_text()), schema)
        assert path.stat().st_mode & 0o444 == 0o444
    program = (
        "import sys, numpy as np; from opweld import ops; x = np.ones((2, 3, 4), 'f4');"
        "print(ops.bias_add_grad(x, 'NCHW'), ops.softmax(x, axes=0).max(), ops.softmax(x).max());"
        "assert 'opweld.compiler' not in sys.modules"
    )
    environment = os.environ | {"OPWELD_CACHE_DIR": "/dev/null/none"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "[8. 8. 8.] 0.5 0.25\n"
    assert kernels("list", "--pack", pack).output.count("usable") == 3


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".json", lambda data: data[:100], "is damaged"),
        (".json", lambda data: b"", "is damaged"),
        (".json", lambda data: b"[]", "is damaged"),
        (".json", lambda data: data.replace(b'"attrs"', b'"x"'), "lacks the field 'attrs'"),
        (".json", lambda data: data.replace(b"float32", b"float64"), "checksum"),
        (".json", lambda data: data.replace(b'"version": 2', b'"version": 9'), "has version 9"),
        (".bin", lambda data: data[:-1] + b"?", "is damaged"),
    ],
)
def test_damage_is_refused(pack, suffix, damage, message):
    (path,) = pack.glob(f"bias_add_grad/*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    out = np.full(4, 7, np.float32)
    with pytest.raises(Error, match=f"{path.name}.*{message}") as raised:
        ops.bias_add_grad(A, out=out)
    assert (raised.value.status, out.tolist()) == (Status.INVALID_ARGUMENT, [7] * 4)


def test_a_manifest_may_be_reformatted(pack):
    (path,) = pack.glob("bias_add_grad/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert ops.bias_add_grad(A).tolist() == [3] * 4


def test_a_damaged_cache_is_rebuilt_and_used_kernels_are_packed(pack, tmp_path, monkeypatch):
    assert ops.max_pool(A[None], window=2).shape == (1, 3, 3)
    (path,) = tmp_path.glob("cache/kernels/max_pool/*.json")
    path.write_text("{")
    monkeypatch.setattr(planning, "PROGRAMS", programs.Programs())
    assert ops.max_pool(A[None, :2], window=2).shape == (1, 2, 3)
    assert "wrote 4 kernels" in kernels("build", pack, "--used").output


@pytest.mark.skipif(not programs.host().is_x86, reason="the levels are x86's")
def test_a_pack_for_an_older_cpu(pack, tmp_path, monkeypatch, compiles):
    kernels("build", tmp_path / "old", "--op", "mv", "--dtype", "float16", "--cpu", "x86-64-v2")
    monkeypatch.setenv("OPWELD_KERNELS", str(tmp_path / "old"))
    before = len(compiles)
    assert (ops.mv(A.astype("f2"), X.astype("f2")).tolist(), len(compiles)) == ([4] * 3, before)


@pytest.mark.parametrize("name", ["pack-1", "pack-2"])
def test_a_stored_pack_works_and_is_brought_up_to_date(name, pack, tmp_path, monkeypatch):
    old = shutil.copytree(STORED / name, tmp_path / "old")
    manifests = list(old.glob("*/*.json"))
    for path in manifests:
        jsonschema.validate(
            json.loads(path.read_text()), json.loads(kernel_pack.SCHEMA.read_text())
        )
    monkeypatch.setenv("OPWELD_KERNELS", str(old))
    with pytest.warns(UserWarning, match="another version of opweld"):
        assert ops.cdist(A, 3 * A, np.inf).max() == 2
    kernels("build", old)
    assert kernels("list", "--pack", old).output.count("usable") == len(manifests)
