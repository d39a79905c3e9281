"""The size of the profile's timings, which must fit in a worker's memory before any plan says what else does."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from halograph.storage.model import FEATURES_ALONE
from halograph.storage.settings.job import ModelSettings
from halograph.trainer.cost.workload import Workload

# (share of the largest size, in-degree): far enough apart to tell the cost of a node from that of an edge.
SHAPES = ((1 / 64, 4), (1, 2), (1 / 2, 96), (1 / 2, 16))
# The same for sampled mode, by the first layer's sources. Each block has a third as many destinations.
BLOCK_SHAPES, BLOCK_NARROWING = ((1 / 32, 4), (3, 3), (3 / 2, 32), (3 / 2, 10)), 3
MOST_EDGES_A_NODE = int(max(share * degree for share, degree in SHAPES))  # of the largest size
MOST_NODES = 4096
MOST_WORK = 1.5e9  # floating-point operations in one timed step; a wide model gets fewer nodes
GPU_SCALE = 64  # a GPU needs more to fill it
ROW_COPIES = 6  # of a layer's input or output in one step: itself, dropped out, projected, summed, and gradients
LEAST_BYTES = 256 << 20  # a timing may always take this much, as a rank's process takes more in any case


def timed_nodes(workload: Workload, on_gpu: bool) -> int:
    """Of the largest of the graphs that a worker's speeds are timed on."""
    per_node = sum(work.source + work.target for work in (layer.work(layer.narrows) for layer in workload.layers))
    per_node += MOST_EDGES_A_NODE * sum(layer.work(False).edge_dense for layer in workload.layers)
    per_node += sum(min(x.message_types, MOST_EDGES_A_NODE) * x.work(False).run for x in workload.layers)
    return int(np.clip(MOST_WORK / per_node, 256, MOST_NODES)) * (GPU_SCALE if on_gpu else 1)


def for_timing_speeds(workload: Workload, memory_bytes: int, on_gpu: bool, on_blocks: bool = False) -> Workload:
    """The workload, or a narrower one if its timings would not fit. Speeds are by unit of work, and so carry over."""

    def needs(timed: Workload) -> int:
        weights = (len(SHAPES) + 2) * timed.parameters * timed.parameter_bytes  # a model a graph, and gradients
        row = timed.first_width * (BLOCK_NARROWING if on_blocks else 1) + sum(layer.outputs for layer in timed.layers)
        row += sum(x.has_runs * min(x.message_types, MOST_EDGES_A_NODE) * x.inputs for x in timed.layers) // 2
        row += MOST_EDGES_A_NODE * sum(layer.edge_width + layer.edge_outputs for layer in timed.layers)
        return weights + ROW_COPIES * timed_nodes(timed, on_gpu) * row * timed.parameter_bytes

    encoder = replace(workload, pairs=None, compact=())
    if workload.is_typed:  # the layers start from `model.width`, so new columns need no new timing
        inputs = replace(workload.inputs, vector_width=0, vector_types=(), features=True)
        encoder = replace(encoder, inputs=replace(inputs, type_widths=(1,) * len(inputs.type_widths)))
    elif not on_gpu and any(row and row.product_share < 1 for row in workload.compact):  # it has no wide dense product
        encoder = replace(encoder, features=min(workload.features, workload.model.width))
    if workload.is_shallow:  # it has too little dense work to time, and its head has much
        width = workload.layers[-1].outputs
        stand_in = ModelSettings(type="gcn", hidden=width, dropout=0.0)
        encoder = Workload(stand_in, width, width, workload.precision, workload.backend)
    return _narrowed(replace(encoder, on_blocks=on_blocks), needs, memory_bytes)


def for_timing_orderings(workload: Workload, memory_bytes: int, nodes: int) -> Workload:
    """One worker times a hidden layer on rows of all `nodes`, which in training are shared among many."""

    def needs(timed: Workload) -> int:
        width = timed.model.hidden * timed.model.heads
        return ROW_COPIES * (2 * nodes + width) * width * timed.parameter_bytes

    # Edges' features lie in the order of the edges, whatever that of the nodes.
    return _narrowed(replace(workload, inputs=FEATURES_ALONE, pairs=None, compact=()), needs, memory_bytes)


def _narrowed(workload: Workload, needs: Callable[[Workload], int], memory_bytes: int) -> Workload:
    width = max(workload.features, workload.model.hidden, workload.outputs, workload.inputs.vector_width)
    while needs(workload) > max(memory_bytes, LEAST_BYTES) and (width := width // 2):
        model = replace(workload.model, hidden=min(workload.model.hidden, width))
        features, outputs = min(workload.features, width), min(workload.outputs, width)
        vectors, edges = min(workload.inputs.vector_width, width), min(workload.inputs.edge_width, width)
        inputs = replace(workload.inputs, vector_width=vectors, edge_width=edges)
        workload = replace(workload, model=model, features=features, outputs=outputs, inputs=inputs)
    return workload
