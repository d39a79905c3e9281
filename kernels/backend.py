"""The primitives that a back end supplies, and the choice of back end.

A back end is a module with the functions of `Backend`. The operators in `halograph.kernels.ops` call them with real
tensors, below autograd and outside torch.compile's tracing, so they may branch on data and cache what they derive:
`csr.cache.get(key, build)` for what depends on the pattern alone (a hub schedule, tiles), and `matrix.cache.get` for
what depends on its values too (a cuSPARSE matrix). Both last as long as the `Graph`, except that a `Matrix` of weights
passed to a layer lasts for one call.

Every primitive may assume, and must keep to, the following.
- Inputs are checked, contiguous and on one device. Any size may be zero.
- Features have a storage dtype (float16, bfloat16, float32 or float64). Sums, scales, scores and statistics have the
  `accumulation_dtype` of it.
- Per-edge tensors are in the slot order of the `Csr`.
- Results are new contiguous tensors, and a gradient has the shape and dtype of its input.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.hashing import Mask

Score = Literal["gat", "gatv2", "dot"]

BACKENDS = ("native", "reference", "dgl")
STORAGE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
GPU_TYPES = {"cuda"}


def is_gpu(device: torch.device) -> bool:
    """Whether the device runs our GPU kernels, and has streams, events and memory of its own as `torch.cuda` does."""
    return device.type in GPU_TYPES


def accumulation_dtype(storage: torch.dtype) -> torch.dtype:
    return torch.float64 if storage == torch.float64 else torch.float32


@dataclass(frozen=True)
class Attention:
    """Attention with H heads of C channels. For the edge e from source j to destination i, in one head:

    | score | the edge's score                                 | its message        | source, destination, edge     |
    |-------|--------------------------------------------------|--------------------|-------------------------------|
    | gat   | leaky(source[j] + destination[i] + edge[e])      | value[j]           | [*, H], accumulation dtype    |
    | gatv2 | att . leaky(value[j] + destination[i] + edge[e]) | value[j]           | no source; [*, H, C], storage |
    | dot   | destination[i] . (source[j] + edge[e]) / sqrt(C) | value[j] + edge[e] | [*, H, C], storage            |

    out[i] sums the messages, each times the softmax of the scores over row i and then times its dropout factor.
    The edge is kept if draw(mask.first[j] ^ mask.edge_words[e], mask.second[i], head) >= mask.threshold. Without
    `edge_words`, each counts as 0.
    """

    score: Score
    value: Tensor  # [num_columns, H, C], storage dtype
    source: Tensor | None
    destination: Tensor
    edge: Tensor | None = None
    att: Tensor | None = None  # [H, C], accumulation dtype; gatv2 only
    negative_slope: float = 0.2  # leaky(z) is z where z > 0, else z times this
    mask: Mask | None = None

    @property
    def edge_words(self) -> Tensor | None:
        return None if self.mask is None else self.mask.edge_words

    @property
    def reads_slots(self) -> bool:
        """Whether any input is per edge, so that a pass by source needs `Csr.transposed_slots`."""
        return self.edge is not None or self.edge_words is not None


class AttentionGradients(NamedTuple):
    """None exactly where the input is None."""

    value: Tensor
    source: Tensor | None
    destination: Tensor
    edge: Tensor | None
    att: Tensor | None


class Backend(Protocol):
    def spmm(self, matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
        """matrix @ x + bias, as [num_rows, width] in x's dtype. `bias` is [width], in the accumulation dtype.

        The backward pass is the same call on `matrix.transposed`.
        """

    def edge_dot(self, csr: Csr, by_row: Tensor, by_column: Tensor) -> Tensor:
        """[num_edges], accumulation dtype: by_row[i] . by_column[j] in each slot, the gradient of a matrix's values."""

    def extreme(self, csr: Csr, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
        """Each row's maximum (or minimum) of x[j] in each channel, and the winners, as int32[num_rows, width].

        The earliest slot wins a tie: the caller has sorted the rows by key. NaN beats every number. An empty row
        gives 0. Only `extreme_backward` of the same back end reads the winners, so their meaning is its own.
        """

    def extreme_backward(self, csr: Csr, grad: Tensor, winners: Tensor) -> Tensor:
        """[num_columns, width]: each element of `grad` added to its one winner."""

    def attention(self, csr: Csr, problem: Attention) -> tuple[Tensor, Tensor]:
        """out [num_rows, H, C] and the scores' log-sum-exp [num_rows, H]. Both are 0 in an empty row."""

    def attention_backward(
        self, csr: Csr, problem: Attention, out: Tensor, log_sum: Tensor, grad: Tensor
    ) -> AttentionGradients:
        """The gradients of every input, given what `attention` returned and the gradient of `out`."""

    def dropout(self, x: Tensor, mask: Mask) -> Tensor:
        """x[i, c] * mask.scale where draw(mask.first[i], mask.second[i], c) >= mask.threshold, else 0. x is 2-D.

        The backward pass is the same call on the gradient.
        """


@functools.cache
def select(name: str, device: torch.device) -> Backend:
    """The primitives for tensors on `device`. The name "gpu" forces Triton, whose interpreter takes CPU tensors."""
    if name == "gpu" or (name == "native" and is_gpu(device)):
        module = "gpu.backend"
    elif name == "native" and device.type == "cpu":
        module = "cpu.backend"
    else:
        module = "reference"
    return cast(Backend, importlib.import_module(f"halograph.kernels.{module}"))
