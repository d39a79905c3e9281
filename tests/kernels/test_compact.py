"""Compact rows stand for their dense matrix. tests/kernels/test_cpu_kernels.py has their kernels."""

import pytest
import torch

from halograph.kernels import Graph, nn
from halograph.kernels.compact import BitRows, SparseRows
from halograph.kernels.nn.arguments import block_rows
from halograph.kernels.nn.linear import Linear
from support.kernel_cases import COMPACT_FORMS, GRAPHS, TOLERANCES, assert_same, compact_rows, normal, results

WIDTH = 90
LAYERS = {
    "gcn": lambda: nn.GCNConv(WIDTH, 8),
    **{aggr: lambda aggr=aggr: nn.SAGEConv(WIDTH, 8, aggr) for aggr in ("sum", "mean", "min", "max")},
    "sage with a projection": lambda: nn.SAGEConv(WIDTH, 8, project=True),
    "gin": lambda: nn.GINConv(torch.nn.Linear(WIDTH, 8)),
    "gat": lambda: nn.GATConv(WIDTH, 4, heads=2, residual=True),
    "gatv2": lambda: nn.GATv2Conv(WIDTH, 4, heads=2),
    "transformer": lambda: nn.TransformerConv(WIDTH, 4, heads=2),
}


def test_the_two_forms_by_hand():
    expected = torch.tensor([[0, 2, 0, 0, 0, 0, 0, 0, 2], [0] * 9, [3, 0, 0, 0, 0, 0, 0, 0, 0.0]])
    scale, offsets = torch.tensor([2.0, 5, 3]), torch.tensor([0, 2, 2, 3])
    bits = torch.tensor([[2, 255], [0, 0], [1, 2]], dtype=torch.uint8)
    assert torch.equal(BitRows(bits, 9, torch.float32, scale).dense(), expected)
    columns = torch.tensor([8, 1, 0], dtype=torch.int32)
    assert torch.equal(SparseRows(offsets, columns, None, 9, torch.float32, scale).dense(), expected)
    assert torch.equal(SparseRows(offsets, columns, torch.tensor([2, 2, 3]), 9, torch.float32).dense(), expected)


@pytest.mark.parametrize("form", COMPACT_FORMS)
def test_rows_are_selected_as_a_tensor_s(form):
    x = compact_rows(form, 12, WIDTH)
    assert x.shape == x.dense().shape == (12, WIDTH)
    for rows in (slice(5), slice(3, 9), slice(-2, None), slice(7, 3), slice(99)):
        assert torch.equal(x[rows].dense(), x.dense()[rows])
    for index in (torch.tensor([11, 1, 0, 11]), torch.tensor([], dtype=torch.int64)):
        assert torch.equal(x.index_select(0, index).dense(), x.dense()[index])


@pytest.mark.parametrize("form", ["scaled values", "many scaled bits"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_takes_them(name, form):
    edge_index, *sizes = GRAPHS["block"]
    torch.manual_seed(0)
    graph, layer = Graph.from_edge_index(edge_index, sizes), LAYERS[name]().double()
    x, parameters = compact_rows(form, graph.num_src, WIDTH), dict(layer.named_parameters())
    expected = results(layer(x.dense(), graph), parameters)
    for given in (x, (x, x[: graph.num_dst]), block_rows(x, graph)):
        assert_same(results(layer(given, graph), parameters), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", COMPACT_FORMS)
def test_sixteen_bit_rows_meet_float32_weights_under_autocast(form, dtype):
    torch.manual_seed(0)
    x, layer = compact_rows(form, 30, WIDTH, dtype), Linear(WIDTH, 8)
    with torch.autocast("cpu", dtype):
        actual, expected = (results(layer(rows), dict(layer.named_parameters())) for rows in (x, x.dense()))
    assert actual["out"].dtype == dtype and actual["d weight"].dtype == torch.float32
    assert_same(actual, expected, TOLERANCES[dtype])


@pytest.mark.parametrize(("rows", "width"), [(0, WIDTH), (1, 1)])
def test_no_rows_and_full_rows_take_the_dense_product(rows, width):
    x, inputs = compact_rows("ones", rows, width), {"weight": normal(3, width).requires_grad_()}
    assert_same(results(x.linear(**inputs), inputs), results(x.dense() @ inputs["weight"].T, inputs))


def test_second_derivatives():
    x = compact_rows("many scaled bits", 5, 11)
    assert torch.autograd.gradgradcheck(x.linear, (normal(2, 11).requires_grad_(), normal(2).requires_grad_()))


@pytest.mark.parametrize(
    ("offsets", "columns", "error", "text"),
    [
        ([0, 1, 2], [0, 50], IndexError, "width 50 have an entry in column 50"),
        ([0, 1, 2], [-1, 0], IndexError, "column -1"),
        ([0, 9, 2], [0, 1], ValueError, "never fall"),
        ([0, 1, 3], [0, 1], ValueError, "end at"),
    ],
)
def test_a_wrong_list_never_reaches_a_kernel(offsets, columns, error, text):
    x = SparseRows(torch.tensor(offsets), torch.tensor(columns, dtype=torch.int32), None, 50, torch.float32)
    for use in (x.dense, lambda: x.linear(torch.ones(8, 50)), lambda: x.dropped(torch.arange(2), 0.5, 0)):
        with pytest.raises(error, match=text):
            use()


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"uint8 \[rows, 2\]"):
        BitRows(torch.zeros(3, 1, dtype=torch.uint8), 9, torch.float32)
    with pytest.raises(ValueError, match=r"shape \[outputs, 90\]"):
        compact_rows("ones", 3, WIDTH).linear(normal(8, WIDTH - 1))
