"""nn.RNN, nn.GRU and nn.LSTM under the backend, and what the manual says about missing graphs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opweld
from tests.torch.test_backend import agree, compiled, fresh, learnt, reports  # noqa: F401


@pytest.fixture
def allowed():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


LAYERS = {
    "lstm": lambda: nn.LSTM(5, 9, batch_first=True, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(5, 9, bias=False, proj_size=4),
    "gru": lambda: nn.GRU(5, 17, num_layers=2),
    "tanh": lambda: nn.RNN(5, 8),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name, allowed):
    layer, x = LAYERS[name](), learnt(7, 3, 5)
    states = torch.utils._pytree.tree_map(lambda state: learnt(*state.shape), layer(x)[1])
    agree(layer, x, states)


@pytest.mark.parametrize("name", ["lstm", "projected lstm"])
@torch.no_grad()
def test_inference(name, allowed, reports):  # noqa: F811
    agree(LAYERS[name]().double(), torch.randn(7, 3, 5, dtype=torch.float64))
    assert ("packed_recurrent" in reports[0]) == (name == "lstm")


def test_autocast(allowed):
    gru = nn.GRU(5, 4)
    agree(torch.autocast("cpu")(lambda x: gru(x)), learnt(4, 2, 5), atol=3e-2, rtol=3e-2)


def test_without_permission_dynamo_hands_over_no_graph(reports):  # noqa: F811
    layer, x = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    torch.compile(layer, backend="opweld", options={"fallback": False})(x)
    assert not reports
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch._dynamo.reset()
        compiled(layer)(x)


@pytest.mark.parametrize("learns", [False, True])
def test_one_graph_serves_every_length(learns, allowed, reports):  # noqa: F811
    layer = nn.GRU(5, 6).requires_grad_(learns)
    ours = compiled(layer, dynamic=True)
    for length in (4, 9, 300):
        agree(layer, torch.randn(length, 2, 5, requires_grad=learns), ours=ours)
    assert len(reports) == 1 + learns


@torch.no_grad()
def test_dropout_between_layers(allowed):
    layer, x = nn.RNN(5, 6, num_layers=2, dropout=1.0), torch.randn(1, 5)
    assert_close(compiled(layer)(x), layer(x))


def test_other_backends_are_left_alone(allowed):
    graphs = []

    def note(graph, _):
        graphs.append(graph)
        return graph

    theirs = torch._dynamo.backends.common.aot_autograd(fw_compiler=note)
    with torch.no_grad():
        torch.compile(nn.GRU(2, 2), backend=theirs, fullgraph=True)(torch.randn(2, 1, 2))
    assert "sigmoid" in graphs[0].code
    assert "opweld" not in graphs[0].code


def test_an_exported_lstm(tmp_path):
    layer, x = nn.LSTM(5, 6, bidirectional=True).eval(), torch.randn(4, 3, 5)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "lstm.pt2")
    results = opweld.load(tmp_path / "lstm.pt2").run({"input": x.numpy()})
    y, states = layer(x)
    assert_close([torch.from_numpy(each) for each in results.values()], [y, *states])
