import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import opweld
from opweld.cli.commands import app
from tests.support import ROOT
from tests.support.caffe_cases import CASES, Case, caffemodel, layer
from tests.support.systems import NO_FILE
from tools.fuzz import caffe, trials

SCALE = Case(layer("Scale"), ([2, 3],), ((1, 2, 1, 1),))
ONES = {"x0": np.ones((1, 2, 1, 1), np.float32)}


def gains(model):
    return model.run(ONES)["y"].ravel().tolist()


def save(path, *numbers, name="it"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(caffemodel({name: [np.float32(numbers)]}))
    return path


@pytest.fixture
def graph(tmp_path):
    return SCALE.write(tmp_path / "modèle 1")[0]


def test_each_file_finds_the_other_and_the_cache_follows(graph):
    only = graph.with_suffix(".caffemodel").rename(graph.with_name("iter_100.caffemodel"))
    assert gains(opweld.load(graph)) == gains(opweld.load(only)) == [2, 3]
    other = save(graph.with_name("iter_200.caffemodel"), 4, 5)
    with pytest.raises(opweld.Error, match=r"any of iter_100\.caffemodel, iter_200.*weights="):
        opweld.load(graph)
    assert gains(opweld.load(other)) == [4, 5]
    save(graph.with_suffix(".caffemodel"), 6, 7)
    assert gains(opweld.load(graph)) == [6, 7]
    assert gains(opweld.load(graph, weights=only)) == [2, 3]


def test_weights_elsewhere_serve_pickles_packs_and_every_command(graph, tmp_path):
    weights = save(tmp_path / "elsewhere" / "best.bin", 4, 5)
    pickled = pickle.dumps(opweld.load(graph, weights=weights))
    written = [tmp_path / name for name in ("pack", "m.onnx", "c")]
    commands = [[name] for name in ("run", "show", "verify", "check")]
    names = ("compile", "optimize", "export")
    commands += [[name, "-o", path] for name, path in zip(names, written, strict=True)]
    for command in commands:
        words = map(str, [*command, graph, "--weights", weights])
        assert CliRunner().invoke(app, [*words], catch_exceptions=False).exit_code == 0
    with pytest.raises(opweld.Error, match="input"):
        words = ["run", graph, "--weights", weights, "-o", weights]
        CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    weights.unlink()
    for model in (pickle.loads(pickled), *map(opweld.load, written[:2])):
        assert gains(model) == [4, 5]


def test_weights_replace_blobs_in_the_text_even_if_those_were_compiled(tmp_path):
    (graph := tmp_path / "net.prototxt").write_text("""input: "x0" input_dim: [1, 2, 1, 1]
        layer {name: "it" type: "Scale" bottom: "x0" top: "y"
            blobs {shape {dim: 2} data: [2, 3]}}""")
    assert gains(opweld.load(graph)) == [2, 3]
    assert gains(opweld.load(graph, weights=save(tmp_path / "best.bin", 4, 5))) == [4, 5]


def test_an_image_may_have_another_size_than_the_declared(graph):
    model = opweld.load(graph)
    assert model.inputs[0].shape == (1, 2, 1, 1)
    y = model.run({"x0": np.ones((3, 2, 4, 5), np.float32)})["y"]
    assert y.shape == (3, 2, 4, 5) and y[2, :, 3, 4].tolist() == [2, 3]


def test_text_as_editors_save_it(graph):
    text = graph.read_text().replace("\n", " # \xe9\r\n").replace("{", ": <").replace("}", ">;")
    graph.write_bytes(b"\xef\xbb\xbf" + text.encode("latin-1"))
    assert gains(opweld.load(graph)) == [2, 3]


def test_phases_shared_blobs_and_layers_of_your_own(graph):
    def shared(text):
        return text.replace("top:", 'param { name: "gain" } top:')

    graph.write_text(
        shared(graph.read_text())
        + shared(layer("Scale", "", "y", name="again"))
        + layer("Data", tops="y").replace("top:", "include { phase: TRAIN } top:")
        + layer("Lift", "by: 10", "y", name="own")
    )
    assert gains(opweld.load(graph, operators={"Lift": lambda x, *, by: x + by})) == [14, 19]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (layer("Python") + layer("Interp") * 2, r"Interp \(2 nodes\)\s+Python"),
        (layer("Data"), "deploy file"),
        (layer("Scale", name="other"), "net.caffemodel has no weights for a layer"),
        (layer("Scale", "bias_term: true"), "more than the 1 blobs"),
        (layer("ReLU"), "uses 0 blobs, but was saved with 1"),
        (layer("InnerProduct", "num_output: 3"), r"sizes \[2\]"),
        (layer("Scale", "round: 1"), "the field round"),
        (layer("Scale", "axis: 1 axis: 0"), "axis is given 2 times"),
        (layer("Scale", "axis: 1", message="bias"), "bias_param"),
        (layer("Scale", bottoms="z"), 'top "z"'),
        (layer("Scale")[:-2], "line 3.*ends"),
    ],
)
def test_a_bad_network_is_refused_by_its_cause(graph, layers, message):
    SCALE._replace(layers=layers).write(graph.parent)
    with pytest.raises(opweld.Error, match=message):
        opweld.load(graph)


def test_inner_tops_need_only_their_own_layers(graph):
    more = layer("Power", "shift: 1", "y", name="in place") + layer("Python", "", "y", "z", "z")
    graph.write_text(graph.read_text() + more)
    assert gains(opweld.load(graph, outputs=["y"])) == [3, 4]
    with pytest.raises(opweld.Error, match='no layer has the top "w"'):
        opweld.load(graph, outputs=["w"])


def test_a_stored_pack_of_two_files_and_a_chosen_output_opens():
    with pytest.warns(UserWarning, match="another version of opweld"):
        model = opweld.load(ROOT / "tests/stored/model-pack-1-caffe", outputs=["y"])
    assert gains(model) == [2, 3]


def test_missing_and_damaged_weights(graph):
    weights = graph.with_suffix(".caffemodel")
    for data, message in [(weights.read_bytes()[:-3], "cut short"), (b"<html>", "HTML page")]:
        weights.write_bytes(data)
        with pytest.raises(opweld.Error, match=message):
            opweld.load(graph)
    with pytest.raises(opweld.Error, match=NO_FILE):
        opweld.load(graph, weights="nowhere.caffemodel")
    weights.unlink()
    with pytest.raises(opweld.Error, match="needs weights"):
        opweld.load(graph)


def test_a_sequence_cannot_go_on_from_a_hidden_state(tmp_path):
    graph, feeds = CASES["RNN"].write(tmp_path)
    with pytest.raises(opweld.Error, match="expose_hidden"):
        opweld.load(graph).run(feeds | {"x1": np.ones((4, 2), np.float32)})


def test_mutants_give_a_result_or_an_error():
    outcomes = [outcome for _, outcome in trials.campaign(caffe.subjects(), range(60))]
    assert [outcome for outcome in outcomes if outcome.verdict == "fault"] == []
    assert {outcome.verdict for outcome in outcomes} == {"result", "refused"}
