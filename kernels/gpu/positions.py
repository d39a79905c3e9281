"""What the backward pass of min and max needs besides the transpose."""

import torch
from torch import Tensor

from halograph.kernels import indexing
from halograph.kernels.csr import Csr


def positions_of(csr: Csr) -> Tensor:
    """int32[num_edges]: for each slot of the transpose, the position of the same edge within its row of `csr`."""

    def build() -> Tensor:
        slots, rows = csr.transposed_slots, csr.transposed.columns
        found = torch.empty_like(rows)
        for chunk in indexing.chunks(csr.num_edges):
            found[chunk] = slots[chunk] - csr.offsets.index_select(0, rows[chunk])
        csr.cache.discard("transposed_slots")  # twice the size of the positions, and built again if they are needed
        return found

    return csr.cache.get("gpu positions", build)
