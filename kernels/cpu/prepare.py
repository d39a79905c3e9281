"""Derives ahead of time what a layer will ask of a block, so that another thread can do it while the rank waits."""

import torch

from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.cpu import native
from halograph.kernels.graph import Graph


def derive(graph: Graph, aggregation: str | None, dtype: torch.dtype, *, backward: bool) -> None:
    """The arguments are those of `gpu.upload.pack`. A layer derives for itself whatever this leaves out."""
    structure = graph._structure
    if aggregation in ("gcn", "mean", "sum"):
        matrix = structure.matrix(aggregation, "one" if aggregation == "gcn" else "given", accumulation_dtype(dtype))
        native.schedule(matrix.csr)
        if backward:
            native.schedule(matrix.transposed.csr)
    elif aggregation in ("gat", "gatv2"):
        native.schedule(structure.pattern("one"))
