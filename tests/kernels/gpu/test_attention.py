from dataclasses import replace

import pytest
import torch

from halograph.kernels import hashing, reference
from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.gpu import attention, tile_attention

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
TENSORS = ("value", "source", "destination", "edge", "att")
SCORES = pytest.mark.parametrize("score", ["gat", "gatv2", "dot"])


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
def problem_on(numbers, device):
    def build(csr, score, heads, channels, dtype, extras=""):
        wide = accumulation_dtype(dtype)

        def terms(rows):
            return numbers(rows, heads, dtype=wide) if score == "gat" else numbers(rows, heads, channels, dtype=dtype)

        keys = torch.arange(max(csr.num_rows, csr.num_columns), device=device)
        words = hashing.words_of_edges(torch.arange(csr.num_edges, device=device)) if "keys" in extras else None
        return Attention(
            score,
            numbers(csr.num_columns, heads, channels, dtype=dtype),
            None if score == "gatv2" else terms(csr.num_columns),
            terms(csr.num_rows),
            terms(csr.num_edges) if "edges" in extras else None,
            numbers(heads, channels, dtype=wide) / channels**0.5 if score == "gatv2" else None,
            0.3,
            hashing.edge_mask(keys, csr.num_columns, csr.num_rows, 0.4, 7, words) if "dropout" in extras else None,
        )

    return build


def in_float64(problem):
    present = [name for name in TENSORS if getattr(problem, name) is not None]
    return replace(problem, **{name: getattr(problem, name).double() for name in present})


@pytest.fixture
def check(numbers, assert_matches):
    def run(kernels, csr, problem, *layout):
        dtype, exact = problem.value.dtype, in_float64(problem)
        out, log_sum = kernels.attention(csr, problem, *layout)
        expected, expected_log_sum = reference.attention(csr, exact)
        assert (out.dtype, log_sum.dtype) == (dtype, accumulation_dtype(dtype))
        assert_matches(out, expected, dtype, "out")
        assert_matches(log_sum, expected_log_sum, log_sum.dtype, "log_sum")

        grad = numbers(*out.shape, dtype=dtype)
        got = kernels.attention_backward(csr, problem, out, log_sum, grad, *layout, *layout)
        wanted = reference.attention_backward(csr, exact, out.double(), expected_log_sum, grad.double())
        for name, ours, theirs in zip(TENSORS, got, wanted, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert ours.dtype == getattr(problem, name).dtype
                assert_matches(ours, theirs, dtype, name)
        if out.is_cuda:  # a race would show as a difference between runs
            assert torch.equal(out, kernels.attention(csr, problem, *layout)[0])
            again = kernels.attention_backward(csr, problem, out, log_sum, grad, *layout, *layout)
            assert all(ours is None or torch.equal(ours, other) for ours, other in zip(got, again, strict=True))

    return run


@SCORES
@pytest.mark.parametrize(
    ("graph", "heads", "channels", "dtype", "layout", "extras"),
    [
        ("block", 3, 7, F32, "neighbours", "edges dropout keys"),
        ("one edge", 1, 1, F64, "features", ""),
        slow("tall", 4, 16, F32, "neighbours", ""),
        slow("star", 2, 4, F64, "neighbours", "edges dropout"),
        slow("block", 2, 4, F32, "features", "dropout keys"),
        slow("tall", 1, 47, BF16, "features", "dropout"),
        slow("block", 2, 1, F16, "features", "edges"),
        slow("tall", 1, 300, F32, "neighbours", "edges"),
    ],
    ids=str,
)
def test_attention(check, pattern, problem_on, score, graph, heads, channels, dtype, layout, extras):
    csr = pattern(graph)
    check(attention, csr, problem_on(csr, score, heads, channels, dtype, extras), layout)


@pytest.mark.parametrize(
    ("graph", "heads", "channels", "dtype", "extras"),
    [
        ("dense", 1, 7, F32, "dropout"),
        ("one edge", 2, 1, F32, ""),
        slow("dense", 4, 16, F32, ""),
        slow("dense", 2, 32, F16, "dropout"),
        slow("dense", 1, 47, BF16, ""),
        slow("dense", 2, tile_attention.WIDEST_HEAD, F32, "dropout"),
    ],
    ids=str,
)
def test_tile_attention(check, pattern, problem_on, graph, heads, channels, dtype, extras):
    csr = pattern(graph)
    check(tile_attention, csr, problem_on(csr, "dot", heads, channels, dtype, extras))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kernels", "graph", "layout"),
    [(attention, "block", ("neighbours",)), slow(tile_attention, "dense", ())],
    ids=["rows", "tiles"],
)
def test_huge_equal_scores_give_the_mean(pattern, problem_on, assert_matches, kernels, graph, layout, sign):
    csr = pattern(graph)
    problem = problem_on(csr, "dot", 1, 4, F32)
    problem.source.fill_(2.0**15)
    problem.destination.fill_(sign * 2.0**15)
    out, log_sum = kernels.attention(csr, problem, *layout)
    assert_matches(out, reference.attention(csr, in_float64(problem))[0], F32)
    gradients = kernels.attention_backward(csr, problem, out, log_sum, torch.ones_like(out), *layout, *layout)
    assert all(gradient.isfinite().all() for gradient in gradients[:3])


@pytest.mark.slow
@SCORES
def test_a_node_without_edges_may_hold_nan(check, pattern, problem_on, score):
    csr = pattern("block")
    problem = problem_on(csr, score, 3, 7, F32, "edges dropout")
    problem.value[-1] = problem.destination[-1] = float("nan")
    check(attention, csr, problem, "neighbours")
