"""Cuts long rows into pieces, so that no program holds up the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from halograph.kernels.csr import Csr

# A piece writes one row of partial results, which is under 1% of what 128 edges read.
PIECE_EDGES = 128


@dataclass(frozen=True, eq=False)
class Hubs:
    """The rows longer than `length`, and their pieces.

    A kernel works through segments: first every piece, then every row, passing over the hubs. A piece writes to its row
    of a table of partial results, and a second launch merges each hub's pieces. So nothing is written twice.
    """

    length: int
    rows: Tensor  # int64[hubs]
    offsets: Tensor  # int64[hubs + 1]: where each hub's pieces begin
    piece_rows: Tensor  # int64[pieces]
    piece_starts: Tensor  # int64[pieces]: the first slot

    @property
    def count(self) -> int:
        return self.rows.shape[0]

    @property
    def num_pieces(self) -> int:
        return self.piece_rows.shape[0]


def hubs_of(csr: Csr, length: int = PIECE_EDGES) -> Hubs:
    """The pattern's one schedule. The first call decides the length."""

    def build() -> Hubs:
        degrees = csr.degrees()
        rows = (degrees > length).nonzero().flatten()
        if len(rows) == 0:  # as in most sampled blocks, which are too short-lived to repay more launches
            return Hubs(length, rows, csr.offsets[:1], rows, rows)
        counts = (degrees[rows] + length - 1) // length
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        hub = torch.repeat_interleave(counts)
        within = torch.arange(len(hub), device=hub.device) - offsets[hub]
        return Hubs(length, rows, offsets, rows[hub], csr.offsets[rows[hub]] + within * length)

    return csr.cache.get("gpu hubs", build)
