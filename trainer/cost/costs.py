"""The one cost model: the time and memory of an epoch, from a cluster's profile and the load on its ranks.

It follows each rank's clock through a step. A rank computes at its own speeds; an exchange starts when a rank and its
peers are all there, and lasts as long as the busiest link or shared uplink that the rank uses. The constants for
nodes' steps are fitted to epochs on the benchmarks' uniform cluster.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.job import MODEL_TYPES
from halograph.trainer.cost.gradient_sum import SumCost
from halograph.trainer.cost.load import Counts, Fetches, LayerLoad, Load, Traffic, TypeLoad
from halograph.trainer.cost.memory import MemoryModel, cache_capacity, steps_delivered
from halograph.trainer.cost.workload import PASS, Layer, Workload

BYTE_WORK = 60  # operations that a byte takes from its sender and from its receiver, in copies and the network stack
PARAMETER_WORK = 6 * PASS  # Adam, and flattening the gradient
PACKING_WORK = 60  # for each byte of gradients between groups, to put it in its exact code or take it out
GATHER_WORK = 13  # for each byte of a sampled step's features, which lie all over the memory
# Fixed costs, as multiples of a plain layer's.
HOP_LAYERS = 0.25
SUM_LAYERS = 0.2
SPREAD_LAYERS = 0.6
STEP_LAYERS = 3.5
SAMPLE_LAYERS = 1.7
PAIR_LAYERS = 3.0
VECTOR_LAYERS = 1.0
SHARING_LAYERS = 2.0  # to pick the rows that leave, place those that arrive, and wait for the slowest, each way
OTHER_BLOCK_LAYERS = 0.05  # to sample another rank's block
VECTOR_WORK = 12 * PASS  # for each entry of a vector that a step reads: its copies, its gradient and Adam
ENCODER_LAYERS = 0.4  # for each node type
TYPICAL_RUNS = 2  # into a node, where they have not been counted
# As multiples of the time that sampling an edge takes.
PAIR_EDGES = 4  # to put an example in its batch, which every rank does for all
HIDDEN_PAIR_EDGES = 12  # to find its edges in the graph
REBUILT_EDGES = 1.5  # to build a layer's edge and its reverse again
BLOCK_EDGES = 0.7  # to sample an edge and derive its matrices
SOURCE_EDGES = 1.0  # to look up what a block knows of a source
CACHED_EDGES = 1.0  # to decide on a remote row, and to find its slot
OTHER_EDGES = 0.4  # to sample an edge of another rank's block, of which no graph is built
# A mapped row that the system has dropped is read again with its page. The disk is not measured, so this is an SSD's.
PAGE_BYTES, DISK_SPEED = 4096, 400e6


@dataclass(frozen=True, eq=False)
class Estimate:
    """Of one epoch."""

    seconds: float
    busy_seconds: Counts  # computing
    memory_bytes: Counts
    spilled_bytes: Counts  # features and hidden rows that a GPU leaves in host memory
    mapped_bytes: Counts  # those that a CPU leaves in files
    overflow: float  # the sum over ranks of the share by which each exceeds its memory; 0 if all fit
    row_bytes: Traffic
    gradient_bytes: Traffic
    row_seconds: float  # on the wire, whether or not work hides them
    gradient_seconds: float

    @property
    def maps(self) -> bool:
        return bool(self.mapped_bytes.any())

    @property
    def badness(self) -> tuple[float, bool, float]:
        """The best estimate has the least."""
        return self.overflow, self.maps, self.seconds


class CostModel:
    def __init__(self, workload: Workload, cluster: ClusterProfile) -> None:
        self.workload, self.cluster = workload, cluster
        self.dense, self.sparse, self.sampling, self.fixed, self.memory = np.array(
            [(w.dense_speed, w.sparse_speed, w.sample_speed, w.fixed_seconds, w.memory_bytes) for w in cluster.workers]
        ).T
        self.plain = np.array([w.plain_seconds or w.fixed_seconds for w in cluster.workers])
        self._upload_seconds = np.array([1 / w.upload_speed if w.is_gpu else 0.0 for w in cluster.workers])  # a byte's
        self._is_gpu = np.array([w.is_gpu for w in cluster.workers])
        self._memory_model = MemoryModel(workload, self.memory, self._is_gpu)
        self._shares = workload.product_shares(self._is_gpu)
        # Sampled mode fetches through host memory, which between GPUs is slower than the way of the gradients.
        self.fetching = CostModel(workload, cluster.through_hosts()) if cluster.host_links else self
        sides = np.zeros((2, len(cluster.shared), len(cluster.workers)))
        for index, shared in enumerate(cluster.shared):
            sides[0, index, list(shared.first)] = sides[1, index, list(shared.second)] = 1
        self._from, self._to = np.concatenate(sides), np.concatenate(sides[::-1])  # [shared links x 2 ways, ranks]
        self._shared_rates = np.array([shared.bytes_per_second for shared in cluster.shared] * 2)
        self._sums: dict[tuple[int, ...] | None, SumCost] = {}

    def estimate(self, load: Load, reduction: tuple[int, ...] | None = None) -> Estimate:
        (memory, spilled), step = self._memory_model.peak_bytes(load), _Step(self)
        if load.fetches is not None:
            self._sample_and_fetch(step, load, self.memory - memory, spilled)
        phases = [self._phases(layer, counts) for layer, counts in zip(self.workload.layers, load.layers, strict=True)]
        self._make_batch(step, load)
        vectors = None if load.vectors is None else load.vectors * self.workload.vector_bytes
        if vectors is not None:
            step.exchange(vectors)
        if load.types is not None:
            encoding = (self.workload.encoder_work(self._shares) * load.types.inputs).sum(axis=0)
            encoding = encoding + load.layers[0].sources * self.workload.age_work
            step.compute(encoding / self.dense + ENCODER_LAYERS * len(load.types.inputs) * self.plain)
        for phase in phases:
            phase.run(step, backward=False)
        step.compute(load.seeds * (6 * self.workload.head_parameters + 3 * PASS * self.workload.head_row) / self.dense)
        self._score_pairs(step, load)
        for phase in reversed(phases):
            early_clock = float(step.clock.max())  # in the end, when the first layer's backward pass begins
            phase.run(step, backward=True)
        if vectors is not None:
            step.exchange(vectors.T)
            work = load.vectors_read * self.workload.inputs.vector_width * VECTOR_WORK
            step.compute(work / self.dense + VECTOR_LAYERS * self.plain)
        row_bytes, row_seconds = step.bytes.copy(), step.wire_seconds
        self._sum_gradients(step, reduction, early_clock)
        step.compute(self.workload.parameters * PARAMETER_WORK / self.dense + STEP_LAYERS * self.plain)
        # Sampled mode fetches beside the steps, which hides the rows unless the links need longer for all their bytes.
        fetched = row_bytes + (self.fetching is self) * (step.bytes - row_bytes) * self._sums[reduction].wire_share
        wire = self.fetching.wire_seconds(fetched).max() if load.fetches else 0.0
        return Estimate(
            float(max(step.clock.max(), wire)) * load.steps,
            step.busy * load.steps,
            memory,
            spilled * self._is_gpu,
            spilled * ~self._is_gpu,
            float(np.maximum(memory / self.memory - 1, 0).sum()),
            row_bytes * load.steps,
            (step.bytes - row_bytes) * load.steps,
            row_seconds * load.steps,
            (step.wire_seconds - row_seconds) * load.steps,
        )

    def unit_seconds(self) -> tuple[Counts, Counts]:
        """What an owned node and an in-edge cost each rank in a step, with nothing remote and encoders aside."""
        works = [layer.work(layer.narrows, self._share_of(layer)) for layer in self.workload.layers]
        per_node = sum(w.source + w.target + TYPICAL_RUNS * w.run for w in works)
        per_node += self.workload.inputs.vector_width * VECTOR_WORK * (not self.workload.is_typed)
        per_edge = sum(w.edge for w in works) / self.sparse + sum(w.edge_dense for w in works) / self.dense
        return per_node / self.dense, per_edge

    def type_seconds(self) -> NDArray[np.float64]:
        """[types, ranks]: what an owned node of a typed graph costs beyond `unit_seconds`."""
        workload = self.workload
        vectors = np.array(workload.vector_types) * workload.inputs.vector_width * VECTOR_WORK
        return (workload.encoder_work(self._shares) + vectors[:, None]) / self.dense

    def speeds(self, nodes: float, edges: float) -> Counts:
        """Each rank's speed on a graph of this size, the fastest being 1."""
        per_node, per_edge = self.unit_seconds()
        seconds = per_node * nodes + per_edge * edges * (self.workload.model.layers > 0)
        if pairs := self.workload.pairs:
            seconds = seconds + pairs.examples * pairs.example_work / self.dense
        return seconds.min() / seconds

    def wire_seconds(self, traffic: Traffic) -> Counts:
        """How long each rank's links take over these bytes."""
        pairs = np.where(traffic > 0, self.cluster.latency + traffic * self.cluster.byte_seconds, 0)
        arriving, leaving = (self._from @ traffic) * self._to, (self._to @ traffic.T) * self._from
        shared = (arriving + leaving > 0) * (arriving.sum(axis=1) / self._shared_rates)[:, None]
        return np.maximum(np.maximum(pairs, pairs.T).max(axis=0), shared.max(axis=0, initial=0))

    def _make_batch(self, step: "_Step", load: Load) -> None:
        """A batch of pairs, the layers without its edges in full mode, and who wants which vectors in sampled mode."""
        if pairs := self.workload.pairs:
            edges: Counts | float = pairs.examples * (PAIR_EDGES + pairs.hides * HIDDEN_PAIR_EDGES)
            if pairs.hides and load.fetches is None:
                edges += REBUILT_EDGES * sum(counts.edges + counts.summed_edges for counts in load.distinct_layers)
            step.compute(edges / self.sampling)
        if load.fetches is not None and load.vectors is not None:
            step.ask_for(load.vectors)

    def _score_pairs(self, step: "_Step", load: Load) -> None:
        """Embeddings go to the ranks whose examples name them, and their gradients come back."""
        workload, work = self.workload, self.workload.pairs
        if work is None or load.pairs is None:
            return
        embeddings = load.pairs.travelling * workload.outputs * workload.parameter_bytes
        if not workload.inputs.timed:  # in time, a rank embeds all that its examples name
            step.ask_for(load.pairs.travelling)
        step.exchange(embeddings)
        dense = load.pairs.examples * work.example_work + 2 * PASS * work.draws * work.draw_elements
        step.compute(dense / self.dense + PAIR_LAYERS * self.plain)
        step.exchange(embeddings.T)

    def _share_of(self, layer: Layer) -> Counts | float:
        """In a typed graph the features go to the encoders, and to no layer."""
        return self._shares[0] if layer is self.workload.layers[0] and not self.workload.is_typed else 1.0

    def _phases(self, layer: Layer, counts: LayerLoad) -> "_Phases":
        spread = layer.linear and counts.hops is not None
        rows = counts.sources + (0 if spread else counts.incoming)
        share = self._share_of(layer)
        projected = layer.narrows if spread else layer.projects_first(rows, counts.targets, counts.edges, share)
        work = layer.work(projected, share)
        on_sources, on_targets = rows * work.source / self.dense, counts.targets * work.target / self.dense
        on_targets = on_targets + layer.runs(counts) * work.run / self.dense
        per_edge, width = work.edge / self.sparse + work.edge_dense / self.dense, layer.sent_width
        whole = on_sources + on_targets + counts.edges * per_edge
        if counts.hops is None and self.workload.backend == "native":
            whole = whole * np.where(self._is_gpu, 1.0, layer.share_on_block(counts, share < 1))
        whole = whole + self.fixed
        nothing = np.zeros(len(rows))
        if counts.shared is not None:
            # Each way the rows that leave are gathered, and the next layer's inputs are put together.
            copied = counts.shared.sum(axis=1) + 2 * (counts.targets + counts.shared.sum(axis=0))
            placing = 2 * (copied * PASS * layer.outputs / self.dense + SHARING_LAYERS * self.plain)
            outputs = counts.shared * (layer.outputs * self.workload.element_bytes)
            return _Phases(whole + placing / 2, nothing, placing / 2, (outputs,), layer.first)
        if counts.hops is None:
            return _Phases(nothing, nothing, whole, (), layer.first)
        hops = tuple(hop * (width * self.workload.element_bytes) for hop in counts.hops)
        copying = PASS * width / self.dense
        before = (counts.outgoing + counts.summed_edges) * per_edge + 3 * counts.sources * copying
        joining = 2 * (counts.incoming + counts.sources) * copying + SPREAD_LAYERS * self.plain
        if not spread:
            return _Phases(before, nothing, whole + joining, hops, layer.first)
        during = nothing
        if counts.overlap:
            own_rows = counts.targets * layer.product_work / self.dense if layer.kind == "sage" else 0
            during = (counts.edges - counts.far_edges) * per_edge + own_rows
            joining = joining + (4 * counts.targets - counts.sources) * copying + SPREAD_LAYERS * self.plain / 2
        return _Phases(before + on_sources, during, whole - on_sources - during + joining, hops, layer.first)

    def _sample_and_fetch(self, step: "_Step", load: Load, spare_bytes: Counts, spilled: Counts) -> None:
        workload, row_bytes = self.workload, np.array(self.workload.feature_bytes)
        is_above_shared = False
        for layer in load.layers:
            edges = BLOCK_EDGES * layer.edges + SOURCE_EDGES * layer.sources
            step.compute(edges / self.sampling + SAMPLE_LAYERS * self.plain)
            if is_above_shared:  # an owner learns what is asked of it by sampling the others' blocks too
                others = OTHER_EDGES * (layer.edges.sum() - layer.edges) / self.sampling
                step.compute(others + OTHER_BLOCK_LAYERS * (len(self.plain) - 1) * self.plain)
            is_above_shared |= layer.shared is not None
        if not row_bytes.any():
            return
        self._fetch(step, load, spare_bytes, self._is_gpu & (spilled > 0))
        owned, inputs = row_bytes @ load.owned_by_type, row_bytes @ load.inputs_by_type
        widths = (workload.is_compact * workload.feature_widths)[:, None] * self._shares
        unpacked = (widths * load.inputs_by_type).sum(axis=0)
        step.compute((inputs * GATHER_WORK + unpacked * PASS) / self.dense)
        # At worst, the rows that a rank has room for are no likelier than the others.
        absent = (spilled > 0) * (1 - np.minimum(cache_capacity(np.inf, spare_bytes, 1) / np.maximum(owned, 1), 1))
        pages = np.maximum(row_bytes, PAGE_BYTES * (row_bytes > 0)) @ load.inputs_by_type
        step.compute(absent * np.where(self._is_gpu, inputs * self._upload_seconds, pages / DISK_SPEED))

    def _fetch(self, step: "_Step", load: Load, spare_bytes: Counts, spills: NDArray[np.bool_]) -> None:
        """The cache of a GPU that `spills` is in host memory too."""
        assert load.fetches is not None
        fetches, row_bytes, byte_seconds = load.fetches, self.workload.feature_bytes, self.fetching.cluster.byte_seconds
        if load.types is None:
            cached = np.where(spills, fetches.cache_rows, cache_capacity(fetches.cache_rows, spare_bytes, row_bytes[0]))
            missed = fetches.rows * (1 - _hit_rates(fetches, cached, byte_seconds))
            missed_bytes = row_bytes[0] * missed
        else:
            room = np.where(spills, np.inf, cache_capacity(np.inf, spare_bytes, 1))
            cached = np.minimum(load.types.cache_bytes, room)
            missed, missed_bytes = _missed_by_type(load.types, row_bytes, cached, byte_seconds)
        step.compute(CACHED_EDGES * fetches.rows.sum(axis=0) / self.sampling)
        steps = steps_delivered(load.fetched_bytes(row_bytes))
        for traffic in (8 * (1 - np.eye(len(missed))), 4 * missed.T, missed_bytes):  # counts, ids and rows
            step.in_background(traffic, steps)

    def _sum_gradients(self, step: "_Step", groups: tuple[int, ...] | None, early_clock: float) -> None:
        """On CPUs, those of the later layers leave at `early_clock`, while the first layer's are being computed."""
        if groups not in self._sums:
            self._sums[groups] = SumCost.of(self.workload, self.cluster, groups, self.wire_seconds)
        if len(self.dense) == 1:
            return
        found, workload, began = self._sums[groups], self.workload, step.clock.max()
        overlaps = workload.model.type in MODEL_TYPES and not self._is_gpu.any()
        early = overlaps * sum(layer.parameters for layer in workload.layers[1:]) / (workload.parameters + 1)
        handled = found.traffic.sum(axis=0) + found.traffic.sum(axis=1)
        handling = (handled * BYTE_WORK + found.packed_bytes * PACKING_WORK) / self.dense
        step.compute(handling + (1 + (early > 0)) * SUM_LAYERS * self.plain)
        flowed = max(began + (1 - early) * found.flowing_seconds, early_clock + found.flowing_seconds)
        step.clock = np.full(len(handled), max(flowed, step.clock.max()) + found.waiting_seconds)
        step.bytes += found.traffic
        step.wire_seconds += found.flowing_seconds + found.waiting_seconds


def _hit_rates(fetches: Fetches, cached: Counts, byte_seconds: Traffic) -> Traffic:
    """[owner, holder]. Each cache is divided in proportion to its owners' costs, as far as they have rows to hold."""
    reach = fetches.rows / np.maximum(fetches.rows.sum(axis=0), 1e-9) * fetches.reach
    rates = np.zeros(reach.shape)
    for _ in range(3):  # what a wholly cached owner leaves over goes to the others
        weights = byte_seconds * (rates < 1)
        left = np.maximum(cached - (rates * reach).sum(axis=0), 0)
        rates = np.minimum(rates + weights * left / np.maximum((weights * reach).sum(axis=0), 1e-30), 1)
    return rates


def _missed_by_type(
    types: TypeLoad, row_bytes: tuple[int, ...], cache_bytes: Counts, byte_seconds: Traffic
) -> tuple[Traffic, Traffic]:
    """The rows and the bytes that a step fetches. A byte of cache saves most on the type whose rows return soonest."""
    assert types.reach is not None
    rows, sizes, left = np.zeros(byte_seconds.shape), np.zeros(byte_seconds.shape), cache_bytes
    chances = types.remote.sum(axis=(1, 2)) / np.maximum(types.reach.sum(axis=1), 1)
    for kind in np.argsort(-chances, kind="stable"):
        if row := row_bytes[kind]:
            cached = np.minimum(left / row, types.reach[kind])
            fetches, left = Fetches(types.remote[kind], types.reach[kind], 0), left - cached * row
            missed = fetches.rows * (1 - _hit_rates(fetches, cached, byte_seconds))
            rows, sizes = rows + missed, sizes + missed * row
    return rows, sizes


class _Step:
    def __init__(self, model: CostModel) -> None:
        size = len(model.dense)
        self._model = model
        self.clock, self.busy, self.bytes = np.zeros(size), np.zeros(size), np.zeros((size, size))
        self.wire_seconds = 0.0

    def compute(self, seconds: Counts) -> None:
        self.clock, self.busy = self.clock + seconds, self.busy + seconds

    def in_background(self, traffic: Traffic, steps: int) -> None:
        """Bytes that nobody waits for, but that take their share of the processors. So many steps share a message."""
        if traffic.any():
            model = self._model
            handling = (traffic.sum(axis=0) + traffic.sum(axis=1)) * BYTE_WORK / model.dense
            self.compute(handling + HOP_LAYERS * model.plain / steps)
            self.bytes += traffic
            self.wire_seconds += float(model.fetching.wire_seconds(traffic).max())

    def ask_for(self, rows: Traffic) -> None:
        """Each rank tells the owners how many of their rows it wants, and then which."""
        self.exchange(8 * (1 - np.eye(len(rows))))
        self.exchange(4 * rows.T)

    def exchange(self, traffic: Traffic, meanwhile: Counts | float = 0.0) -> None:
        if not traffic.any():
            self.compute(np.zeros(len(self.clock)) + meanwhile)
            return
        model, peers = self._model, (traffic + traffic.T) > 0
        involved = peers.any(axis=0)
        handling = (traffic.sum(axis=0) + traffic.sum(axis=1)) * BYTE_WORK / model.dense
        posting = involved * HOP_LAYERS * model.plain
        wire = model.wire_seconds(traffic)
        posted = self.clock + posting
        began = np.maximum(posted, (peers * posted).max(axis=1))
        self.clock = np.maximum(began + wire, posted + handling + meanwhile)
        self.busy = self.busy + posting + handling + meanwhile
        self.bytes += traffic
        self.wire_seconds += float(wire.max())


@dataclass(frozen=True, eq=False)
class _Phases:
    """A layer's seconds before, during and after its exchange, forward and backward together."""

    before: Counts
    during: Counts
    after: Counts
    hops: tuple[Traffic, ...]  # bytes
    first: bool

    def run(self, step: _Step, backward: bool) -> None:
        forward_share = 0.5 if self.first else 0.4  # the backward pass has two products for each one, but in the first
        share = 1 - forward_share if backward else forward_share
        step.compute(share * (self.after if backward else self.before))
        for index, hop in enumerate([hop.T for hop in reversed(self.hops)] if backward else self.hops):
            step.exchange(hop, share * self.during if index == 1 else 0.0)
        step.compute(share * (self.before if backward else self.after))
