"""Loading TFLite files: stored types, state, the layout inside, and files that are damaged."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import opweld
from opweld.formats.reading import read_model
from opweld.ir.lazy import FileArray
from opweld.runtime.image import NEXT
from tests.support import tflite_cases as cases
from tests.support.tflite_files import File, Type, answers, assert_agree, litert, record
from tools.fuzz import tflite, trials


def results(model, feeds):
    return list(model.run({x.name: a for x, a in zip(model.inputs, feeds, strict=True)}).values())


def test_channels_last_costs_no_copy():
    def build(g):
        def conv(x, *shape):
            w = g.op("DEQUANTIZE", g.random(shape).astype(np.float16))
            return g.op("CONV_2D", x, w, g.w(shape[0]), options="Conv2D", **cases.window())

        y = conv(g.op("PAD", g.x(1, 9, 9, 3), [[0, 0], [1, 0], [1, 0], [0, 0]]), 16, 3, 3, 3)
        wider = g.op("PAD", y := g.op("RELU", y), [[0, 0], [0, 0], [0, 0], [0, 16]])
        return g.op("ADD", conv(y, 32, 1, 1, 16), wider, options="Add")

    model = opweld.load((file := File(build)).data)
    strided = [np.asfortranarray(x) for x in file.feeds]
    assert_agree(results(model, strided), answers(litert(file.data), file.feeds))
    report = model.report()
    assert "copies:" not in report and "packed_conv + add + add" in report


def test_quantised_layers_run_in_integers():
    assert "3 of 3 quantised" in opweld.load(File(cases.int8_layers).data).report()


@pytest.mark.parametrize("kind", ["int8", "int4", "blocks"])
def test_dynamic_range_weights_stay_small_and_in_the_file(kind, tmp_path):
    codes = np.random.default_rng(0).integers(-7, 8, (512, 256), np.int8)
    scales = np.linspace(0.01, 0.02, 512 * (8 if kind == "blocks" else 1)).astype(np.float16)
    stored = codes if kind == "int8" else codes.ravel()[::2] & 15 | codes.ravel()[1::2] << 4

    def build(g):
        type = Type("int8" if kind == "int8" else "int4", shape=codes.shape)
        if kind == "blocks":
            blocks = record(
                "BlockwiseQuantization", scales=g.constant(scales), zeroPoints=-1, blockSize=32
            )
            how = record("QuantizationParameters", detailsType=2, details=blocks)
            w = g.tensor(type, stored, quantization=how)
        else:
            w = g.tensor(type._replace(scale=scales), stored)
        return g.op("FULLY_CONNECTED", g.x(2, 256), w, None, options="FullyConnected")

    (path := tmp_path / "model.tflite").write_bytes((file := File(build)).data)
    constants = (
        op.attributes.get("value") for op in read_model(path, {}, lazily=True).module.walk()
    )
    assert any(isinstance(each, FileArray) for each in constants)
    expected = answers(litert(file.data, xnnpack=True), file.feeds)
    for source in (path, file.data):
        assert_agree(results(model := opweld.load(source), file.feeds), expected)
        assert sum(x.nbytes for x in model._program.image.weights) < 1.5 * codes.size


def test_a_loaded_model_keeps_its_state_until_it_is_reset():
    file = File(cases.variables)
    model, peer = opweld.load(file.data), litert(file.data)
    expected, feeds = (
        [answers(peer, file.feeds) for _ in range(4)],
        {model.inputs[0].name: file.feeds[0]},
    )
    executor = model.plan(feeds)
    for call, wanted in zip([lambda: model.run(feeds), executor.run] * 2, expected, strict=True):
        assert_agree(call().values(), wanted)
        with pytest.raises(opweld.Error, match="size"):
            results(model, [np.zeros(4, np.float32)])
    model.reset()
    assert_agree(results(model, file.feeds), expected[0])
    own = {"state:total": np.zeros(3, "f"), "state:other": np.zeros(3, "f"), "started": True}
    assert_agree(
        [model.run(feeds | own)[f"state:total{NEXT}"]], [file.feeds[0] * np.float32([5, 6, 7])]
    )
    assert_agree(results(model, file.feeds), expected[1])


def test_a_stateful_model_is_quantised_on_a_sequence_of_samples(tmp_path):
    def build(g):
        total = g.op("RESHAPE", cases.accumulate(g, g.x(3)), [1, 3])
        hidden = g.op("FULLY_CONNECTED", total, g.w(128, 3), None, options="FullyConnected")
        return g.op("FULLY_CONNECTED", hidden, g.w(128, 128), None, options="FullyConnected")

    samples = {"t0_0": np.random.default_rng(0).random((4, 3), np.float32)}
    opweld.quantize(File(build).data, output := tmp_path / "small.onnx", samples=samples)
    assert [x.name for x in opweld.read(output).inputs] == ["t0_0", "state:total"]


def test_unknown_operators_are_listed_and_can_be_supplied():
    def build(g):
        y = g.op("Scale", g.x(3), custom=flexbuffers.Dumps({"factor": 2.5, "axes": [0]}))
        return g.op("LSH_PROJECTION", y)

    file = File(build)
    with pytest.raises(opweld.Error, match=r"LSH_PROJECTION \(1 node\)\n +Scale \(1 node\)"):
        opweld.load(file.data)
    own = {"Scale": lambda x, *, factor, axes: x * factor, "LSH_PROJECTION": lambda x: -x}
    assert_agree(results(opweld.load(file.data, operators=own), file.feeds), [file.feeds[0] * -2.5])


def test_an_option_that_is_not_known_is_refused():
    def build(g):
        return g.op(
            "FULLY_CONNECTED", g.x(1, 2), g.w(2, 2), options="FullyConnected", quantSpec=[1]
        )

    with pytest.raises(opweld.Error, match="the attribute number 5 is not supported"):
        opweld.load(File(build).data)


def test_graphs_that_call_each_other_are_refused():
    def build(g):
        return g.op("IF", True, g.x(1), options="If", thenSubgraphIndex=0, elseSubgraphIndex=0)

    with pytest.raises(opweld.Error, match="in a cycle"):
        opweld.load(File(build).data)


def test_a_file_that_is_cut_short_or_misnamed_says_so(tmp_path):
    data = File(cases.products).data
    (path := tmp_path / "model.tflite").write_bytes(data[: len(data) // 2])
    with pytest.raises(opweld.Error, match=r"model\.tflite is damaged or cut short"):
        opweld.load(path)
    (path := tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(opweld.Error, match=r"whose name ends in \.tflite"):
        opweld.load(path)


def test_mutants_give_a_result_or_an_error():
    outcomes = [outcome for _, outcome in trials.campaign(tflite.subjects(), range(20))]
    assert [outcome for outcome in outcomes if outcome.verdict == "fault"] == []
    assert {outcome.verdict for outcome in outcomes} == {"result", "refused"}
