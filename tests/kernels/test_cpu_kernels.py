"""The C++ kernels against the plain-torch back end in float64. The sanitizer test runs this file too."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.kernels import Graph, dense, functional, grouped, indexing, reference
from halograph.kernels.activation import activate
from halograph.kernels.backend import STORAGE_DTYPES, Attention, accumulation_dtype
from halograph.kernels.cpu import backend, block_gat, combine, native
from halograph.kernels.nn import GATConv
from halograph.kernels.nn.activated import activated
from halograph.kernels.noise import dropout
from support.kernel_cases import (
    COMPACT_FORMS,
    GRAPHS,
    HUB_DEGREE,
    TOLERANCES,
    assert_same,
    assert_threads_change_nothing,
    compact_rows,
    normal,
    results,
)

SCORES = ("gat", "gatv2", "dot")
OPERATORS = ("sum", "mean", "gcn", "weighted", "min", "max", *SCORES, *(f"{score}+edge" for score in SCORES))


@pytest.fixture(autouse=True, scope="module", params=["avx512", "avx2", "portable"])
def instruction_set(request):
    """Also fills every fresh result with NaN or a wild index, so that an element left unwritten shows."""

    empty = native.empty

    def poisoned(dtype, *shape):
        return empty(dtype, *shape).fill_(math.nan if dtype.is_floating_point else min(2**30, torch.iinfo(dtype).max))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALOGRAPH_CPU", request.param)
        patch.setattr(backend, "empty", poisoned)
        patch.setattr(native, "empty", poisoned)
        patch.setattr(dense, "_is_x86", lambda: True)
        if native.instruction_set() != request.param:
            pytest.skip(f"this CPU has no {request.param}")
        yield


def compute(operator, graph, width, dtype, *, stored=None, heads=3, scale=1.0, p=0.3):
    """The results on inputs that `stored` can hold exactly."""
    stored = stored or dtype

    def leaf(*shape, seed, times=1.0):
        return (normal(*shape, seed=seed) * times).to(stored).to(dtype).requires_grad_()

    score, _, with_edge = operator.partition("+")
    if score in SCORES:
        shape = (heads,) if score == "gat" else (heads, width)
        inputs = {
            "value": leaf(graph.num_src, heads, width, seed=1),
            "source": None if score == "gatv2" else leaf(graph.num_src, *shape, seed=2, times=scale),
            "destination": leaf(graph.num_dst, *shape, seed=3),
            "edge": leaf(graph.num_edges, *shape, seed=4) if with_edge else None,
            "att": leaf(heads, width, seed=5, times=scale / math.sqrt(width)) if score == "gatv2" else None,
        }
        stream = torch.tensor(7) if p else None
        return results(functional.attention(graph, Attention(score, **inputs), p=p, stream=stream), inputs)
    inputs = {"x": leaf(graph.num_src, width, seed=1)}
    if operator == "weighted":
        inputs |= {"values": leaf(graph.num_edges, seed=2), "bias": leaf(width, seed=3)}
        return results(functional.spmm(graph, **inputs), inputs)
    if operator == "gcn" and graph.num_dst <= graph.num_src:
        return results(functional.spmm(graph, inputs["x"], "gcn", loops="one"), inputs)
    return results(functional.aggregate(graph, inputs["x"], "sum" if operator == "gcn" else operator), inputs)


def check(operator, graph, width, dtype, tolerance=None, **options):
    actual = compute(operator, graph, width, dtype, **options)
    expected = compute(operator, graph.with_backend("reference"), width, torch.float64, stored=dtype, **options)
    assert actual["out"].dtype == dtype
    assert_same(actual, expected, tolerance or TOLERANCES[dtype])


def graph_named(name, weighted=True):
    edge_index, *sizes = GRAPHS[name]
    return Graph.from_edge_index(edge_index, sizes, weights=normal(edge_index.shape[1]).abs() if weighted else None)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs(name, operator):
    check(operator, graph_named(name, weighted=False), 11, torch.float64, heads=2)
    # At a hub, thousands of rounding errors add up even where the true sum is zero.
    tolerance = 16 * torch.finfo(torch.float32).eps * HUB_DEGREE**0.5 if name == "hubs" else None
    check(operator, graph_named(name), 11, torch.float32, tolerance, heads=2)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_widths_and_dtypes(dtype, operator):
    for width in (1, 7, 8, 16, 17, 47, 64, 65, 300):
        check(operator, graph_named("block"), width, dtype)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.integers(1, 25), st.integers(1, 25), st.integers(0, 150)),
    seed=st.integers(0, 2**16),
    operator=st.sampled_from(OPERATORS),
    width=st.integers(1, 140),
    heads=st.integers(1, 9),
    p=st.sampled_from([0, 0.5, 1]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_random_graphs(sizes, seed, operator, width, heads, p, dtype):
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.stack([torch.randint(size, sizes[2:], generator=generator) for size in sizes[:2]])
    check(operator, Graph.from_edge_index(edge_index, sizes[:2]), width, dtype, heads=heads, p=p)


@pytest.mark.parametrize("operator", [*SCORES, "dot+edge"])
@pytest.mark.parametrize("name", ["parallel edges", "hubs"])
def test_dropout_by_edge_key(name, operator):
    edge_index, *sizes = GRAPHS[name]
    graph = Graph.from_edge_index(edge_index, sizes, edge_keys=torch.arange(edge_index.shape[1]))
    check(operator, graph, 8, torch.float32, 1e-3, heads=2)


@pytest.mark.parametrize("operator", OPERATORS[:6])
def test_hubs_wide_enough_for_every_instruction_set(operator):
    check(operator, graph_named("hubs"), 37, torch.float64)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("heads", [4, 6])
def test_heads_in_fours_of_the_channels_that_have_their_own_code(heads, score):
    for width in (8, 16):
        check(score, graph_named("empty rows"), width, torch.float32, heads=heads)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", ["empty rows", "hubs"])
def test_huge_scores(name, score):
    check(score, graph_named(name), 8, torch.float64, 1e-9, heads=2, scale=3000.0)
    for scale in (3000.0, 1e12):
        single = compute(score, graph_named(name), 8, torch.float32, heads=2, scale=scale)
        assert all(tensor.isfinite().all() for tensor in single.values())
    expected = compute(score, graph_named(name), 8, torch.float64, stored=torch.float32, heads=2, scale=1e12)
    names = ["out"] if score == "gatv2" else ["out", "d value"]  # the others are a rounding error times 1e12
    assert_same({name: single[name] for name in names}, {name: expected[name] for name in names}, 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_accumulate_in_float32(dtype):
    ones = torch.ones(HUB_DEGREE, 8, dtype=dtype)  # a 16-bit sum would stall at 256 or 2048
    total = functional.aggregate(graph_named("hubs"), ones, "sum")[3]
    assert (total == torch.tensor(HUB_DEGREE).to(dtype)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_sixteen_bit_value_is_read_and_rounded_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1)
    graph = Graph.from_edge_index(torch.zeros(2, 1, dtype=torch.int64))
    for factor in (1.0, 1.5, 0.3, 1.0007):
        out = functional.spmm(graph, x, values=torch.tensor([factor]))
        torch.testing.assert_close(out, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("name", ["native", "reference"])
@pytest.mark.parametrize("sources", [5, HUB_DEGREE])
def test_the_smallest_key_takes_a_tie_once(sources, name, reduce):
    keys = torch.randperm(sources, generator=torch.Generator().manual_seed(0)) * 2**50 - 2**51
    twice = torch.arange(sources).repeat(2)
    graph = Graph.from_edge_index(torch.stack([twice, twice * 0]), (sources, 1), keys=keys).with_backend(name)
    x = torch.ones(sources, 11, requires_grad=True)
    functional.aggregate(graph, x, reduce).sum().backward()
    assert torch.equal(x.grad, (keys == keys.min()).float()[:, None].expand_as(x))


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_nan_and_infinity_pass_through_min_and_max(reduce):
    graph, x = graph_named("hubs"), normal(HUB_DEGREE, 19, dtype=torch.float32)
    x[0, 0] = x[2500, 1] = x[4000, 1] = x[4499, 10] = math.nan
    x[7, 2], x[9, 2], x[:, 3], x[:, 4] = math.inf, -math.inf, -math.inf, math.inf
    x.requires_grad_()
    actual, expected = (
        results(functional.aggregate(graph.with_backend(name), x, reduce), {"x": x}) for name in ("native", "reference")
    )
    assert actual["out"][3].isnan().nonzero().flatten().tolist() == [0, 1, 10]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
@pytest.mark.parametrize(("name", "width"), [("hubs", 19), ("block", 3), ("parallel edges", 70), ("no sources", 8)])
def test_sums_over_tied_neighbours(name, width, dtype):
    csr = graph_named(name)._structure.csr
    own, other = (normal(rows, width, seed=rows).round().to(dtype) for rows in (csr.num_rows, csr.num_columns))
    for weights in (None, normal(csr.num_columns, width, seed=1).round().to(accumulation_dtype(dtype))):
        assert torch.equal(*(kernels.sum_matches(csr, own, other, weights) for kernels in (backend, reference)))


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_bit_depends_on_the_run_or_the_threads(operator):
    assert_threads_change_nothing(lambda: compute(operator, graph_named("hubs"), 40, torch.float32, heads=1))


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (49, 16, 16), (50, 600, 47), (2100, 17, 300), (40_000, 2, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dense_products(dtype, shape):
    rows, depth, width = shape
    inputs = {"x": normal(depth, rows).T, "weight": normal(width, depth, seed=1), "bias": normal(width, seed=2)}
    exact = {name: tensor.float().double().requires_grad_() for name, tensor in inputs.items()}
    ours = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in exact.items()}
    expected = results(torch.nn.functional.linear(*exact.values()), exact)
    assert_same(results(dense.linear(**ours), ours), expected, TOLERANCES[dtype])
    assert_threads_change_nothing(lambda: results(dense.linear(**ours), ours))


@pytest.mark.parametrize("shape", [(5, 3, 7), (100, 300, 47), (100, 47, 64)])
def test_products_that_add_to_a_result_or_share_their_input(shape):
    rows, depth, width = shape
    shapes = {"x": (rows, depth), "first": (width, depth), "second": (width, depth), "bias": (width,)}
    inputs = {name: normal(*size, seed=len(name)).requires_grad_() for name, size in shapes.items()}
    x, first, second, bias = inputs.values()
    left, right = dense.linears(x, [(first, bias), (second, None)])
    actual = dense.linear(x, second, bias, left * right)
    assert_same(results(actual, inputs), results(x @ second.T + bias + (x @ first.T + bias) * (x @ second.T), inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("depth", "width"), [(1, 40), (37, 3), (64, 64)])
def test_products_by_group(dtype, depth, width):
    sizes = (1, 1100, 7, 64, 1)
    shapes = {"x": (sum(sizes), depth), "weights": (len(sizes), width, depth), "addend": (sum(sizes), width)}
    exact = {name: normal(*shape, seed=len(name)).float().double().requires_grad_() for name, shape in shapes.items()}
    ours = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in exact.items()}
    x, weights, addend = exact.values()
    expected = addend + torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(sizes), weights, strict=True)])

    def compute():
        return results(grouped.linear(groups=grouped.Groups(sizes), **ours), ours)

    assert_same(compute(), results(expected, exact), TOLERANCES[dtype])
    assert_threads_change_nothing(compute)


def leaves(dtype, **shapes):
    """The same values in float64 and in `dtype`."""
    exact = {name: normal(*shape, seed=len(name)).float().double().requires_grad_() for name, shape in shapes.items()}
    return exact, {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in exact.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("form", COMPACT_FORMS)
def test_products_of_compact_rows(monkeypatch, form, dtype):
    monkeypatch.delattr(dense, "linear")  # so that it cannot fall back
    for rows, width, outputs in ((1, 40, 1), (37, 64, 7), (1100, 75, 24), (70, 601, 150), (5, 7001, 64)):
        x = compact_rows(form, rows, width, dtype)
        exact, ours = leaves(dtype, weight=(outputs, width), bias=(outputs,))
        expected = results(torch.nn.functional.linear(x.dense().double(), *exact.values()), exact)
        assert_same(results(x.linear(**ours), ours), expected, TOLERANCES[dtype])
        if rows > 50:
            assert_threads_change_nothing(lambda x=x, ours=ours: results(x.linear(**ours), ours))


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
@pytest.mark.parametrize("form", COMPACT_FORMS)
def test_dropout_of_compact_rows_is_that_of_dense_rows(form, dtype):
    for rows, width, p in ((0, 9, 0.5), (9, 41, 1.0), (40, 601, 0.3)):
        x, keys, spared = compact_rows(form, rows, width, dtype), torch.arange(rows) * -(2**50), torch.tensor([0, 7])
        expected = dropout(x.dense(), keys, p, 2**63 - 1, backend="reference")
        assert torch.equal(x.dropped(keys, p, 2**63 - 1).dense(), expected)
        expected[:, spared] = x.dense()[:, spared]
        assert torch.equal(x.dropped(keys, p, 2**63 - 1, spared).dense(), expected)


ACTIVATIONS = {None: lambda x: x, "relu": torch.relu, "elu": torch.nn.functional.elu}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["relu", "elu"])
def test_activations_are_torch_s_to_the_last_places(activation, dtype):
    sizes = torch.logspace(-30, 3, 1001, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, math.inf, -math.inf, math.nan], dtype=dtype)])[None].requires_grad_()
    actual, expected = activate(x, activation), ACTIVATIONS[activation](x)
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
    grads = [results(out, {"x": x})["d x"][:, :-1] for out in (actual, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_products_combined_with_their_activation(activation, dtype):
    for rows, width, depth, second in ((1, 8, 3, 0), (49, 112, 10, 24), (1700, 32, 16, 80)):
        shapes = {"x": (rows, depth), "weight": (width, depth), "bias": (width,)}
        exact, ours = leaves(
            dtype, **shapes, **({"other": (rows, second), "another": (width, second)} if second else {})
        )
        # Outside whole vectors, an x that needs a gradient takes another path.
        constants = [each.pop("x").detach() if depth % 8 else each["x"] for each in (exact, ours)]
        total = (
            constants[0] @ exact["weight"].T + exact["bias"] + (exact["other"] @ exact["another"].T if second else 0)
        )
        terms = [(constants[1], ours["weight"])] + ([(ours["other"], ours["another"])] if second else [])
        assert combine.suits(terms, ours["bias"])

        def compute(terms=terms, ours=ours):
            return results(combine.combine(terms, ours["bias"], activation), ours)

        assert_same(compute(), results(ACTIVATIONS[activation](total), exact), TOLERANCES[dtype])
    assert_threads_change_nothing(compute)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("sizes", "depth", "heads", "channels", "options", "activation"),
    [
        ((40, 7, 120), 10, 4, 32, {}, "elu"),
        ((9, 5, 0), 3, 1, 2, {"add_self_loops": False, "bias": False}, None),
        ((90, 50, 70), 120, 6, 5, {"add_self_loops": False, "dropout": 0.4}, "relu"),
        ((2000, 900, 3000), 16, 5, 16, {"dropout": 0.4, "negative_slope": 0.05}, "elu"),
    ],
)
@pytest.mark.parametrize("first", ["aggregates", "projects"])
def test_attention_in_one_kernel(monkeypatch, first, sizes, depth, heads, channels, options, activation, dtype):
    monkeypatch.setattr(block_gat, "is_cheaper", lambda *_: first == "aggregates")
    monkeypatch.setattr(block_gat, "suits_projected", lambda *_: first == "projects")
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.stack([torch.randint(size, sizes[2:], generator=generator) for size in sizes[:2]])
    graph = Graph.from_edge_index(edge_index, sizes[:2], edge_keys=torch.arange(sizes[2])).with_stream(5)
    layer = GATConv(depth, channels, heads, **options)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = normal(*parameter.shape, seed=seed, dtype=torch.float32) * 0.3
    exact, ours = leaves(dtype, x=(sizes[0], depth))
    out = ACTIVATIONS[activation](layer.double()(exact["x"], graph.with_backend("reference")))
    expected = results(out, exact | dict(layer.named_parameters()))
    monkeypatch.delattr(functional, "attention")  # so that it cannot fall back
    parameters = dict(layer.to(dtype).named_parameters())

    def compute():
        return results(activated(layer, ours["x"], graph, activation), ours | parameters)

    assert_same(compute(), expected, TOLERANCES[dtype])
    assert_threads_change_nothing(compute)
    del expected["d x"]
    assert_same(
        results(activated(layer, ours["x"].detach(), graph, activation), parameters), expected, TOLERANCES[dtype]
    )


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_dropout_equals_the_reference(dtype):
    for rows, width in ((0, 5), (3, 0), (9, 1), (9, 7), (9, 8), (900, 47), (9, 300)):
        x, keys = normal(rows, width, dtype=dtype), torch.arange(rows) * -(2**50)
        assert torch.equal(dropout(x, keys, 0.3, 2**63 - 1), dropout(x, keys, 0.3, 2**63 - 1, backend="reference"))


@pytest.mark.parametrize("name", [*GRAPHS, "large enough for threads"])
def test_index_builders_equal_their_sorting_versions(name):
    generator = torch.Generator().manual_seed(0)
    (sources, destinations), num_src, num_dst = GRAPHS.get(name) or (
        torch.randint(300, (2, 140_000), generator=generator),
        300,
        300,
    )

    def both(function, *args, **options):
        actual = function(*args, **options)
        torch.testing.assert_close(actual, function.__wrapped__(*args, **options), rtol=0, atol=0)
        return actual

    offsets, columns, _ = both(indexing.compress, destinations.contiguous(), sources.contiguous(), num_dst)
    both(indexing.transpose, offsets, columns, num_src, with_slots=True)
    loops = both(indexing.count_loops, offsets, columns)
    for added in (0, min(num_src, num_dst)):
        both(indexing.replace_loops, offsets, columns, loops, added, with_slots=True)
    keys = torch.randint(-50, 50, (num_src,), generator=generator)
    in_order = both(indexing.sort_rows, offsets, columns, keys)
    assert indexing.sort_rows(offsets, in_order, keys) is in_order
    changed = sources.clone()
    assert both(indexing.same, sources, changed)
    changed[-1:] += 1
    assert both(indexing.same, sources, changed) == (len(sources) == 0)


def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel():
    graph = graph_named("block")
    with pytest.raises(ValueError, match=r"shape \[40, 8\]"):
        torch.ops.halograph.spmm(torch.ones(39, 8), None, None, graph._handle, "sum", "given", False, 7, "native")


def test_the_hub_case_is_cut_into_pieces():
    assert 2 * native.load().PIECE_EDGES < HUB_DEGREE
