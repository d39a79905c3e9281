"""Accelerated layers inside whole PyG programs, and the life of a converted edge_index."""

import copy
import gc
import io
import pickle
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from torch._dynamo.testing import CompileCounterWithBackend
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from halograph.kernels import Graph, accelerate
from halograph.kernels.pyg import conversions
from support.kernel_cases import assert_same
from support.pyg_cases import (
    DEVICE,
    DTYPE,
    LAYERS,
    TOLERANCE,
    WIDTH,
    arguments,
    assert_equal_to_pyg,
    graph,
    layer_twins,
    normal,
    per_edge,
    reasons,
    twins,
)

TYPES = (["user", "item"], [("user", "rates", "item"), ("item", "rated_by", "user"), ("user", "knows", "user")])


class TwoLayers(torch.nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.first = pyg.SAGEConv(width, 5)
        self.second = pyg.GATConv(width if isinstance(width, tuple) else 5, 3, heads=2, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def typed_graph():
    rates, users, items = graph("block")
    x = {"user": normal(users, WIDTH).requires_grad_(), "item": normal(items, 4).requires_grad_()}
    return x, dict(zip(TYPES[1], (rates, rates.flip(0), graph()[0]), strict=True))


@pytest.fixture
def converted(monkeypatch):
    """A weak reference to each graph that is made."""
    made, convert = [], Graph.from_edge_index

    def counted(*args, **kwargs):
        result = convert(*args, **kwargs)
        made.append(weakref.ref(result._structure))
        return result

    monkeypatch.setattr(Graph, "from_edge_index", counted)
    return made


def test_the_model_is_the_same_object_with_the_same_parts():
    model = TwoLayers()
    before = repr(model), [type(module) for module in model.modules()], list(map(id, model.parameters()))
    keys = list(model.state_dict())
    assert accelerate(model) is model and list(model.state_dict()) == keys
    assert before == (repr(model), [type(module) for module in model.modules()], list(map(id, model.parameters())))


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_to_hetero(first):
    plain, model = pyg.to_hetero(TwoLayers((-1, -1)), TYPES), TwoLayers((-1, -1))
    fast = pyg.to_hetero(accelerate(model), TYPES) if first else accelerate(pyg.to_hetero(model, TYPES))
    pair, given = [model.to(DEVICE, DTYPE) for model in (fast, plain)], typed_graph()
    plain(*given)
    fast.load_state_dict(plain.state_dict())
    assert_equal_to_pyg(pair, *given)
    assert len(reasons(fast)) == 6


def test_hetero_conv():
    layers = [pyg.GraphConv((-1, -1), 4), pyg.GATv2Conv((-1, -1), 4, add_self_loops=False), pyg.GCNConv(-1, 4)]
    assert_equal_to_pyg(twins(pyg.HeteroConv(dict(zip(TYPES[1], layers, strict=True)))), *typed_graph())


def test_sequential_and_pygs_ready_made_models():
    steps = [(pyg.GCNConv(WIDTH, 5), "x, e -> x"), torch.nn.ReLU(inplace=True), (pyg.GATConv(5, 3), "x, e -> x")]
    for model in (pyg.Sequential("x, e", steps), pyg.GAT(WIDTH, 8, 2, heads=2, v2=True), pyg.GIN(WIDTH, 8, 2)):
        assert_equal_to_pyg(twins(model), *arguments("gcn"))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    (fast, plain), given = twins(pyg.GraphSAGE(WIDTH, 5, 2)), arguments("sage")
    fast(*given)
    twin = duplicate(fast)
    fast.reset_parameters()
    assert_equal_to_pyg((twin, plain), *given)


@pytest.mark.parametrize("name", [*LAYERS, "gcn cached"])
def test_every_layer_pickles_after_a_call(name):
    (fast, plain), given = layer_twins(name), arguments(name)
    fast(*given)
    assert_equal_to_pyg((saved_and_loaded(fast), plain), *given)


def test_a_mini_batch_loop_trains_alike_and_keeps_no_batch(converted):
    names = ("empty rows", "self loops", "parallel edges", "no edges", "self loops")
    graphs = [Data(normal(graph(name)[1], WIDTH, seed=seed), graph(name)[0]) for seed, name in enumerate(names)]
    pair = twins(TwoLayers())
    for model in pair:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in DataLoader(graphs, batch_size=2):
            optimizer.zero_grad()
            pyg.global_mean_pool(model(batch.x, batch.edge_index), batch.batch).square().sum().backward()
            optimizer.step()
    assert_same(*(model.state_dict() for model in pair), TOLERANCE)
    gc.collect()
    assert reasons(pair[0]) == [None, None] and [graph() for graph in converted] == [None] * 3


def test_an_edge_index_is_converted_once_and_freed_with_it(converted):
    (fast, _), (x, edge_index) = twins(TwoLayers()), arguments("sage")
    with torch.inference_mode():
        fast(x, edge_index)
    for _ in range(2):
        fast(x, edge_index).sum().backward()
    assert len(converted) == 1 and converted[0]() is not None
    del edge_index
    assert converted[0]() is None


WRITES = {
    "in place": lambda edges: edges[0, -1:].fill_(3),
    "through data": lambda edges: edges.data[0, -1:].fill_(3),
    "new data": lambda edges: setattr(edges, "data", edges.flip(0)),
    "through numpy": lambda edges: edges.numpy()[0, -1:].fill(3) if edges.is_cpu else edges.copy_(edges.flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["gcn", "gine", "rgcn", "gat"])
def test_a_changed_edge_index_is_noticed(name, write):
    pair, (x, edge_index, *more) = layer_twins(name), arguments(name)
    before = pair[0](x, edge_index, *more)
    WRITES[write](edge_index)
    assert_equal_to_pyg(pair, x, edge_index, *more)
    assert not torch.allclose(pair[0](x, edge_index, *more), before)


def test_changes_to_edge_types_sparse_matrices_and_inference_tensors_are_noticed():
    pair, (x, edge_index, edge_type) = layer_twins("rgcn"), arguments("rgcn")
    pair[0](x, edge_index, edge_type)
    assert_equal_to_pyg(pair, x, edge_index, edge_type.add_(1))
    pair, adj_t = layer_twins("sage"), torch.eye(len(x)).to(x).to_sparse_csr()
    pair[0](x, adj_t)
    adj_t.col_indices()[0], adj_t.values()[1] = 5, 2
    assert_equal_to_pyg(pair, x, adj_t)
    with torch.inference_mode():
        edges = EdgeIndex(edge_index.clone())
        pair[0](x, edges)
        edges.as_tensor()[0] = 0
        torch.testing.assert_close(*(layer(x, edges.as_tensor() if layer is pair[1] else edges) for layer in pair))


def test_a_growing_graph_keeps_few_conversions(converted):
    (fast, _), (edge_index, nodes, _) = layer_twins("sage"), graph()
    for more in range(20):
        fast(normal(nodes + more, WIDTH), edge_index)
    assert sum(graph() is not None for graph in converted) <= conversions._KEPT_FORMS


class EveryLayer(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = torch.nn.ModuleList(LAYERS[name][0](WIDTH) for name in names)

    def forward(self, x, edge_index, more):
        return torch.cat([layer(x, edge_index, *own) for layer, own in zip(self.layers, more, strict=True)], dim=1)


needs_new_compiler = pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.9 compiles PyG's own forward")


def compare_compiled(names, backend):
    torch.compiler.reset()
    pair, counter = twins(EveryLayer(names)), CompileCounterWithBackend(backend)
    compiled, (x, edge_index) = torch.compile(pair[0], backend=counter, fullgraph=True), arguments("gcn")
    more = [per_edge(name, edge_index.shape[1]) for name in names]
    for _ in range(2):
        assert_equal_to_pyg(pair, x, edge_index, more, call=compiled)
        edge_index.copy_(edge_index.flip(0))
    assert counter.frame_count == 1
    assert "halograph.graph_of" in counter.graphs[0].code


@needs_new_compiler
def test_torch_compile_takes_the_kernels_without_a_graph_break():
    compare_compiled(["gcn", "sage max", "gatv2"], "aot_eager")


@pytest.mark.slow
@needs_new_compiler
def test_inductor():
    compare_compiled([name for name in LAYERS if name != "rgcn"], "inductor")


@needs_new_compiler
def test_torch_compile_follows_a_layer_onto_pygs_path():
    torch.compiler.reset()
    pair, given = layer_twins("gcn"), arguments("gcn weighted")
    compiled = torch.compile(pair[0], backend="eager")
    assert_equal_to_pyg(pair, *given[:2], call=compiled)
    assert_equal_to_pyg(pair, *given, call=compiled, reason="under torch.compile")
    for layer in pair:
        layer.flow = "target_to_source"
    assert_equal_to_pyg(pair, *given[:2], call=compiled, reason="flow")


@pytest.mark.slow
def test_pyg_is_optional():
    script = """
import sys, torch
sys.modules["torch_geometric"] = None
from halograph.kernels import accelerate, acceleration_report, nn
layer = accelerate(nn.GCNConv(2, 2))
assert acceleration_report(layer) == [] and layer(torch.ones(2, 2), torch.tensor([[0], [1]])).shape == (2, 2)
"""
    subprocess.run([sys.executable, "-P", "-W", "ignore", "-c", script], check=True)


def test_the_example_reaches_the_same_loss_both_ways(capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/accelerate_pyg.py"))
    example["main"](["--nodes", "40", "--epochs", "5", "--device", str(DEVICE)])
    plain, fast, *report = capsys.readouterr().out.splitlines()
    assert float(fast.split()[-1]) == pytest.approx(float(plain.split()[-1]), abs=2e-4)
    assert report == ["first (GATv2Conv): accelerated", "second (GATv2Conv): accelerated"]
