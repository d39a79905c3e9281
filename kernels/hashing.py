"""The hash behind every dropout mask, in plain torch. Each back end has its own copy of `draw`, equal bit for bit.

A node's key and the stream are mixed once, in 64 bits, into two 32-bit words. A draw then needs only 32-bit
arithmetic, which vectorises on a CPU and is cheap on a GPU. It takes both words of one node for a feature, or the
source's first and the destination's second for an edge, and a counter: the channel or head.

An edge with a key has a word of its own, which is xored into its source's, so that parallel edges draw apart. That word
does not depend on the stream, so a graph derives it once.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

DRAW_BITS = 24
# Keeps a self loop's attention mask apart from its node's feature mask, should both be given one stream.
_EDGE_SALT = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class Mask:
    """A dropout mask that is never stored. Its words are made on first use, as a GPU kernel makes its own."""

    keys: Tensor  # int64: one for each row of features, or for each node on the larger side of a graph
    seed: int  # the stream, mixed, as a signed 64-bit number
    sizes: tuple[int, int]  # of `first` and `second`
    threshold: int  # in [0, 2^24]; a draw below it is dropped
    scale: float  # 1 / (1 - p), the factor on what is kept
    edge_words: Tensor | None = None  # int32: one for each edge that the mask is used on, where edges have keys

    @cached_property
    def _words(self) -> tuple[Tensor, Tensor]:
        """The low and high halves of each node's 64-bit state."""
        state = _mix64(self.keys ^ self.seed)
        return state.int(), (state >> 32).int()

    @property
    def first(self) -> Tensor:
        """int32, the bits of an unsigned number: a word for each row of features, or for each source."""
        return self._words[0][: self.sizes[0]]

    @property
    def second(self) -> Tensor:
        """As `first`, for each row of features, or for each destination."""
        return self._words[1][: self.sizes[1]]


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _shift(x: Tensor, by: int) -> Tensor:
    """A logical shift to the right, which torch lacks for signed integers."""
    return (x >> by) & ((1 << 8 * x.element_size() - by) - 1)


def _mix64(x: Tensor) -> Tensor:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    x = x + _signed(0x9E3779B97F4A7C15, 64)
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB, 64)
    return x ^ _shift(x, 31)


def _seed(stream: int) -> int:
    """`_mix64` of one number, without the cost of sixteen tensor operations."""
    x = (stream + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return _signed(x ^ x >> 31, 64)


def draw(first: Tensor, second: Tensor, counter: Tensor) -> Tensor:
    """Uniform on [0, 2^24), from int32 tensors that broadcast. The multipliers are those of Wellons's triple32."""
    x = first + counter * _signed(0x9E3779B9, 32)
    x = (x ^ _shift(x, 17)) * _signed(0xED5AD4BB, 32)
    x = x ^ second
    x = (x ^ _shift(x, 11)) * _signed(0xAC4C1B51, 32)
    x = (x ^ _shift(x, 15)) * _signed(0x31848BAB, 32)
    return _shift(x, 32 - DRAW_BITS)


def _mask(keys: Tensor, sizes: tuple[int, int], p: float, stream: int) -> Mask:
    return Mask(keys, _seed(stream), sizes, round(p * (1 << DRAW_BITS)), 1 / (1 - p) if p < 1 else 0.0)


def feature_mask(keys: Tensor, p: float, stream: int) -> Mask:
    return _mask(keys, (keys.shape[0], keys.shape[0]), p, stream)


def words_of_edges(edge_keys: Tensor) -> Tensor:
    return _mix64(edge_keys).int()


def edge_mask(
    keys: Tensor, num_src: int, num_dst: int, p: float, stream: int, edge_words: Tensor | None = None
) -> Mask:
    """`keys` covers the larger side of the graph."""
    return replace(_mask(keys, (num_src, num_dst), p, stream ^ _EDGE_SALT), edge_words=edge_words)


def edge_factors(mask: Mask, sources: Tensor, destinations: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """[edges, heads]: 0 for a dropped weight, and the scale for a kept one."""
    counter = torch.arange(heads, dtype=torch.int32, device=sources.device)
    first = mask.first[sources] if mask.edge_words is None else mask.first[sources] ^ mask.edge_words
    draws = draw(first[:, None], mask.second[destinations, None], counter)
    return (draws >= mask.threshold).to(dtype) * mask.scale
