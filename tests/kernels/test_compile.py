"""Given a Graph, the layers compile whole, and a compiled model follows the graph that it is called with."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from halograph.kernels import Graph, nn
from halograph.kernels.noise import dropout
from support.kernel_cases import GRAPHS, assert_same, normal, results


class EveryLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        attention = {"heads": 2, "dropout": 0.3}
        self.plain = torch.nn.ModuleList(
            [
                nn.GCNConv(6, 4),
                nn.SAGEConv(6, 4),
                nn.SAGEConv(6, 4, aggr="max"),
                nn.GINConv(torch.nn.Linear(6, 4)),
                nn.GATConv(6, 2, **attention),
                nn.GATv2Conv(6, 2, **attention),
                nn.TransformerConv(6, 2, **attention),
            ]
        )
        self.weighted = nn.GCNConv(6, 4)
        kinds = (nn.GATConv, nn.GATv2Conv, nn.TransformerConv)
        self.with_edges = torch.nn.ModuleList(kind(6, 2, edge_dim=3, **attention) for kind in kinds)

    def forward(self, x, graph, edge_attr=None):
        x = dropout(x, graph.keys, 0.2, 11)
        pair = (x, x[: graph.num_dst])
        if edge_attr is None:
            return torch.cat([layer(pair, graph) for layer in self.plain], dim=1)
        outs = [self.weighted(pair, graph, edge_attr[:, 0].abs())]
        for layer in self.with_edges:
            out, (_, weights) = layer(pair, graph, edge_attr, return_attention_weights=True)
            outs.append(out * weights.square().mean())
        return torch.cat(outs, dim=1)


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return EveryLayer().double()


def compare(model, compiled, edge_index, sizes, stream=1, with_edges=False):
    inputs = {
        "x": normal(sizes[0], 6).requires_grad_(),
        "edge_attr": normal(edge_index.shape[1], 3).requires_grad_() if with_edges else None,
    }
    edge_keys = torch.arange(edge_index.shape[1]) if with_edges else None
    # Each graph is new, so its caches are empty, and nothing but the pending backward pass keeps it.
    outs = [
        run(graph=Graph.from_edge_index(edge_index, sizes, edge_keys=edge_keys).with_stream(stream), **inputs)
        for run in (compiled, model)
    ]
    assert_same(*(results(out, inputs | dict(model.named_parameters())) for out in outs))


def test_other_edges_and_streams_need_no_new_compilation(model):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    edge_index, *sizes = GRAPHS["empty rows"]
    compare(model, compiled, edge_index, sizes)
    compare(model, compiled, edge_index.flip(0), sizes, stream=2)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("with_edges", [False, True])
def test_blocks_of_changing_size_stop_compiling(model, with_edges):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    edge_index, num_src, num_dst = GRAPHS["block"]
    for step in range(4):
        compare(model, compiled, edge_index[:, 20 * step :], (num_src + step, num_dst + step), step, with_edges)
    assert counter.frame_count <= 3


@pytest.mark.slow
@pytest.mark.parametrize("with_edges", [False, True])
def test_inductor(model, with_edges):
    compiled = torch.compile(model, fullgraph=True)
    edge_index, *sizes = GRAPHS["empty rows"]
    for stream in (1, 2):
        compare(model, compiled, edge_index, sizes, stream, with_edges)


def test_dropout_without_a_stream_and_a_plain_edge_index():
    torch.compiler.reset()
    (edge_index, nodes, _), layer = GRAPHS["empty rows"], nn.GATConv(6, 2, dropout=0.5).double()
    x, graph = normal(nodes, 6), Graph.from_edge_index(edge_index, nodes)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert not torch.equal(compiled(x, graph), compiled(x, graph))
    torch.testing.assert_close(torch.compile(layer.eval(), backend="aot_eager")(x, edge_index), layer(x, graph))
