"""Blocks that are prepared on the host, and reach the device as one buffer."""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

from halograph.kernels import Graph, functional, indexing, nn
from halograph.kernels.csr import Cache
from halograph.kernels.gpu import backend, hubs, memory, tiles, upload
from halograph.kernels.graph import WholeGraph

ATTENTION = {"gat": nn.GATConv, "gatv2": nn.GATv2Conv, "transformer": nn.TransformerConv}


class LightGcn(torch.nn.Module):
    def forward(self, x, graph):
        return functional.spmm(graph, x, "gcn_light")


LAYERS = {
    "gcn": lambda: nn.GCNConv(4, 4),
    "lightgcn": LightGcn,
    **{aggr: lambda aggr=aggr: nn.SAGEConv(4, 4, aggr=aggr) for aggr in ("sum", "mean", "min", "max")},
    **{name: lambda kind=kind: kind(4, 4, dropout=0.3) for name, kind in ATTENTION.items()},
}


@pytest.fixture(autouse=True)
def indexing_without_a_build(monkeypatch):
    """`make gpu-check` runs these tests from the source folders, where the C++ may not have been built."""
    if importlib.util.find_spec("halograph.kernels.cpu._native") is None:
        plain = {name: value.__wrapped__ for name, value in vars(indexing).items() if hasattr(value, "__wrapped__")}
        monkeypatch.setitem(sys.modules, "halograph.kernels.cpu.indexing", SimpleNamespace(**plain))


def block(lengths=(hubs.PIECE_EDGES + 9, 0, 5), num_src=7, identified=False):
    """With weights, self loops, an empty row, and a hub in each direction."""
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    count = int(offsets[-1])
    sources = torch.where(torch.arange(count) % 30 == 0, 0, 4)
    sources[-4:] = torch.randint(num_src, (4,))
    whole = WholeGraph(*(1 + torch.rand(size, dtype=torch.float64) for size in (num_src, *[len(lengths)] * 2)))
    identity = {"edge_features": torch.randn(count, 3), "edge_keys": torch.randperm(count)} if identified else {}
    graph = Graph.from_csr(
        offsets, sources, num_src, weights=torch.rand(count), keys=torch.randperm(num_src), whole=whole, **identity
    )
    return graph.with_stream(5).with_backend("gpu")


def sent(graphs, aggregation, device):
    packed = upload.pack(graphs, aggregation, torch.float32)
    return packed.unpack(packed.buffer.to(device, copy=True))


def step(layer, x, graph):
    out = layer(x, graph) if graph.edge_features is None else layer(x, graph, graph.edge_features)
    return out, torch.autograd.grad(out.square().sum(), x)[0]


@contextlib.contextmanager
def no_waiting(device):
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("aggregation", "identified"),
    [*((name, False) for name in memory.AGGREGATIONS), *((name, True) for name in ATTENTION)],
)
def test_a_layer_derives_nothing_from_a_packed_block(device, without_kernels, monkeypatch, aggregation, identified):
    monkeypatch.setattr(tiles, "FEWEST_EDGES", 0)
    monkeypatch.setattr(tiles, "LEAST_MEAN_DEGREE", 0)
    monkeypatch.setattr(backend, "CUSPARSE_FEWEST_EDGES", 0)
    (graph,) = sent([block(identified=identified)], aggregation, device)
    layer = (ATTENTION[aggregation](4, 4, dropout=0.3, edge_dim=3) if identified else LAYERS[aggregation]()).to(device)
    x, lookup = torch.randn(7, 4, device=device, requires_grad=True), Cache.get

    def only_what_is_there(cache, key, build):
        assert key in cache, f"{key} had to be derived"
        return lookup(cache, key, build)

    monkeypatch.setattr(Cache, "get", only_what_is_there)
    for _ in range(2):
        assert step(layer, x, graph)[1].shape == x.shape


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", memory.AGGREGATIONS if torch.cuda.is_available() else ["gcn", "max", "gat"])
def test_a_packed_block_gives_the_same_results_without_a_wait(device, aggregation):
    original, layer = block(), LAYERS[aggregation]().to(device)
    x = torch.randn(7, 4, device=device, requires_grad=True)
    expected = step(layer, x, original.to(device).with_backend("reference"))
    packed = upload.pack([block((3, 2)), original], aggregation, torch.float32)
    if device.type == "cuda":
        step(layer, x, sent([block()], aggregation, device)[0])  # a kernel's first call waits for its self-check
    buffer = packed.buffer.to(device, copy=True)
    with no_waiting(device):
        got = step(layer, x, packed.unpack(buffer)[1])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("aggregation", ["gcn", None])
def test_every_array_is_an_aligned_view_of_the_one_buffer(held_tensors, aggregation):
    graphs, given = [block(), block((4,))], []
    packed = upload.pack(
        graphs, aggregation, torch.float32, lambda size: given.append(torch.empty(size).byte()) or given[0]
    )
    assert packed.buffer is given[0]
    buffer = packed.buffer.clone()
    for old, new in zip(graphs, packed.unpack(buffer), strict=True):
        torch.testing.assert_close(held_tensors(new), held_tensors(old), rtol=0, atol=0)
        for tensor in held_tensors(new):
            assert tensor.untyped_storage().data_ptr() == buffer.data_ptr()
            assert tensor.data_ptr() % upload.ALIGNMENT == 0


@pytest.mark.parametrize("aggregation", ["gcn", "max", "gat"])
def test_a_block_without_nodes_can_be_packed(device, aggregation):
    empty = Graph.from_csr(torch.zeros(1, dtype=torch.int64), torch.zeros(0, dtype=torch.int32), 0)
    (graph,) = sent([empty.with_backend("gpu")], aggregation, device)
    x = torch.zeros(0, 4, device=device, requires_grad=True)
    assert step(LAYERS[aggregation]().to(device), x, graph)[0].shape == (0, 4)


@pytest.mark.parametrize("aggregation", ["gcn", "max", "gat"])
def test_only_a_block_with_a_backward_pass_brings_its_transpose(held_tensors, aggregation):
    packed = upload.pack([block(), block()], aggregation, torch.float32, backward=[False, True])
    for graph, expected in zip(packed.unpack(packed.buffer), [False, True], strict=True):
        offsets_by_source = [x for x in held_tensors(graph) if x.shape == (graph.num_src + 1,)]
        assert bool(offsets_by_source) == expected


def test_an_unknown_aggregation_is_refused():
    with pytest.raises(ValueError, match="unknown aggregation 'sage': choose one of gcn, "):
        upload.pack([block()], "sage", torch.float32)
