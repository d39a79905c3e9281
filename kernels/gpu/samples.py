"""Small problems for the self-check. Each function takes a primitive's arguments and returns others like them.

Widths, dtypes and options stay, and only the graph and the numbers change, so the sample runs the very code that Triton
compiles for the real call. The numbers come from a generator of their own, and leave the caller's random state alone.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import reference
from halograph.kernels.backend import Attention
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu.hubs import hubs_of
from halograph.kernels.gpu.tiles import SIDE, tiles_of
from halograph.kernels.hashing import Mask, edge_mask, words_of_edges

ROWS, COLUMNS = 37, 43


@cache
def pattern(device: torch.device) -> Csr:
    """A block with empty rows, hubs, and windows that are whole and in pieces, and so too its transpose."""
    edges = torch.rand(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0), device="cpu") < 0.08
    edges[2], edges[:, 5] = True, True
    edges[7], edges[:, 11] = False, False
    offsets = torch.nn.functional.pad(edges.sum(1).cumsum(0), (1, 0))
    csr = Csr(offsets.to(device), edges.nonzero()[:, 1].int().to(device), COLUMNS)
    for side in (csr, csr.transposed):
        hubs_of(side, length=9)  # short pieces give so small a graph its hubs
        tiles_of(side, piece_columns=SIDE + 2)
    return csr


class _Numbers:
    def __init__(self, device: torch.device) -> None:
        self.csr = pattern(device)
        self._device = device
        self._generator = torch.Generator().manual_seed(1)

    def like(self, model: Tensor | None, rows: int) -> Any:
        """None for None."""
        if model is None:
            return None
        values = torch.randn(rows, *model.shape[1:], generator=self._generator, device="cpu", dtype=torch.float64)
        return values.to(self._device, model.dtype)

    def _keys(self, count: int) -> Tensor:
        return torch.randint(-(2**63), 2**63 - 1, (count,), generator=self._generator, device="cpu").to(self._device)

    def mask(self, firsts: int, seconds: int, with_edge_words: bool = False) -> Mask:
        words = words_of_edges(self._keys(self.csr.num_edges)) if with_edge_words else None
        return edge_mask(self._keys(max(firsts, seconds)), firsts, seconds, p=0.3, stream=1, edge_words=words)


def spmm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    numbers = _Numbers(x.device)
    sample = Matrix(
        numbers.csr,
        numbers.like(matrix.values, numbers.csr.num_edges),
        numbers.like(matrix.row_scale, ROWS),
        numbers.like(matrix.column_scale, COLUMNS),
        numbers.like(matrix.diagonal, ROWS),
    )
    return sample, numbers.like(x, COLUMNS), numbers.like(bias, x.shape[1])


def edge_dot(csr: Csr, by_row: Tensor, by_column: Tensor) -> tuple[Any, ...]:
    numbers = _Numbers(by_row.device)
    return numbers.csr, numbers.like(by_row, ROWS), numbers.like(by_column, COLUMNS)


def extreme(csr: Csr, x: Tensor, largest: bool) -> tuple[Any, ...]:
    numbers = _Numbers(x.device)
    return numbers.csr, (2 * numbers.like(x, COLUMNS)).round(), largest  # rounded, for ties


def extreme_backward(csr: Csr, grad: Tensor, winners: Tensor) -> tuple[Any, ...]:
    numbers = _Numbers(grad.device)
    return numbers.csr, numbers.like(grad, ROWS), reference.extreme(numbers.csr, numbers.like(grad, COLUMNS), True)[1]


def attention(csr: Csr, problem: Attention) -> tuple[Any, ...]:
    numbers, (_, heads, channels) = _Numbers(problem.value.device), problem.value.shape
    return numbers.csr, replace(
        problem,
        value=numbers.like(problem.value, COLUMNS),
        source=numbers.like(problem.source, COLUMNS),
        destination=numbers.like(problem.destination, ROWS),
        edge=numbers.like(problem.edge, numbers.csr.num_edges),
        att=None if problem.att is None else numbers.like(problem.att, heads) / channels**0.5,
        negative_slope=0.2,
        mask=None if problem.mask is None else numbers.mask(COLUMNS, ROWS, problem.edge_words is not None),
    )


def attention_backward(csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor) -> tuple[Any, ...]:
    sample = attention(csr, problem)
    return *sample, *reference.attention(*sample), _Numbers(grad.device).like(grad, ROWS).flip(0)


def dropout(x: Tensor, mask: Mask) -> tuple[Any, ...]:
    numbers = _Numbers(x.device)
    return numbers.like(x, ROWS), numbers.mask(ROWS, ROWS)
