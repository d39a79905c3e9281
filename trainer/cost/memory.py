"""The memory half of the cost model: the most tensor bytes that a rank holds at once, its cache aside."""

import numpy as np

from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.load import Counts, LayerLoad, Load
from halograph.trainer.cost.workload import Layer, Workload

# What one chunk of inference may gather. Larger chunks fetch a remote row fewer times, but hold more of them.
CHUNK_BYTES = 256 << 20
SPARE_FOR_CACHE = 0.5  # of the memory that the rest does not need; larger batches and the allocator take the remainder
FETCH_DEPTH = 2  # steps that are fetched ahead; the second evens out steps of unequal size
PARAMETER_COPIES = 8  # weights, the best so far, Adam's two moments, and gradients before and after their sum
ROW_INDEX_BYTES = 64  # offsets both ways, key, degree, scales and dropout words


def fixed_bytes(workload: Workload) -> int:
    """What a rank needs however small its part."""
    return PARAMETER_COPIES * workload.parameters * workload.parameter_bytes


def peak_bytes(workload: Workload, load: Load) -> Counts:
    size, first = workload.element_bytes, load.layers[0]
    held = first.sources * workload.features * size
    peak = held
    for layer, counts in zip(workload.layers, load.layers, strict=True):
        kept, passing = _elements(workload, layer, counts)
        held = held + kept * size
        peak = np.maximum(peak, held + passing * size)
    # Layers with the same routes share one copy of their edges.
    distinct = {id(counts): counts for counts in load.layers}.values()
    peak = peak + sum(_index_bytes(workload, counts, load.weighted) for counts in distinct)
    if load.fetches is None:
        # Remote features arrive in one exchange, which for a moment holds them twice, beside those that are sent.
        peak = np.maximum(peak, (first.sources + 2 * (first.sources - load.nodes)) * workload.features * size)
        return peak + fixed_bytes(workload)
    hidden = workload.model.hidden * workload.model.heads * size
    widest = max(workload.features * size, hidden)
    # Validation keeps two layers' rows for the owned nodes, and a chunk as it arrives, is gathered and is projected.
    scoring = load.nodes * min(2, len(load.layers) - 1) * hidden
    scoring = scoring + 3 * np.minimum(load.fetches.scoring_rows * widest, CHUNK_BYTES)
    # The rows of the steps that are fetched ahead, as many as an empty cache would miss, and those being sent.
    travelling = FETCH_DEPTH * load.fetches.rows.sum(axis=0) + load.fetches.rows.sum(axis=1)
    return (load.nodes + travelling) * workload.features * size + np.maximum(peak, scoring) + fixed_bytes(workload)


def cache_capacity(wanted: int, spare_bytes: Counts, row_bytes: int) -> Counts:
    """The rows that each rank's cache may hold."""
    return np.minimum(wanted, np.maximum(spare_bytes, 0) * SPARE_FOR_CACHE // max(row_bytes, 1))


def _elements(workload: Workload, layer: Layer, counts: LayerLoad) -> tuple[Counts, Counts]:
    """What a layer keeps for the backward pass, and the most that it needs beside that for a moment."""
    spread = layer.linear and counts.hops is not None
    rows, targets = counts.sources + counts.incoming, counts.targets
    inputs = counts.sources if spread else rows
    projected = layer.narrows if spread else layer.projects_first(rows, targets, counts.edges)
    model, attends = workload.model, layer.kind in ATTENTION_TYPES
    copied = layer.dropout or (counts.hops is not None and not spread)
    kept = inputs * layer.inputs * copied + targets * layer.outputs * (1 + model.layer_norm)
    if attends:
        on_source, on_target = layer.products
        kept = kept + (rows * on_source + targets * (on_target + 2)) * layer.outputs
    else:
        kept = kept + np.where(projected, 0, targets * layer.inputs * (1 + layer.extreme + (layer.kind == "gin")))
        kept = kept + (layer.kind == "gin") * targets * layer.hidden
    width = np.where(projected | attends, layer.outputs, layer.inputs)
    passing = (2 * rows + counts.outgoing) * width + 2 * targets * layer.outputs
    if layer.first and not attends:  # no gradient goes back through an aggregation of features
        passing = np.where(projected, passing, 3 * targets * layer.outputs + (layer.kind == "gin") * targets * width)
    return kept, np.maximum(passing, 0 if layer.first else targets * layer.outputs + 2 * inputs * layer.inputs)


def _index_bytes(workload: Workload, counts: LayerLoad, weighted: bool) -> Counts:
    layer = workload.layers[0]
    # A 32-bit index in each direction. Weights, added loops, and the order that settles ties each take more.
    per_edge = 8 + 20 * weighted + 16 * (layer.kind in ATTENTION_TYPES or layer.extreme)
    rows = counts.sources + counts.incoming + counts.outgoing
    return counts.edges * per_edge + counts.summed_edges * 24 + rows * ROW_INDEX_BYTES
