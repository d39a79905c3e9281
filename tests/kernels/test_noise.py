"""Dropout masks: what they depend on, and their statistics."""

import pytest
import torch

from halograph.kernels import Graph, hashing, nn
from halograph.kernels.backend import STORAGE_DTYPES
from halograph.kernels.noise import dropout
from support.kernel_cases import GRAPHS, normal

SIDE = 1024


def feature_mask(keys, stream, p=0.5):
    return (dropout(torch.ones(len(keys), SIDE), keys, p, stream) != 0).double()


def edge_mask(stream, heads=1):
    """[heads, destinations, sources] on a complete graph."""
    mask = hashing.edge_mask(torch.arange(SIDE), SIDE, SIDE, 0.5, stream)
    pairs = torch.arange(SIDE * SIDE)
    return hashing.edge_factors(mask, pairs % SIDE, pairs // SIDE, heads, torch.float64).T.view(heads, SIDE, SIDE) / 2


def assert_independent(first, second):
    """Fair coins agree half the time, here to five standard deviations."""
    assert abs(float((first == second).double().mean()) - 0.5) < 2.5 / first.numel() ** 0.5


def assert_fair_coins(mask):
    assert_independent(mask, torch.ones_like(mask))
    signs = 2 * mask - 1
    for lines in (signs, signs.T):
        # For every pair of lines at once: these are standard normal if the entries are independent.
        scores = (lines @ lines.T / SIDE**0.5)[~torch.eye(SIDE, dtype=torch.bool)]
        assert float(scores.std()) == pytest.approx(1, abs=0.01)
        assert float(scores.abs().max()) < 6
        assert float((lines.sum(1) / SIDE**0.5).std()) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("step", [1, 2**32, 0x9E3779B9], ids=["consecutive", "high bits", "the counter's stride"])
def test_feature_masks_of_regular_keys_look_like_fair_coins(step):
    assert_fair_coins(feature_mask(torch.arange(SIDE) * step, 0))


def test_edge_masks_look_like_fair_coins():
    first, second = edge_mask(0, heads=2)
    assert_fair_coins(first)
    assert_independent(first, second)
    assert_independent(first.triu(1)[: SIDE // 2, SIDE // 2 :], first.T[: SIDE // 2, SIDE // 2 :])
    assert_independent(first, edge_mask(1)[0])
    assert_independent(first.diagonal(), feature_mask(torch.arange(SIDE), 0)[:, 0])


@pytest.mark.parametrize("other", [1, 2**32, 2**62])
def test_streams_are_independent(other):
    assert_independent(feature_mask(torch.arange(SIDE), 0), feature_mask(torch.arange(SIDE), other))


@pytest.mark.parametrize("p", [0, 0.01, 0.3, 0.9, 1])
def test_the_share_dropped(p):
    dropped = 1 - float(feature_mask(torch.arange(SIDE), 3, p).mean())
    assert dropped == pytest.approx(p, abs=5 * (p * (1 - p)) ** 0.5 / SIDE)


def test_the_hash_is_pinned_to_plain_integer_arithmetic():
    """A change would alter every seeded run, and what a resumed one continues with."""

    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def draw(state, channel):
        x = (state + channel * 0x9E3779B9) % 2**32
        x = (x ^ x >> 17) * 0xED5AD4BB % 2**32 ^ state >> 32
        x = (x ^ x >> 11) * 0xAC4C1B51 % 2**32
        return (x ^ x >> 15) * 0x31848BAB % 2**32 >> 8

    keys, stream = [0, -1, 2**63 - 1, -(2**63)], 2**63 - 5
    expected = [[draw(mix(key % 2**64 ^ mix(stream)), c) >= 2**23 for c in range(SIDE)] for key in keys]
    assert feature_mask(torch.tensor(keys), stream).bool().tolist() == expected


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_a_mask_follows_keys_and_channels_alone(dtype):
    keys, rows = torch.arange(50) * 977, torch.tensor([41, 3, 3, 17])
    x = torch.ones(13, 4, dtype=dtype).T.requires_grad_()
    out = dropout(x, keys[rows], 0.75, 9)
    assert torch.equal(out.double(), 4 * feature_mask(keys, 9, 0.75)[rows, :13])
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"p": 1.5}, ValueError, "between 0 and 1"),
        ({"stream": -1}, ValueError, "stream"),
        ({"stream": 2**63}, ValueError, "stream"),
        ({"keys": torch.arange(2)}, ValueError, "each row of x"),
        ({"keys": torch.zeros(3)}, TypeError, "int64"),
        ({"x": torch.ones(3)}, ValueError, "rows, channels"),
        ({"backend": "fast"}, ValueError, "unknown back end"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        dropout(**{"x": torch.ones(3, 2), "keys": torch.arange(3), "p": 0.5, "stream": 0} | change)


@pytest.mark.parametrize("kind", [nn.GATConv, nn.GATv2Conv, nn.TransformerConv])
def test_attention_dropout_follows_the_stream_or_else_torchs_generator(kind):
    layer, x = kind(4, 4, heads=2, dropout=0.5).double(), normal(30, 4)
    graph = Graph.from_edge_index(GRAPHS["empty rows"][0], 30)
    assert torch.equal(layer(x, graph.with_stream(1)), layer(x, graph.with_stream(1)))
    assert not torch.equal(layer(x, graph.with_stream(1)), layer(x, graph.with_stream(2)))
    torch.manual_seed(0)
    first, second = layer(x, graph), layer(x, graph)
    torch.manual_seed(0)
    assert torch.equal(layer(x, graph), first)
    assert not torch.equal(first, second)
    assert torch.equal(layer.eval()(x, graph), layer(x, graph.with_stream(1)))


def test_gat_returns_the_dropped_weights_that_it_used():
    torch.manual_seed(0)
    layer, x = nn.GATConv(4, 4, heads=2, dropout=0.5, bias=False).double(), normal(30, 4)
    out, ((sources, destinations), weights) = layer(x, GRAPHS["empty rows"][0], return_attention_weights=True)
    assert 0.4 < (weights == 0).double().mean() < 0.6
    messages = weights[..., None] * layer.lin(x).view(30, 2, 4)[sources]
    torch.testing.assert_close(out, torch.zeros_like(out).index_add(0, destinations, messages.flatten(1)))
