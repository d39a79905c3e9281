"""The memory half of the cost model: the most tensor bytes that a rank holds at once, its cache aside."""

import numpy as np
from numpy.typing import NDArray

from halograph.storage.model_types import AGE_WIDTH
from halograph.storage.settings.job import ATTENTION_TYPES
from halograph.trainer.cost.gpu_edges import kept_bytes, passing_bytes
from halograph.trainer.cost.kept import most_kept_bytes, most_kept_in_full_mode
from halograph.trainer.cost.load import Counts, LayerLoad, Load, Scoring, Traffic
from halograph.trainer.cost.scoring import (
    ENCODER_COPIES,
    ROW_INDEX_BYTES,
    TYPED_EDGE_BYTES,
    chunk_bytes,
    is_wide,
    pair_scoring_bytes,
    scoring_bytes,
)
from halograph.trainer.cost.workload import ONE_KERNEL_SHARE, Layer, Workload, label_input_width

SPARE_FOR_CACHE = 0.5  # of the memory that the rest does not need; larger batches and the allocator take the remainder
FETCH_DEPTH = 2  # steps that are fetched ahead; the second evens out steps of unequal size
MOST_ASKED = 8  # steps in one request. More would save little, and delay what `auto` learns from its choices
DELIVERY_BYTES = 1 << 20  # the rows of several steps travel together while they would fit in this without a cache
PARAMETER_COPIES = 8  # weights, the best so far, Adam's two moments, and gradients before and after their sum
LOSS_COPIES = 6  # of the seeds' outputs: themselves, their labels as a matrix, the loss's own terms, and gradients
VECTOR_COPIES = 4  # of a learned vector: itself, Adam's two moments, and the best so far
READ_COPIES = 4  # of one that a step reads, while it is updated: itself, its gradient and the two moments
PIECE_ELEMENTS = 1 << 19  # of the scores of links that a CPU takes at once, so that they stay in its cache
PIECE_COPIES = 3
RUN_INDEX_BYTES = 48  # its offset, its destination both ways, its degree and its scale
GRAPHS_WHILE_HIDING = 3  # in full mode: the whole one, the last step's, and the one that is being built


def fixed_bytes(workload: Workload) -> int:
    """What a rank needs however small its part."""
    return PARAMETER_COPIES * workload.parameters * workload.parameter_bytes


class MemoryModel:
    def __init__(self, workload: Workload, memory: Counts, is_gpu: NDArray[np.bool_]) -> None:
        """`memory` and `is_gpu` go by rank."""
        self._workload, self._memory, self._is_gpu = workload, memory, is_gpu
        self._chunk = chunk_bytes(memory)
        shares, self._row_bytes = workload.product_shares(is_gpu), np.array(workload.feature_bytes)
        self._first_share = 1.0 if workload.is_typed else shares[0]
        # [types, ranks]: a row as the first product reads it, and with the packed row that it is made from.
        dense_bytes = np.array(workload.feature_widths)[:, None] * workload.element_bytes
        self._operand_bytes = dense_bytes * _byte_share(workload, shares)
        self._input_bytes = self._operand_bytes + (workload.is_compact * self._row_bytes)[:, None]
        self._scored: tuple[Scoring, tuple[Counts, Counts]] | None = None  # routes that are tried in turn share it

    def peak_bytes(self, load: Load) -> tuple[Counts, Counts]:
        """What each rank needs on its device, and what it must leave elsewhere to need no more than that.

        A GPU leaves it in host memory, and a CPU in mapped files.
        """
        workload, inputs = self._workload, self._inputs(load)
        owned, stored_inputs = self._row_bytes @ load.owned_by_type, self._row_bytes @ load.inputs_by_type
        # Label inputs are float32, and stay in host memory.
        label_row = workload.model.label_inputs * 4 * label_input_width(workload.outputs)
        fixed = fixed_bytes(workload) + ~self._is_gpu * load.nodes * label_row
        fixed = fixed + load.vectors_owned * VECTOR_COPIES * workload.vector_bytes  # which never leave the device
        fixed = fixed + ~self._is_gpu * self._kept_bytes(load)
        if self._scored is None or self._scored[0] is not load.scoring:
            self._scored = load.scoring, self._scoring_bytes(load)
        chunk, hidden = self._scored[1]
        indices, step = self._index_bytes(load), self._step_bytes(load)
        if load.fetches is None:
            # Remote features arrive in one exchange, which for a moment holds them twice, beside those that are sent.
            moved = 3 if workload.is_typed else 2  # rows of unlike widths are copied into a message, and out of it
            beside = np.maximum(moved * (stored_inputs - owned), chunk + hidden)
            return np.maximum(step, inputs + beside) + indices + fixed, np.zeros(len(step))

        fetched = load.fetched_bytes(workload.feature_bytes)
        arriving, leaving = fetched.sum(axis=0), fetched.sum(axis=1)
        # A CPU holds the rows of the steps that are fetched ahead, as many as an empty cache would miss, and those
        # being sent. A GPU gets one step's at a time, while it still has the blocks of the step before.
        together = steps_delivered(fetched)
        # A message with the rows of several types or steps is copied apart on arrival. Types are also copied into it.
        copies = (workload.is_typed or together > 1) * arriving + workload.is_typed * leaving
        travelling = np.where(
            self._is_gpu, 0, max(FETCH_DEPTH, 2 * together) * arriving + together * (leaving + copies)
        )
        step = np.where(self._is_gpu, np.maximum(step, 2 * (inputs + arriving)) + indices, step) + indices
        resident = owned + travelling + np.maximum(step, chunk + hidden) + fixed
        spills = resident > self._memory
        return np.where(spills, travelling + np.maximum(step, chunk) + fixed, resident), spills * (owned + hidden)

    def _kept_bytes(self, load: Load) -> Counts:
        """What validation keeps in host memory between epochs."""
        if load.fetches is None:
            return most_kept_in_full_mode(self._workload, load.nodes, self._chunk)
        return most_kept_bytes(self._workload, load.nodes, load.scoring.edges, load.nodes.sum(), self._chunk)

    def _inputs(self, load: Load) -> Counts:
        """The bytes of the features that a step reads."""
        return (self._input_bytes * load.inputs_by_type).sum(axis=0)

    def _scoring_bytes(self, load: Load) -> tuple[Counts, Counts]:
        """As `scoring_bytes`. In time, a batch keeps only its inputs and first rows beside the layer at work."""
        workload, batch, size = self._workload, load.scored_batch, self._workload.element_bytes
        if batch is None or load.types is None:
            return scoring_bytes(workload, load, self._chunk, on_cpus=not self._is_gpu.any())
        fetched = batch.fetched_bytes(workload.feature_bytes)
        kept, most = self._encoder_bytes(batch)
        most = np.maximum(most, 2 * (fetched.sum(axis=0) + fetched.sum(axis=1)))
        for layer, counts in zip(workload.layers, batch.layers, strict=True):
            rows = counts.sources * layer.inputs * (layer is not workload.layers[0])
            most = np.maximum(most, (rows + _forward_elements(layer, counts)) * size)
        most = self._inputs(batch) + kept + most + self._index_bytes(batch)
        tables = np.zeros(len(most))
        if (work := workload.pairs) and work.embedded_types:  # one table has a row for every node
            rows = load.nodes + work.embedding_tables * load.types.owned[list(work.embedded_types)].sum(axis=0)
            tables = rows * workload.outputs * workload.parameter_bytes
        return np.maximum(most, pair_scoring_bytes(workload, self._chunk)), tables

    def _encoder_bytes(self, load: Load) -> tuple[Counts, Counts]:
        """In a typed graph: the first rows with the vectors that they are made of, and what making them takes."""
        assert load.types is not None
        workload, size, width = self._workload, self._workload.element_bytes, self._workload.model.width
        nodes, in_time = load.types.inputs.sum(axis=0), workload.inputs.timed * load.layers[0].sources
        kept = nodes * (width * size + workload.vector_bytes + 16) + in_time * (width + AGE_WIDTH) * size
        return kept, np.maximum((ENCODER_COPIES - 1) * nodes, 2 * in_time) * width * size

    def _step_bytes(self, load: Load) -> Counts:
        """The most in rows of any width, from the features to the loss and back."""
        workload, size = self._workload, self._workload.element_bytes
        for_seeds_only = load.fetches is None and is_wide(workload, load.nodes, self._chunk).any()
        inputs = self._inputs(load)
        peak = held = inputs + self._joined_bytes(load)
        if load.types is not None:
            kept, passing = self._encoder_bytes(load)
            # The features' copy after dropout, and the first rows' after their activation.
            activated = workload.model.projection * load.layers[0].sources * workload.model.width * size
            dropped = (self._operand_bytes * load.inputs_by_type).sum(axis=0) * (workload.model.feature_dropout > 0)
            held = held + kept + dropped + activated
            peak = held + passing
        for layer, counts in zip(workload.layers, load.layers, strict=True):
            only = load.seeds if for_seeds_only and layer is workload.layers[-1] else None
            share = self._first_share if layer is workload.layers[0] else 1.0
            kept, passing = _elements(workload, layer, counts, only, share, self._is_gpu)
            held = held + kept * size
            peak = np.maximum(peak, held + passing * size + self._kernel_bytes(load, layer, counts))
            if counts.shared is not None:  # the rows that leave and arrive, and the next layer's inputs made of them
                leaving, arriving = counts.shared.sum(axis=1), counts.shared.sum(axis=0)
                held = held + (counts.targets + arriving) * layer.outputs * size
                peak = np.maximum(peak, held + (counts.targets + leaving + arriving) * layer.outputs * size)
        if load.vectors is not None:
            moving = load.vectors.sum(axis=0) + load.vectors.sum(axis=1)
            peak = np.maximum(peak, inputs + (READ_COPIES * load.vectors_read + moving) * workload.vector_bytes)
        return np.maximum(peak, held + self._loss_elements(load) * workload.parameter_bytes)

    def _joined_bytes(self, load: Load) -> Counts | float:
        """The vectors that a step reads, and the first layer's rows where those are more than the features."""
        workload = self._workload
        if load.vectors is None:
            return 0.0
        read = load.vectors_read * workload.vector_bytes
        row = 0 if workload.is_typed else workload.inputs.width(workload.features) * workload.element_bytes
        return (load.fetches is not None) * read + load.layers[0].sources * row

    def _loss_elements(self, load: Load) -> Counts:
        workload, work = self._workload, self._workload.pairs
        if work is None or load.pairs is None:
            return load.seeds * (LOSS_COPIES * workload.outputs + 2 * workload.head_row)
        wanted, sent = load.pairs.wanted.sum(axis=0), load.pairs.wanted.sum(axis=1)
        embeddings = (load.seeds + wanted + sent) * workload.outputs + 2 * load.seeds * workload.head_row
        scores = load.pairs.examples * work.score_elements
        at_once = np.where(self._is_gpu, self._chunk / workload.parameter_bytes, PIECE_ELEMENTS)
        piece = np.clip(PIECE_COPIES * at_once, scores / work.chunks, scores)
        return embeddings + load.pairs.examples * work.example_elements + work.draws * work.draw_elements + piece

    def _kernel_bytes(self, load: Load, layer: Layer, counts: LayerLoad) -> Counts | float:
        """What the GPU kernels take for a moment: hubs' partial sums, and scratch for the arrays that they derive."""
        if not self._is_gpu.any():
            return 0.0
        width, is_block = max(layer.inputs, layer.outputs), load.fetches is not None
        return self._is_gpu * passing_bytes(self._workload.aggregation, counts.edges, width, lean=is_block)

    def _index_bytes(self, load: Load) -> Counts:
        workload, layer = self._workload, self._workload.layers[0]
        # A 32-bit index in each direction. Weights, added loops, and the order that settles ties each take more.
        on_cpu = 8 + 20 * load.weighted + 16 * (layer.kind in ATTENTION_TYPES or layer.extreme)
        on_gpu = kept_bytes(workload.aggregation, 1, load.weighted, lean=load.fetches is not None)
        on_gpu *= 1.5 if workload.element_bytes == 8 else 1  # those figures are for values in float32
        per_edge = np.where(self._is_gpu, on_gpu, on_cpu)
        per_row = ROW_INDEX_BYTES + self._is_gpu * 2 * per_edge  # a row's loop and its place in a halo are edges too
        if layer.edge_width:  # and each edge's features, key and dropout word
            per_edge = per_edge + layer.edge_width * workload.element_bytes + 24
        if layer.message_types:
            per_edge, per_row = per_edge + TYPED_EDGE_BYTES, per_row + RUN_INDEX_BYTES
        total = np.zeros(len(load.nodes))
        for counts in load.distinct_layers:
            rows = counts.sources + counts.incoming + counts.outgoing
            total += counts.edges * per_edge + counts.summed_edges * (24 + self._is_gpu * per_edge) + rows * per_row
            total += layer.runs(counts) * RUN_INDEX_BYTES
        is_rebuilt = workload.pairs is not None and workload.pairs.hides and load.fetches is None
        return total * (GRAPHS_WHILE_HIDING if is_rebuilt else 1)


def steps_delivered(fetched_bytes: Traffic) -> int:
    """How many steps' rows travel together, if a step without a cache fetches so much."""
    return int(np.clip(DELIVERY_BYTES // (fetched_bytes.sum(axis=0).max() + 1), 1, MOST_ASKED))


def cache_capacity(wanted: Counts | float, spare_bytes: Counts, row_bytes: int) -> Counts:
    """The rows that each rank's cache may hold."""
    return np.minimum(wanted, np.maximum(spare_bytes, 0) * SPARE_FOR_CACHE // max(row_bytes, 1))


def _byte_share(workload: Workload, share: Counts | float) -> Counts:
    """Of a dense row, from the share of its work. A sparse row has indices, which 16-bit values do not shrink."""
    return np.where(share < 1, share * workload.parameter_bytes / workload.element_bytes, 1.0)


def _forward_elements(layer: Layer, counts: LayerLoad) -> Counts:
    """The most that a layer makes of a block when nothing is kept for a backward pass."""
    runs = layer.has_runs * (layer.runs(counts) + counts.targets)
    on_source = layer.products[0] * layer.outputs + layer.inputs * (layer.kind in ATTENTION_TYPES)  # it may widen them
    on_target = layer.inputs + 3 * max(layer.outputs, layer.hidden)
    of_edges = 2 * (counts.edges + counts.targets) * (layer.edge_width + layer.edge_outputs)
    of_runs = runs * (layer.by_relation * layer.inputs * (1 + layer.extreme) + 2 * layer.outputs)
    return counts.sources * on_source + counts.targets * on_target + of_edges + of_runs


def _one_kernel_elements(
    workload: Workload, layer: Layer, counts: LayerLoad, share: Counts | float
) -> tuple[NDArray[np.bool_], Counts, Counts]:
    """Where a CPU runs the layer as `kernels.cpu.block_gat`, and what that keeps and needs for a moment.

    The counts are estimates, so a block must meet that kernel's conditions with room to spare.
    """
    rows, targets, outputs = counts.sources + counts.incoming, counts.targets, layer.outputs
    is_plain = layer.kind == "gat" and not (layer.edge_width or layer.message_types)
    is_padded = outputs // layer.heads % 8 > 0  # which takes copies
    may = is_plain and not is_padded and workload.backend == "native" and workload.element_bytes >= 4
    scores = 2 * (counts.edges + targets) * 4 * -(-layer.heads // 4)
    runs = may & (targets + 10 < rows) & (1.25 * scores <= rows * outputs)
    is_cheaper = layer.share_on_block(counts) < ONE_KERNEL_SHARE  # than projecting first
    aggregates = is_cheaper & (share == 1) & ((layer.inputs + 15) * outputs <= 1 << 16)
    of_sources = np.where(aggregates, 0, rows * outputs)  # their projections, and later the gradients of those
    of_aggregates = aggregates * (rows + 4 * targets) * layer.inputs
    return runs, of_sources + scores, of_sources + of_aggregates + (targets + counts.outgoing) * outputs + scores


def _elements(
    workload: Workload,
    layer: Layer,
    counts: LayerLoad,
    only: Counts | None,
    share: Counts | float,
    is_gpu: NDArray[np.bool_],
) -> tuple[Counts, Counts]:
    """What a layer keeps for the backward pass, and the most that it needs beside that for a moment.

    With `only`, so many of its targets get an output. `share` is as in `Layer.work`.
    """
    spread = layer.linear and counts.hops is not None
    rows, targets = counts.sources + counts.incoming, counts.targets if only is None else only
    inputs = counts.sources if spread else rows
    projected = layer.narrows if spread else layer.projects_first(rows, targets, counts.edges, share)
    model, attends = workload.model, layer.kind in ATTENTION_TYPES
    if layer.weightless:  # nothing is kept for the backward pass, but for a map of the inputs before it
        kept = inputs * (layer.features + layer.inputs) * bool(layer.features)
        return kept, (2 * rows + counts.outgoing + 2 * targets) * layer.outputs
    copied = layer.dropout or (counts.hops is not None and not spread)
    of_inputs = 1.0 if layer.features else _byte_share(workload, share)
    if layer.kind == "gcn" and layer.linear and counts.hops is None and not layer.first:
        of_inputs = np.where(projected, of_inputs, 0.0)  # or else only their aggregate is kept
    kept = inputs * layer.inputs * copied * of_inputs + targets * layer.outputs * (1 + model.layer_norm)
    if layer.features:  # their copy after dropout or an exchange, and the projection's result
        kept = kept + inputs * (layer.features * copied * _byte_share(workload, share) + layer.inputs)
    if only is not None:  # it picks the rows that those targets read, or all their sums and then theirs
        kept = kept + (rows + counts.targets) * layer.inputs
    is_fused, fused_kept, fused_passing = _one_kernel_elements(workload, layer, counts, share)
    is_fused = is_fused & ~is_gpu & (only is None)
    if attends:
        on_source, on_target = layer.products
        kept = kept + np.where(is_fused, fused_kept, (rows * on_source + targets * (on_target + 2)) * layer.outputs)
    else:
        kept = kept + np.where(projected, 0, targets * layer.inputs * (1 + layer.extreme + (layer.kind == "gin")))
        kept = kept + (layer.kind == "gin") * targets * layer.hidden
    width = np.where(projected | attends, layer.outputs, layer.inputs)
    passing = (2 * rows + counts.outgoing) * width + 2 * targets * layer.outputs
    passing = np.where(is_fused, fused_passing, passing)
    if layer.kind == "gcn" and counts.hops is None:  # if it aggregates first, only the inputs' gradient has all rows
        passing = np.where(projected, passing, (rows + targets) * width + 2 * targets * layer.outputs)
    if layer.first and not attends:  # no gradient goes back through an aggregation of features
        passing = np.where(projected, passing, 3 * targets * layer.outputs + (layer.kind == "gin") * targets * width)
    if layer.has_runs:  # each run's aggregate is kept. Its terms and its product pass, and later their gradients
        runs, aggregated = layer.runs(counts), layer.by_relation * layer.inputs * (1 + layer.extreme)
        kept = kept + runs * aggregated + (runs + targets) * (layer.edge_width + 1)
        passing = passing + (runs + targets) * (layer.outputs + max(layer.outputs, aggregated))
    # An edge's features and their projection, each also in the kernel's order; and that projection's gradients.
    of_edges = (counts.edges + targets) * (layer.edge_width + layer.edge_outputs)
    kept, passing = kept + of_edges, passing + 2 * of_edges
    return kept, np.maximum(passing, 0 if layer.first else targets * layer.outputs + 2 * inputs * layer.inputs)
