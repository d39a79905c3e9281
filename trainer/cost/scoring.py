"""How validation and scoring are cut into chunks, and the memory that they then take. Ranks and planner both ask."""

from typing import Any

import numpy as np

from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.load import Counts, Load
from halograph.trainer.cost.workload import Layer, Workload

# The most that a chunk's source rows, its edges or its outputs each take. Larger chunks fetch a remote row fewer times.
CHUNK_BYTES, LEAST_CHUNK_BYTES = 256 << 20, 256 << 10
CHUNKS_IN_MEMORY = 16  # a chunk at work takes several times that, and most memory must be left for other things
EDGE_BYTES = 64  # while the sampler cuts an edge out; a quarter of it stays
ROW_INDEX_BYTES = 64  # offsets both ways, key, degree, scales and dropout words
TALLY_BYTES = 40  # for each output, in the float64 copies that metrics are computed from
OUTPUT_COPIES = 5  # as a layer sums and normalises them, beside the last chunk's outputs and scores


def chunk_bytes(memory_bytes: Any) -> Any:
    """For a rank with this much memory, or for an array of them."""
    return np.clip(memory_bytes // CHUNKS_IN_MEMORY, LEAST_CHUNK_BYTES, CHUNK_BYTES)


def chunk_row_bytes(workload: Workload, layer: Layer) -> tuple[int, int]:
    """What a layer takes for a source and for a target. Attention projects its sources to the outputs' width."""
    source = max(layer.inputs, layer.outputs * (layer.kind in ATTENTION_TYPES))
    return source * workload.element_bytes, layer.outputs * workload.parameter_bytes


def is_wide(workload: Workload, nodes: Any, chunk: Any) -> Any:
    """Whether the outputs of so many nodes take more than a chunk, and more than the last layer's inputs."""
    return workload.widens & (nodes * workload.outputs * workload.parameter_bytes > chunk)


def scoring_bytes(workload: Workload, load: Load, chunk: Counts) -> tuple[Counts, Counts]:
    """The most that a chunk takes at once, and the most in tables of hidden rows for the owned nodes."""
    size, scoring = workload.element_bytes, load.scoring
    edges = np.minimum(scoring.edges, chunk / EDGE_BYTES + scoring.longest_row)
    most = np.zeros(len(chunk))
    for layer in workload.layers:
        source_bytes, target_bytes = chunk_row_bytes(workload, layer)
        sources = np.minimum(scoring.sources, chunk / source_bytes + scoring.longest_row + 1)
        targets = np.minimum(np.minimum(load.nodes, sources), chunk / target_bytes + 1)
        # Beside the gathered rows: those that arrive and those that are sent, or else those from host memory.
        moving = np.maximum(sources, 2 * np.minimum(sources, scoring.sources - load.nodes)) * layer.inputs
        if layer.kind in ATTENTION_TYPES:
            working = sources * layer.outputs * (layer.products[0] + (size < 4) * 2)  # scores are summed in float32
        else:
            working = np.maximum(sources * layer.outputs * (layer.inputs >= layer.outputs), 3 * targets * layer.inputs)
        rows = (sources * layer.inputs + np.maximum(moving, working)) * size + OUTPUT_COPIES * targets * target_bytes
        most = np.maximum(most, rows + sources * ROW_INDEX_BYTES + edges * EDGE_BYTES / 4)
    tallies = np.minimum(load.nodes * workload.outputs * TALLY_BYTES, chunk)
    hidden = workload.model.hidden * workload.model.heads * size
    return most + tallies, load.nodes * min(2, len(workload.layers) - 1) * hidden
