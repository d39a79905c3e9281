"""The choice of kernels, the self-check and its fallback, and whole layers on this back end."""

import copy
import warnings

import pytest
import torch
import triton
import triton.language as tl

from halograph.kernels import Graph, hashing, nn, noise, reference
from halograph.kernels.backend import Attention
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import (
    backend,
    cusparse,
    extreme,
    guard,
    hubs,
    samples,
    spmm,
    tile_attention,
    tile_spmm,
    tiles,
)
from halograph.kernels.gpu.guard import KernelFallbackWarning


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(guard, "_verdicts", {})


@pytest.fixture
def small_tiles(monkeypatch, device):
    if not backend.has_tf32(device):
        pytest.skip("tiles need an Ampere GPU or newer")
    monkeypatch.setattr(tiles, "FEWEST_EDGES", 0)
    monkeypatch.setattr(tiles, "LEAST_MEAN_DEGREE", 0)


def banded(device, stride):
    """4,096 rows of 64 edges. With a stride of 1 neighbouring rows share all but one column, and with 64 none."""
    columns = (torch.arange(4096)[:, None] * stride + torch.arange(64)) % 4096
    return Csr(torch.arange(4097, device=device) * 64, columns.flatten().int().to(device), 4096)


def first_choice(paths):
    return next(paths)[0]


def test_tiles_are_chosen_by_measured_density(device, small_tiles):
    x, dense, sparse = torch.zeros(4096, 2, 8, device=device), banded(device, 1), banded(device, 64)
    problem = Attention("dot", x, x, x)
    assert first_choice(backend.spmm_paths(Matrix(dense), x[:, 0])) is tile_spmm.spmm
    assert first_choice(backend.attention_paths(dense, problem)) is tile_attention.attention
    assert first_choice(backend.attention_backward_paths(dense, problem)) is tile_attention.attention_backward
    assert first_choice(backend.spmm_paths(Matrix(sparse), x[:, 0])) is spmm.spmm
    assert first_choice(backend.attention_paths(sparse, problem)) is not tile_attention.attention


@pytest.mark.parametrize(
    ("stride", "channels", "dtype", "tiled"),
    [(10, 16, "float32", True), (10, 17, "float32", False), (10, 64, "bfloat16", True), (1, 64, "float32", True)],
)
def test_wide_float32_heads_need_denser_tiles(device, small_tiles, stride, channels, dtype, tiled):
    x = torch.zeros(4096, 1, channels, device=device, dtype=getattr(torch, dtype))
    paths = backend.attention_paths(banded(device, stride), Attention("dot", x, x, x))
    assert (first_choice(paths) is tile_attention.attention) == tiled


def test_what_tiles_cannot_do_is_not_tiled(device, small_tiles):
    x, dense = torch.zeros(4096, 1, 8, device=device), banded(device, 1)
    wide = torch.zeros(4096, 1, tile_attention.WIDEST_HEAD + 1, device=device)
    problems = [Attention("dot", x, x, x, x), Attention("gatv2", x, None, x), Attention("dot", wide, wide, wide)]
    keyed = hashing.edge_mask(torch.arange(4096), 4096, 4096, 0.5, 0, edge_words=dense.columns)
    for problem in (*problems, Attention("dot", *[x.double()] * 3), Attention("dot", x, x, x, mask=keyed)):
        assert first_choice(backend.attention_paths(dense, problem)) is not tile_attention.attention
    repeated = Csr(dense.offsets * 2, dense.columns.repeat_interleave(2), 4096)
    assert not tiles.is_dense(repeated)


@pytest.mark.parametrize(("capability", "tiled"), [((7, 5), False), ((8, 0), True)], ids=["Turing", "Ampere"])
def test_a_gpu_without_tf32_gets_no_tiles(device, monkeypatch, capability, tiled):
    x, dense = torch.zeros(4096, 2, 8, device=device), banded(device, 1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        answer = backend.has_tf32.__wrapped__(torch.device("cuda:0"))
    monkeypatch.setattr(backend, "has_tf32", lambda _: answer)
    assert (first_choice(backend.spmm_paths(Matrix(dense), x[:, 0])) is tile_spmm.spmm) == tiled
    assert (
        first_choice(backend.attention_paths(dense, Attention("dot", x, x, x))) is tile_attention.attention
    ) == tiled


def test_cusparse_stands_between_the_triton_sum_and_the_reference(unchecked, device, numbers, monkeypatch):
    def choices(features):
        return [function for function, _ in backend.spmm_paths(matrix, features)]

    matrix, x = Matrix(banded(device, 64)), numbers(4096, 8)
    assert choices(x) == [spmm.spmm, cusparse.spmm]
    assert choices(x.bfloat16()) == [spmm.spmm]
    monkeypatch.setattr(spmm, "spmm", does_not_compile)
    with pytest.warns(KernelFallbackWarning, match="does_not_compile"):
        torch.testing.assert_close(backend.spmm(matrix, x, None), reference.spmm(matrix, x, None), rtol=0, atol=1e-4)
    assert "cusparse" in matrix.cache
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choices(x) == [spmm.spmm]


def test_the_sample_reaches_every_branch(device):
    for csr in (samples.pattern(device), samples.pattern(device).transposed):
        windows = tiles.tiles_of(csr).windows
        assert (csr.degrees() == 0).any()
        assert 0 < hubs.hubs_of(csr).count < csr.num_rows
        assert 0 < hubs.hubs_of(windows).count < windows.num_rows


def slightly_wrong(matrix, x, bias, layout):
    return reference.spmm(matrix, x, bias) * 1.001


def leaves_nan(matrix, x, bias, layout):
    return x.new_empty(matrix.csr.num_rows, x.shape[1])


@triton.jit
def _invalid(x):
    tl.store(x + tl.arange(0, 2), tl.zeros((4,), tl.float32))


def does_not_compile(matrix, x, bias, layout):
    _invalid[(1,)](x)


def fails_after_its_check(matrix, x, bias, layout):
    if matrix.csr is not samples.pattern(x.device):
        raise RuntimeError("out of resources")
    return reference.spmm(matrix, x, bias)


@pytest.mark.parametrize("broken", [slightly_wrong, leaves_nan, does_not_compile, fails_after_its_check])
def test_a_broken_kernel_warns_once_and_falls_back(unchecked, monkeypatch, pattern, numbers, broken):
    monkeypatch.setattr(spmm, "spmm", broken)
    matrix = Matrix(pattern("block"))
    x = numbers(matrix.csr.num_columns, 5, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelFallbackWarning)
        for _ in range(2):
            torch.testing.assert_close(backend.spmm(matrix, x, None), reference.spmm(matrix, x, None))
    (warning,) = [warning for warning in caught if warning.category is KernelFallbackWarning]
    assert f"{broken.__name__} FAILED" in str(warning.message)
    assert warning.category.__module__.startswith("halograph.")  # which is how a rank knows to pass it to MLflow


def test_broken_tiles_fall_back_to_the_untiled_kernel(unchecked, small_tiles, monkeypatch, pattern, numbers):
    calls = []
    monkeypatch.setattr(tiles, "LEAST_DENSITY", 0)
    monkeypatch.setattr(tile_spmm, "spmm", lambda *arguments: slightly_wrong(*arguments, None))
    monkeypatch.setattr(spmm, "spmm", lambda *arguments: calls.append(arguments[0]) or reference.spmm(*arguments[:3]))
    matrix = Matrix(pattern("dense"))
    with pytest.warns(KernelFallbackWarning):
        backend.spmm(matrix, numbers(matrix.csr.num_columns, 5), None)
    assert calls[-1] is matrix


def test_the_backward_pass_of_max_can_fall_back_alone(unchecked, monkeypatch, pattern, numbers):
    monkeypatch.setattr(extreme, "extreme_backward", lambda *arguments: 1 / 0)
    csr = pattern("block")
    x, grad = numbers(csr.num_columns, 3), numbers(csr.num_rows, 3, dtype=torch.float64)
    with pytest.warns(KernelFallbackWarning, match="ZeroDivisionError"):
        got = backend.extreme_backward(csr, grad, backend.extreme(csr, x, True)[1])
    torch.testing.assert_close(got, reference.extreme_backward(csr, grad, reference.extreme(csr, x, True)[1]))


def test_each_variant_is_checked_once_and_leaves_the_generator_alone(unchecked, monkeypatch, pattern, numbers):
    calls, matrix = [], Matrix(pattern("tall"))
    monkeypatch.setattr(spmm, "spmm", lambda *arguments: calls.append(arguments[0]) or reference.spmm(*arguments[:3]))
    x = numbers(matrix.csr.num_columns, 4)
    state = torch.get_rng_state()
    for features in (x, x, x.double(), x[:, :2].contiguous(), x):
        backend.spmm(matrix, features, None)
    assert [call is matrix for call in calls] == [False, True, True, False, True, False, True, True]
    assert torch.equal(state, torch.get_rng_state())


def test_running_out_of_memory_is_not_a_kernels_fault(unchecked, monkeypatch, pattern, numbers):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(spmm, "spmm", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        backend.spmm(Matrix(pattern("one edge")), numbers(1, 4), None)
    assert False not in guard._verdicts.values()


LAYERS = {
    "gcn": lambda: nn.GCNConv(5, 4),
    "sage max": lambda: nn.SAGEConv(5, 4, aggr="max"),
    "gat": lambda: nn.GATConv(5, 2, heads=2, dropout=0.3, edge_dim=3),
    "gatv2": lambda: nn.GATv2Conv(5, 2, heads=2, dropout=0.3, edge_dim=3),
    "transformer": lambda: nn.TransformerConv(5, 2, heads=2, dropout=0.3),
}


def check_layer(name, edge_index, nodes, device):
    """Strided features, and a gradient for every input and parameter."""
    graph = Graph.from_edge_index(edge_index.to(device), nodes).with_stream(3)
    extra = {"gcn": [torch.rand(graph.num_edges)], "gat": [torch.randn(graph.num_edges, 3)]}
    inputs = [torch.randn(5, nodes).T, *extra.get(name.removesuffix("v2"), [])]
    layer, grad, results = LAYERS[name]().to(device), torch.randn(4, nodes).T.to(device), []
    for choice in ("gpu", "reference"):
        own, leaves = copy.deepcopy(layer), [tensor.to(device).detach().requires_grad_() for tensor in inputs]
        out = own(noise.dropout(leaves[0], graph.keys, 0.2, 1, backend=choice), graph.with_backend(choice), *leaves[1:])
        out.backward(grad)
        results.append([out, *(tensor.grad for tensor in (*leaves, *own.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_the_reference(name, device):
    check_layer(name, torch.randint(9, (2, 25)), 10, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcn", "transformer"])
def test_layers_match_the_reference_on_tiles(name, device, small_tiles, unchecked):
    check_layer(name, (torch.rand(40, 40) < 0.5).nonzero().T, 40, device)
    assert {tile_spmm.spmm, tile_attention.attention_backward} & {path[0] for path, _ in guard._verdicts}


@pytest.mark.parametrize("nodes", [0, 3])
@pytest.mark.parametrize("name", ["sage max", "transformer"])
def test_layers_take_a_graph_without_edges(name, nodes, device):
    check_layer(name, torch.empty(2, 0, dtype=torch.int64), nodes, device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_follow_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        check_layer("gatv2", torch.randint(500, (2, 20_000)), 500, torch.device("cuda:0"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_follow_their_tensors_device():
    check_layer("gatv2", torch.randint(9, (2, 25)), 10, torch.device("cuda:1"))
