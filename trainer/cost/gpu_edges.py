"""The GPU memory that the kernels take for a graph's edges. It is apart from them, as the planner loads no torch.

The figures are upper bounds for a graph built by `Graph.from_csr`, with sums in float32. Arrays with an entry for each
node are not counted. `python -m benchmarks.gpu_memory` measures the same arrays.
"""

from typing import Any

import numpy as np

BY_DEGREES = ("gcn", "lightgcn")
SUMS = (*BY_DEGREES, "sum", "mean")
EXTREMES = ("min", "max")
PIECE_EDGES = 128  # as in `kernels.gpu.hubs`
CHUNK_EDGES = 1 << 21  # as in `kernels.indexing`

# Bytes an edge. Those down to TILE_WEIGHTS are paid once for the pattern, and once more for its transpose.
PATTERN = 4
HUBS = 0.4  # when every row is one edge longer than a piece
CUSPARSE = 8  # a column and a value
TILES = 2  # a column and a word for every four edges, at the least density that is tiled
TILE_WEIGHTS = 40  # a value for each cell of those tiles, and each edge's place among them
WEIGHTS = 4
SLOTS = 8  # of the transpose's edges in the pattern
POSITIONS = 4
SCRATCH = 100  # for each edge of the one chunk that is being sorted


def kept_bytes(aggregation: str, edges: Any, weighted: bool = False, lean: bool = False) -> Any:
    """What a graph keeps once a layer has run forward and backward. `edges` is a count, or an array of counts."""
    size = 2 * (PATTERN + HUBS) + WEIGHTS * weighted
    if aggregation not in ("lightgcn", "sum", "mean", "transformer"):
        size += PATTERN  # a second one: with its self loops replaced, or in key order
    if aggregation in EXTREMES:
        size += POSITIONS
    uses_weights = weighted and aggregation in BY_DEGREES
    if uses_weights:
        size += WEIGHTS + SLOTS + WEIGHTS * (aggregation == "gcn")  # of the transpose, and of the second pattern
    if not lean and aggregation in SUMS:
        size += 2 * max(CUSPARSE, TILES + TILE_WEIGHTS * uses_weights)  # a pattern gets one or the other
    if not lean and aggregation == "transformer":
        size += 2 * TILES
    return edges * size


def passing_bytes(aggregation: str, edges: Any, width: int, lean: bool = False) -> Any:
    """The most that a layer of `width` channels takes beside that, for a moment. A lean graph is a packed block."""
    # A hub has at most two pieces for every PIECE_EDGES edges, and each writes one or two rows of partial results.
    partials = 2 * edges / PIECE_EDGES * width * 4 * (1 if aggregation in SUMS else 2)
    if lean:
        return partials
    building = SCRATCH * np.minimum(edges, CHUNK_EDGES) + SLOTS * edges * (aggregation in (*BY_DEGREES, *EXTREMES))
    return partials + building
