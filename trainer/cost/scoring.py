"""How validation and scoring are cut into chunks, and the memory that they then take. Ranks and planner both ask."""

from typing import Any

import numpy as np

from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.load import Counts, Load
from halograph.trainer.cost.workload import LEAST_CHANNELS, Layer, Workload

# The most that a chunk's source rows, its edges or its outputs each take. Larger chunks fetch a remote row fewer times.
CHUNK_BYTES, LEAST_CHUNK_BYTES = 256 << 20, 256 << 10
CHUNKS_IN_MEMORY = 16  # a chunk at work takes several times that, and most memory must be left for other things
EDGE_BYTES = 64  # while the sampler cuts an edge out; a quarter of it stays
TYPED_EDGE_BYTES = 64  # its type, its count of like edges, and its place among the runs or beside the loops
EDGE_FEATURE_COPIES = 3  # raw, coded, and beside their direction
ROW_INDEX_BYTES = 64  # offsets both ways, key, degree, scales and dropout words
TALLY_BYTES = 40  # for each output, in the float64 copies that metrics are computed from
ENCODER_COPIES = 4  # of a first row in a typed graph: by type, joined, in place, and beside its vector
OUTPUT_COPIES = 3  # two terms and their sum
BLOCK_SCORES = 1 << 23  # of links, at once: about what a processor's last cache holds
LEAST_BLOCK_ROWS = 96  # a matrix product repacks all candidates, which with fewer rows takes most of its time


def chunk_bytes(memory_bytes: Any) -> Any:
    """For a rank with this much memory, or for an array of them."""
    return np.clip(memory_bytes // CHUNKS_IN_MEMORY, LEAST_CHUNK_BYTES, CHUNK_BYTES)


def chunk_row_bytes(workload: Workload, layer: Layer) -> tuple[int, int]:
    """What a layer takes for a source and for a target. Attention projects its sources to the outputs' width."""
    source = max(layer.row_width, layer.inputs, layer.outputs * (layer.kind in ATTENTION_TYPES))
    target = max(layer.outputs, workload.head_row * (layer is workload.layers[-1]))
    return source * workload.element_bytes, target * workload.parameter_bytes


def chunk_edge_bytes(workload: Workload, layer: Layer) -> int:
    """What a layer takes for an edge. Its features are projected to the layer's width, and it may be a run alone."""
    source_bytes, target_bytes = chunk_row_bytes(workload, layer)
    projected = max(source_bytes, target_bytes) if layer.by_relation else bool(layer.edge_width) * target_bytes
    return EDGE_BYTES + EDGE_FEATURE_COPIES * 4 * layer.edge_width + projected


def first_row_bytes(workload: Workload) -> int:
    """The most that a node takes while its inputs become its first row."""
    encoded = workload.is_typed * ENCODER_COPIES * workload.model.width
    return (workload.feature_width + encoded) * workload.element_bytes + workload.vector_bytes


def is_wide(workload: Workload, nodes: Any, chunk: Any) -> Any:
    """Whether the outputs of so many nodes take more than a chunk, and more than the last layer's inputs."""
    return workload.widens & (nodes * workload.outputs * workload.parameter_bytes > chunk)


def scoring_bytes(workload: Workload, load: Load, chunk: Counts, on_cpus: bool) -> tuple[Counts, Counts]:
    """The most that a chunk takes at once, and the most in tables of hidden rows for the owned nodes."""
    size, scoring = workload.element_bytes, load.scoring
    most = np.zeros(len(chunk))
    may_read_in_place = on_cpus and load.fetches is not None and workload.linear and size >= 4 and not workload.pairs
    for layer in workload.layers:
        source_bytes, target_bytes = chunk_row_bytes(workload, layer)
        edge_bytes = chunk_edge_bytes(workload, layer)
        edges = np.minimum(scoring.edges, chunk / edge_bytes + scoring.longest_row)
        sources = np.minimum(scoring.sources, chunk / source_bytes + scoring.longest_row + 1)
        targets = np.minimum(np.minimum(load.nodes, sources), chunk / target_bytes + 1)
        # While rows are gathered: those that arrive and those that are sent, or else those from host memory.
        remote = np.minimum(sources, scoring.sources - load.nodes)
        moving = np.maximum(sources, 2 * remote) * layer.row_width * size
        working = _working_elements(layer, sources, targets, size) * size + OUTPUT_COPIES * targets * target_bytes
        working = working + bool(layer.features) * 2 * sources * layer.inputs * size
        working = working + 2 * (edges + targets) * (layer.edge_width + layer.edge_outputs) * size
        if layer.message_types:  # each run's aggregate, its terms and its product; and the edges again, by type
            runs = np.minimum(edges, targets * (layer.message_types - 1)) + targets
            of_run = layer.by_relation * layer.inputs + 2 * layer.outputs
            working = working + layer.has_runs * runs * of_run * size + (edges + targets) * TYPED_EDGE_BYTES
        # The chunk before is still there: a hidden layer's outputs, or the last one's with their scores.
        earlier = (targets < load.nodes) * targets * target_bytes
        if layer is workload.layers[-1]:
            tallies = 0 if workload.pairs else np.minimum(targets * workload.outputs * TALLY_BYTES, chunk)
            earlier = 2 * earlier + tallies
        # A linear layer reads the owned hidden rows where they lie, unless it first projects or pads them.
        is_copied = layer is workload.layers[0] or layer.narrows or layer.inputs < LEAST_CHANNELS
        gathered = remote if may_read_in_place and not is_copied else sources
        block = gathered * layer.row_width * size + sources * ROW_INDEX_BYTES + edges * EDGE_BYTES / 4
        most = np.maximum(most, block + np.maximum(moving, working) + earlier)
    hidden = workload.model.hidden * workload.model.heads * size
    tables = min(2, len(workload.layers) - 1) * hidden
    if workload.is_typed:  # a chunk of first rows
        features = np.array(workload.feature_widths) @ load.owned_by_type * size
        beside_features = first_row_bytes(workload) - workload.feature_width * size
        most = np.maximum(most, np.minimum(features + load.nodes * beside_features, chunk))
    if workload.inputs.vector_width or workload.is_shallow or workload.is_typed:  # first rows are a table of their own
        tables += max(workload.layers[0].row_width, workload.layers[0].inputs) * size
    if workload.pairs:  # and so are the embeddings, which are then scored in chunks
        embedding = workload.outputs * workload.parameter_bytes
        tables = max(tables + embedding, workload.pairs.embedding_tables * embedding)
    return np.maximum(most, pair_scoring_bytes(workload, chunk)), load.nodes * tables


def pair_scoring_bytes(workload: Workload, chunk: Counts) -> Counts | float:
    """The most that the scores of pairs take at once."""
    if workload.pairs is None:
        return 0.0
    at_once = float(workload.pairs.scoring_elements * workload.parameter_bytes)
    return workload.pairs.scoring_chunks * np.minimum(at_once, chunk)


def _working_elements(layer: Layer, sources: Counts, targets: Counts, size: int) -> Counts:
    """What a layer makes on the way to its outputs."""
    if layer.kind in ATTENTION_TYPES:
        widened = 2 * (size < 4)  # scores are summed in float32
        return (sources * (layer.products[0] + widened) + targets) * layer.outputs
    aggregated = targets * layer.inputs * (1 + layer.extreme * 4 / size)
    if layer.kind == "gin":
        return aggregated + targets * (layer.inputs + 2 * layer.hidden)
    return np.maximum(aggregated, sources * layer.outputs * (layer.inputs >= layer.outputs))
