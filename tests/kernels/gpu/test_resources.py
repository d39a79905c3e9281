"""What a call costs besides its kernel: memory for derived arrays, launches, and waits for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halograph.kernels import Graph, indexing, nn, noise, reference
from halograph.kernels.backend import Attention
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import backend, cusparse, dropout, guard, launch, tiles
from halograph.kernels.gpu.guard import KernelFallbackWarning

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAYERS = {
    "gcn": lambda: nn.GCNConv(16, 16),
    "sage max": lambda: nn.SAGEConv(16, 16, aggr="max"),
    "gat": lambda: nn.GATConv(16, 8, heads=2, dropout=0.3),
    "transformer": lambda: nn.TransformerConv(16, 8, heads=2, dropout=0.3),
}


def banded(device, rows, stride, degree=64):
    """With a stride of 1 neighbouring rows share all but one column, and with `degree` none."""
    columns = (torch.arange(rows, device=device)[:, None] * stride + torch.arange(degree, device=device)) % rows
    return Csr(torch.arange(rows + 1, device=device) * degree, columns.flatten().int(), rows)


@pytest.mark.parametrize("graph", ["block", "tall", "star", "dense"])
def test_chunks_change_no_derived_array(pattern, numbers, monkeypatch, graph):
    csr = pattern(graph)
    offsets, columns, added = csr.offsets, csr.columns, min(csr.num_rows, csr.num_columns)
    keys, loops = torch.randperm(csr.num_columns).to(offsets.device), int((csr.rows() == columns).sum())
    values, diagonal = numbers(csr.num_edges).round(), numbers(added).round()  # whole numbers add up in any order

    def derive():
        fresh = Csr(offsets, columns, csr.num_columns)
        packed, sparse = tiles.pack(fresh), cusparse._assemble(Matrix(fresh, values, diagonal=diagonal), values.dtype)
        return [
            indexing.compress.__wrapped__(columns.long(), csr.rows(), csr.num_columns),
            indexing.transpose.__wrapped__(offsets, columns, csr.num_columns, with_slots=True),
            indexing.count_loops.__wrapped__(offsets, columns),
            indexing.replace_loops.__wrapped__(offsets, columns, loops, added, with_slots=True),
            indexing.sort_rows.__wrapped__(offsets, columns, keys),
            (packed.windows.offsets, packed.windows.columns, packed.words, packed.density, packed.exact),
            tiles.tile_values(Matrix(fresh, values)) if packed.exact else None,
            (sparse.crow_indices(), sparse.col_indices(), sparse.values()),
        ]

    whole = derive()
    monkeypatch.setattr(indexing, "CHUNK_EDGES", csr.num_edges // 7)
    torch.testing.assert_close(derive(), whole, rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize(
    ("stride", "build", "kept"),
    [
        (64, lambda csr: csr.transposed, 4),
        (64, lambda csr: cusparse._assemble(Matrix(csr), torch.float32), 8),
        (64, tiles.is_dense, 0),
        (1, tiles.tiles_of, 0.4),
    ],
    ids=["transpose", "cusparse", "density", "tiles"],
)
def test_bytes_an_edge(device, monkeypatch, stride, build, kept):
    """Beyond what is kept there is only a chunk's scratch, and a few numbers for each node."""
    csr = banded(device, 2**17, stride)
    monkeypatch.setattr(indexing, "CHUNK_EDGES", csr.num_edges // 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _result = build(csr)
    assert (torch.cuda.memory_allocated() - before) / csr.num_edges <= kept + 0.5
    assert (torch.cuda.max_memory_allocated() - before) / csr.num_edges <= kept + 2.5


@pytest.mark.parametrize(
    ("name", "primitive"),
    [("_pack_rows", "spmm"), ("pack", "spmm"), ("pack", "attention")],
    ids=["density", "tiles", "attention tiles"],
)
def test_running_out_of_memory_falls_back_to_the_untiled_kernel(device, numbers, monkeypatch, name, primitive):
    if not backend.has_tf32(device):
        pytest.skip("tiles need an Ampere GPU or newer")
    csr, x, attempts = banded(device, 32, 1, degree=16), numbers(32, 1, 4), []
    arguments = (Matrix(csr), x[:, 0], None) if primitive == "spmm" else (csr, Attention("dot", x, x, x))
    original = getattr(tiles, name)

    def exhausted(subject, *rest):
        if subject is not arguments[0] and subject is not csr:  # the self-check's sample
            return original(subject, *rest)
        attempts.append(name)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tiles, name, exhausted)
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(tiles, "FEWEST_EDGES", 0)
    monkeypatch.setattr(tiles, "LEAST_MEAN_DEGREE", 0)
    monkeypatch.setattr(reference, primitive, expected := Counted(getattr(reference, primitive)))
    with pytest.warns(KernelFallbackWarning, match="ran out of memory") as caught:
        results = [getattr(backend, primitive)(*arguments) for _ in range(3)]
    assert len(attempts) == sum(warning.category is KernelFallbackWarning for warning in caught) == 1
    assert all(call[0] is not arguments[0] for call in expected.calls)
    assert False not in guard._verdicts.values()  # other graphs keep the faster kernel
    torch.testing.assert_close(results, [expected(*arguments)] * 3)


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *arguments, **options):
        self.calls.append(arguments)
        return self.function(*arguments, **options)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.seen.add(function.overloadpacket)
        return function(*arguments, **options or {})


def test_kernels_take_no_integer_that_triton_compiles_for(device, numbers, without_kernels, monkeypatch):
    """Or a sampled block with a size of 1, or of a multiple of 16, would have the kernel compiled again."""
    integers = set()

    def note(function, programs, *arguments, **constants):
        integers.update(name for name, value in zip(function.arg_names, arguments, strict=False) if type(value) is int)

    for module in (launch, dropout):
        monkeypatch.setattr(module, "launch", note)
    for stride in (1, 64):
        csr = banded(device, 2048, stride, degree=200)
        graph = Graph.from_csr(csr.offsets, csr.columns, csr.num_rows).with_backend("gpu")
        x = noise.dropout(numbers(2048, 16).requires_grad_(), graph.keys, 0.5, 0, backend="gpu")
        sum(layer().to(device)(x, graph) for layer in LAYERS.values()).sum().backward()
    assert integers == set(launch._SIZES)


def test_a_dropout_is_one_launch_each_way(device, numbers, monkeypatch):
    x, keys = numbers(9, 8).requires_grad_(), torch.arange(9, device=device)
    noise.dropout(x, keys, 0.5, 0, backend="gpu")  # the self-check
    monkeypatch.setattr(dropout, "launch", launches := Counted(dropout.launch))
    with Operations() as operations:
        noise.dropout(x, keys, 0.5, 1, backend="gpu").sum().backward()
    assert len(launches.calls) == 2
    assert torch.ops.aten.sum in operations.seen
    assert torch.ops.aten.bitwise_xor not in operations.seen  # which the hash in torch begins with


@needs_gpu
@pytest.mark.parametrize("stride", [1, 64], ids=["tiled", "untiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_steady_call_never_waits_for_the_device(device, numbers, name, stride):
    csr = banded(device, 2**15, stride)
    graph, layer = Graph.from_csr(csr.offsets, csr.columns, csr.num_rows), LAYERS[name]().to(device)
    x = numbers(csr.num_rows, 16).requires_grad_()

    def step(stream):
        layer(noise.dropout(x, graph.keys, 0.5, stream), graph.with_stream(stream)).sum().backward()

    step(0), step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_eager_maximum_refuses_second_derivatives(device, numbers):
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 1]], device=device)).with_backend("gpu")
    x = numbers(2, 16).requires_grad_()
    (first,) = torch.autograd.grad(LAYERS["sage max"]().to(device)(x, graph).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.sum().backward()


@needs_gpu
@pytest.mark.parametrize("stride", [1, 64], ids=["tiled", "untiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_step_can_be_replayed_as_a_cuda_graph(device, numbers, name, stride):
    csr = banded(device, 2**12, stride)
    graph, layer = Graph.from_csr(csr.offsets, csr.columns, csr.num_rows), LAYERS[name]().to(device).eval()
    x = numbers(csr.num_rows, 16).requires_grad_()

    def step():
        out = layer(x, graph)
        return out.detach(), *torch.autograd.grad(out.square().sum(), x)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(), step()
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        replayed = step()
    x.detach().copy_(numbers(*x.shape))
    recording.replay()
    torch.testing.assert_close(replayed, step())


@needs_gpu
def test_capturing_attention_dropout_warns_that_it_will_repeat(device, numbers):
    csr, layer, x = banded(device, 128, 1), LAYERS["transformer"]().to(device), numbers(128, 16)
    graph = Graph.from_csr(csr.offsets, csr.columns, csr.num_rows)
    layer(x, graph)
    with pytest.warns(UserWarning, match="drop the same edges"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x, graph)
