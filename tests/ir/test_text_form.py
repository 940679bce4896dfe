"""The text form reads back as it was printed, and says where it is wrong."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import opweld
from benchmarks import workloads
from opweld import opset
from opweld.dtypes import DType
from opweld.ir import Symbol, TensorType, build_module, parse
from opweld.ir.printer import format_with_weights
from opweld.opset.interpreter import interpret
from tests.support import STORED
from tests.support.harness import module_of
from tests.support.random_graphs import TYPES, random_network

SMALL = """opweld 1
module(%x: f32[n,2]) {
  %w: f32[2] = constant(value=f32[2]<1.5,-inf>)
  %y: f32[n,2] = add(%x, %w)
  yield(%y)
} -> (y)
"""


def printed(module):
    text, weights = format_with_weights(module, "weights", locations=True)
    return text, {key: array.tobytes() for key, array in weights.items()}


def assert_round_trip(module, folder):
    opweld.write(module, folder / "m.opw")
    again = opweld.formats.opw.read(folder / "m.opw").module
    assert printed(again) == printed(module)
    return again


@pytest.mark.parametrize("seed", range(100))
def test_random_modules(seed, tmp_path):
    assert_round_trip(module_of(random_network(seed), *TYPES), tmp_path)


def test_a_real_model_runs_from_its_text(tmp_path):
    assert_round_trip(opweld.read(workloads.silero()), tmp_path)
    models = (opweld.load(path) for path in (tmp_path / "m.opw", workloads.silero()))
    np.testing.assert_equal(*(model.run(workloads.audio()) for model in models))


def test_a_size_may_have_the_name_of_a_narrow_dtype(tmp_path):
    def function(x):
        return opset.cast(opset.reshape(x, shape=(x.shape[0], 1)), to=DType.i4)

    again = assert_round_trip(module_of(function, "f32[i4]"), tmp_path)
    assert str(again.outputs[0].type) == "i4[i4,1]"


@pytest.mark.parametrize("dtype", [each for each in DType if not each.is_complex], ids=str)
def test_constants_keep_every_bit(dtype, tmp_path):
    bits = np.random.default_rng(0).integers(
        0, 2 if dtype is DType.bool else 2 ** min(dtype.bits, 8), 816, np.uint8
    )
    arrays = [x.view(dtype.numpy) for x in (bits, *np.split(bits[:800], 50))]
    if dtype.is_float:
        arrays = [np.where(np.isnan(x), np.zeros_like(x), x) for x in arrays]
        arrays.append(np.array([-0.0, np.inf, 7.038531e-26, np.nan], dtype.numpy))
    module = module_of(lambda: [opset.constant(value=array) for array in arrays])
    again = interpret(assert_round_trip(module, tmp_path), {}).values()
    assert [x.tobytes() for x in again] == [x.tobytes() for x in arrays]


@pytest.mark.parametrize(
    "name", ["a b", 'q"#1', "0", "f32", "inf", "min", "from", "名前", "a.b", "x\n"]
)
def test_any_name(name, tmp_path):
    def network(x):
        return opset.reshape(x, shape=(Symbol(name), 1))

    module = build_module({name: TensorType(DType.f32, (Symbol(name),))}, network, [name])
    again = assert_round_trip(module, tmp_path)
    assert (again.inputs[0].name, *again.output_names, *again.inputs[0].shape) == (
        name,
        name,
        Symbol(name),
    )


@pytest.mark.parametrize(
    ("old", "new", "start"),
    [
        ("opweld 1", "opweld 2", "1:8: this opweld reads version 1, not 2"),
        ("add(", "plus(", "4:18: there is no operation named plus"),
        ("%x, %w", "%x, %v", "4:26: %v is not defined before this use"),
        ("%x, %w", "%x %w", "4:25: expected ',' or ')', found '%w'"),
        ("%y: f32[n,2]", "%y: f32[n,3]", "4:18: add: gives f32[n,2], not f32[n,3]"),
        ("%y: f32", "%w: f32", "4:3: %w is defined twice"),
        ("%y: f32", "%y: f33", "4:7: expected a dtype"),
        ("1.5,-inf", "1.5", "3:37: the shape has 2 elements, but 1 are given"),
        ("yield(%y)", "yield(%y) yield(%y)", "5:3: yield: must be last in its block"),
        ("} -> (y)\n", "", "6:1: expected an operation or '}', found the end of the text"),
    ],
)
def test_errors_have_a_line_and_a_column(old, new, start):
    with pytest.raises(opweld.Error, match=re.escape(f"m.opw:{start}")):
        parse(SMALL.replace(old, new), "m.opw")


def test_a_file_as_windows_saves_it(tmp_path):
    text = SMALL.replace("  %y", "\t// a comment\n\n\t%y").replace("\n", "\r\n")
    (tmp_path / "m.opw").write_bytes(text.encode("utf-8-sig"))
    assert opweld.load(tmp_path / "m.opw").run({"x": [[1, 2]]})["y"].tolist() == [[2.5, -np.inf]]


def test_version_1_files_still_open():
    """These files are never regenerated: users have stored ones like them."""
    model = opweld.load(STORED / "version1.opw")
    outputs = model.run({"x": [[1, 0, 2, 0]], "twice": True})
    assert [x.tolist() for x in outputs.values()] == [[[20, 23, 26, 29, 32]] * 2, [[0, 0], [0, 2]]]


def test_missing_or_wrong_weights_are_an_error(tmp_path):
    path = Path(shutil.copy(STORED / "version1.opw", tmp_path))
    with pytest.raises(opweld.Error, match=r'cannot read @w0 from "version1\.opw\.safetensors"'):
        opweld.load(path)
    shutil.copy(STORED / "version1.opw.safetensors", tmp_path)
    text = path.read_text()
    for changed, message in [
        (text.replace("f32[4,5]", "f32[5,4]"), r"@w0 is float32\[4, 5\]"),
        (text.replace('weights "', 'weights "../'), "outside the model's folder"),
        (re.sub(" weights .*", "", text), "this text has no weights"),
    ]:
        path.write_text(changed)
        with pytest.raises(opweld.Error, match=message):
            opweld.load(path)


def mutated(text, chance):
    words = re.findall(r"%?[\w.]+|\s+|.", text)
    extras = [
        "-1",
        "0",
        "9" * 19,
        "9" * 5000,
        "1e999",
        "[" * 500,
        "min(" * 500,
        '"\\',
        "\0",
        "é",
        "True",
        "[]",
    ]
    for _ in range(chance.choice([1, 1, 2, 5])):
        i, other = chance.randrange(len(words)), chance.choice(words)
        similar = [
            w
            for w in words
            if (w[0].isdigit(), w[0].isalpha()) == (words[i][0].isdigit(), words[i][0].isalpha())
        ]
        options = [
            [],
            [other],
            [words[i], other],
            [chance.choice(extras)],
            *[[chance.choice(similar)]] * 3,
        ]
        words[i : i + 1] = chance.choice(options)
    return "".join(words)[: chance.choice([None] * 9 + [chance.randrange(len(text))])]


def test_fuzzed_text_gives_only_clean_errors(exhaustive):
    def zeros(file, key, type):
        return np.broadcast_to(np.zeros((), type.dtype.numpy), type.shape)

    texts = [str(module_of(random_network(seed), *TYPES)) for seed in range(60)]
    texts = sorted(texts, key=len)[:40]
    refused = 0
    for seed in range(count := 50_000 if exhaustive else 4000):
        chance = random.Random(seed)
        try:
            parse(mutated(chance.choice(texts), chance), resolve=zeros)
        except opweld.Error as error:
            assert re.match(r"<text>:\d+:\d+: ", str(error))
            refused += 1
    assert count / 2 < refused < count
