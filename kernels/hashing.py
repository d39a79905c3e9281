"""The hash behind every dropout mask, in plain torch. Each back end has its own copy of `draw`, equal bit for bit.

A node's key and the stream are mixed once, in 64 bits, into two 32-bit words. A draw then needs only 32-bit
arithmetic, which vectorises on a CPU and is cheap on a GPU. It takes both words of one node for a feature, or the
source's first and the destination's second for an edge, and a counter: the channel or head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

DRAW_BITS = 24
# Keeps a self loop's attention mask apart from its node's feature mask, should both be given one stream.
_EDGE_SALT = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class Mask:
    """A dropout mask that is never stored. The words are the bits of unsigned numbers."""

    first: Tensor  # int32: a word for each row of features, or for each source
    second: Tensor  # int32: a word for each row of features, or for each destination
    threshold: int  # in [0, 2^24]; a draw below it is dropped
    scale: float  # 1 / (1 - p), the factor on what is kept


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


def node_words(keys: Tensor, stream: int) -> tuple[Tensor, Tensor]:
    """The low and high halves of each node's 64-bit state."""
    state = _mix64(keys ^ _mix64(torch.tensor(stream, dtype=torch.int64)))
    return state.int(), (state >> 32).int()


def draw(first: Tensor, second: Tensor, counter: Tensor) -> Tensor:
    """Uniform on [0, 2^24), from int32 tensors that broadcast. The multipliers are those of Wellons's triple32."""
    x = first + counter * _signed(0x9E3779B9, 32)
    x = (x ^ _shift(x, 17)) * _signed(0xED5AD4BB, 32)
    x = x ^ second
    x = (x ^ _shift(x, 11)) * _signed(0xAC4C1B51, 32)
    x = (x ^ _shift(x, 15)) * _signed(0x31848BAB, 32)
    return _shift(x, 32 - DRAW_BITS)


def _mask(first: Tensor, second: Tensor, p: float) -> Mask:
    return Mask(first, second, round(p * (1 << DRAW_BITS)), 1 / (1 - p) if p < 1 else 0.0)


def feature_mask(keys: Tensor, p: float, stream: int) -> Mask:
    return _mask(*node_words(keys, stream), p)


def edge_mask(keys: Tensor, num_src: int, num_dst: int, p: float, stream: int) -> Mask:
    """`keys` covers the larger side of the graph."""
    first, second = node_words(keys, stream ^ _EDGE_SALT)
    return _mask(first[:num_src], second[:num_dst], p)


def edge_factors(mask: Mask, sources: Tensor, destinations: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """[edges, heads]: 0 for a dropped weight, and the scale for a kept one."""
    counter = torch.arange(heads, dtype=torch.int32, device=sources.device)
    draws = draw(mask.first[sources, None], mask.second[destinations, None], counter)
    return (draws >= mask.threshold).to(dtype) * mask.scale
