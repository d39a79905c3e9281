import pytest
import torch

from halograph.kernels import hashing, reference
from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import cusparse, dropout, extreme, spmm, tile_spmm, tiles

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
FACTORS = ("values", "row_scale", "column_scale", "diagonal")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


CASES = pytest.mark.parametrize(
    ("graph", "width", "dtype", "layout"),
    [
        ("block", 7, F32, "neighbours"),
        ("tall", 47, BF16, "features"),
        ("one edge", 1, F64, "neighbours"),
        slow("star", 16, F32, "neighbours"),
        slow("star", 1, F16, "features"),
        slow("block", 300, F32, "features"),
        slow("tall", 300, F64, "neighbours"),
        slow("block", 64, F16, "neighbours"),
    ],
    ids=str,
)


@pytest.fixture
def check_product(pattern, numbers, assert_matches):
    def check(function, graph, width, dtype, factors, *settings):
        csr, wide = pattern(graph), accumulation_dtype(dtype)
        sizes = (csr.num_edges, csr.num_rows, csr.num_columns, min(csr.num_rows, csr.num_columns))
        parts = {name: numbers(size, dtype=wide) for name, size in zip(FACTORS, sizes, strict=True) if name in factors}
        matrix = Matrix(csr, **parts)
        exact = Matrix(csr, **{name: part.double() for name, part in parts.items()})
        bias = numbers(width, dtype=wide)
        for ours, theirs, offset in ((matrix, exact, bias), (matrix.transposed, exact.transposed, None)):
            x = numbers(ours.csr.num_columns, width, dtype=dtype)
            got = function(ours, x, offset, *settings)
            assert got.dtype == dtype
            assert_matches(got, reference.spmm(theirs, x.double(), offset), dtype)
            assert function is cusparse.spmm or torch.equal(got, function(ours, x, offset, *settings))

    return check


@CASES
def test_spmm(check_product, graph, width, dtype, layout):
    check_product(spmm.spmm, graph, width, dtype, FACTORS if layout == "neighbours" else (), layout)


@pytest.mark.parametrize("factors", [(), FACTORS], ids=["plain", "scaled"])
@pytest.mark.parametrize(("graph", "width", "dtype"), [("block", 7, F32), ("tall", 1, F32), ("star", 47, F64)], ids=str)
def test_cusparse_ignores_autocast(check_product, device, graph, width, dtype, factors):
    with torch.autocast(device.type, torch.bfloat16):
        check_product(cusparse.spmm, graph, width, dtype, factors)


@pytest.mark.parametrize(
    ("graph", "width", "dtype", "factors"),
    [
        ("dense", 7, F32, FACTORS),
        ("one edge", 1, BF16, ()),
        slow("dense", 64, F32, ()),
        slow("dense", 130, F16, FACTORS[1:]),
        slow("dense", 47, BF16, FACTORS),
    ],
    ids=str,
)
def test_tile_spmm(check_product, graph, width, dtype, factors):
    check_product(tile_spmm.spmm, graph, width, dtype, factors)


def test_tiles_hold_exactly_the_edges(pattern):
    csr = pattern("dense")
    packed = tiles.pack(csr)
    slots, members = (packed.words[:, None] >> torch.arange(32, device=csr.offsets.device) & 1).nonzero().T
    found = (packed.windows.rows()[slots] * 32 + members) * csr.num_columns + packed.windows.columns[slots]
    assert torch.equal(found.sort().values, (csr.rows() * csr.num_columns + csr.columns).sort().values)


def test_density_counts_the_cells_of_whole_tiles(device):
    offsets, columns = torch.arange(0, 33 * 40, 40, device=device), torch.arange(40, device=device).int().repeat(32)
    assert tiles.pack(Csr(offsets, columns, 1000)).density == 40 / 64


def test_parallel_edges_are_not_tiled(pattern):
    with pytest.raises(ValueError, match="parallel edges"):
        tiles.tiles_of(pattern("block"))


@CASES
def test_edge_dot(pattern, numbers, assert_matches, graph, width, dtype, layout):
    csr = pattern(graph)
    by_row, by_column = numbers(csr.num_rows, width, dtype=dtype), numbers(csr.num_columns, width, dtype=dtype)
    got = spmm.edge_dot(csr, by_row, by_column, layout)
    assert got.dtype == accumulation_dtype(dtype)
    assert_matches(got, reference.edge_dot(csr, by_row.double(), by_column.double()), got.dtype)


@CASES
@pytest.mark.parametrize("largest", [True, False], ids=["max", "min"])
def test_extreme_with_ties_infinities_and_nan(pattern, numbers, assert_matches, graph, width, dtype, layout, largest):
    csr = pattern(graph)
    x = numbers(csr.num_columns, width, dtype=dtype).round()
    if width > 3:
        x[:, 1], x[:, 2], x[1::2, 3] = float("inf"), float("-inf"), float("nan")
    out, winners = extreme.extreme(csr, x, largest, layout)
    expected, expected_winners = reference.extreme(csr, x, largest)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(winners, expected_winners)
    grad = numbers(csr.num_rows, width, dtype=dtype)
    got = extreme.extreme_backward(csr, grad, winners, layout)
    assert_matches(got, reference.extreme_backward(csr, grad.double(), winners), dtype)


@pytest.mark.parametrize(
    ("width", "dtype", "p"), [(1, F32, 0.5), (47, F64, 0.3), (300, F32, 0.9), (64, BF16, 0.5), (7, F16, 1.0)], ids=str
)
def test_dropout_equals_the_reference_bit_for_bit(numbers, device, width, dtype, p):
    x = numbers(21, width, dtype=dtype)
    mask = hashing.feature_mask(torch.randint(-(2**62), 2**62, (21,)).to(device), p, stream=5)
    assert torch.equal(dropout.dropout(x, mask), reference.dropout(x, mask))


def test_dropout_takes_strided_keys(numbers, device):
    x, mask = numbers(9, 8), hashing.feature_mask(torch.arange(18, device=device)[::2], 0.5, stream=1)
    assert torch.equal(dropout.dropout(x, mask), reference.dropout(x, mask))


def test_rows_past_two_billion_elements_are_found(device):
    """On the CPU the table's untouched pages take no memory."""
    rows, width = 2**25 + 2, 64
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GB of free GPU memory")
    x = torch.empty(rows, width, dtype=F16, device=device)
    x[-1] = torch.arange(width)
    csr = Csr(torch.tensor([0, 1], device=device), torch.tensor([rows - 1], device=device).int(), rows)
    assert torch.equal(spmm.spmm(Matrix(csr), x, None, "features"), x[-1:])
    assert torch.equal(tile_spmm.spmm(Matrix(csr), x, None), x[-1:])
    assert torch.equal(extreme.extreme(csr, x, True, "features")[0], x[-1:])
    assert spmm.edge_dot(csr, torch.ones_like(x[-1:]), x, "features").item() == sum(range(width))
