"""The host memory that validation keeps from one epoch to the next. Ranks and planner both ask."""

from typing import Any

import numpy as np

from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.scoring import TYPED_EDGE_BYTES
from halograph.trainer.cost.workload import Layer, Workload

EDGE_BYTES = 12  # its source, and its weight or its share of a request for rows
ROW_BYTES = 48  # offsets, key, degree, scales, and its place in a table


def kept_layer_bytes(workload: Workload, layer: Layer, edges: Any, rows: Any) -> Any:
    """For a layer's blocks. Attention lists its edges again with their loops, and min and max in the order of keys."""
    per_edge = EDGE_BYTES * (1 + (layer.kind in ATTENTION_TYPES or layer.extreme))
    per_edge += TYPED_EDGE_BYTES * (layer.message_types > 0) + 2 * layer.edge_width * workload.element_bytes
    return edges * per_edge + rows * ROW_BYTES


def most_kept_bytes(workload: Workload, nodes: Any, edges: Any, all_nodes: Any, chunk: Any) -> Any:
    """For a sampled rank that owns these nodes and their in-edges: blocks for all of them, and their features."""
    rows = nodes if workload.linear else all_nodes
    blocks = sum(kept_layer_bytes(workload, layer, edges, rows) for layer in workload.layers)
    are_first_rows = not (workload.is_typed or workload.inputs.vector_width)  # or else they never cross
    return np.minimum(blocks + are_first_rows * all_nodes * workload.feature_width * workload.element_bytes, chunk)


def most_kept_in_full_mode(workload: Workload, nodes: Any, chunk: Any) -> Any:
    """There it keeps only a small share of the graph, for which half a table of hidden rows is room enough."""
    return np.minimum(nodes * workload.model.width * workload.element_bytes // 2, chunk)
