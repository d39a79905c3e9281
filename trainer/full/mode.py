"""Steps on the whole graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.storage.graph import TRAIN
from halograph.storage.pairs import NODES
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.kept import most_kept_in_full_mode
from halograph.trainer.cost.scoring import chunk_row_bytes, is_wide
from halograph.trainer.distributed.features import feature_table
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.examples import examples_in
from halograph.trainer.examples.base import Batch
from halograph.trainer.full.layers import RoutedLayer, Routing
from halograph.trainer.model.field import in_degrees, on_all_ranks, over_all_ranks, receptive_field
from halograph.trainer.model.inference import Embedder, Inference, last_layer
from halograph.trainer.model.model import HeadRows, Model
from halograph.trainer.modes import Step

SMALL_FIELD = 0.2  # of the edges of a whole pass. A field pays below this, even if it must be built again each time


@dataclass(frozen=True, eq=False)
class _Chosen:
    """Some owned nodes, and what picks out their embeddings on the device."""

    nodes: NDArray[np.int32]
    offsets: Tensor
    head_rows: HeadRows | None


def _of_target_type(part: Part) -> NDArray[np.int32] | None:
    """The owned nodes of the type that a task on nodes learns, where there are several types."""
    schema = part.stored.schema
    if schema is None or part.node_types is None or part.stored.unit != NODES or len(schema.nodes) == 1:
        return None
    return part.owned[part.node_types[part.start : part.stop] == schema.target]


class FullGraph:
    """Remote feature rows are fetched once; hidden rows, learned vectors and their gradients cross in each step.

    Where the outputs are too wide to hold for all nodes, as with thousands of classes, a step computes them for its
    seeds only, and validation and scoring take the last layer in chunks. In a task on one type of
    node, the last layer leaves out the other types. Validation of few nodes computes only their receptive field.
    """

    def __init__(self, model: Model, part: Part, train: TrainSettings, routes: Routes) -> None:
        self._model, self._part = model, part
        self._reduction = routes.reduction
        self._schedule = examples_in(part.stored).schedule(part, train, whole=True)
        self.steps_per_epoch = self._schedule.steps_per_epoch
        wide = part.objective.unit == NODES and is_wide(model.workload, len(part.owned), part.chunk_bytes)
        self._wide = bool(part.transport.max(int(wide)))
        self._routing = Routing(model, part, routes)
        self._outputs = part.owned_in(TRAIN) if self._wide else _of_target_type(part)  # None for all owned nodes
        self._layers = self._routing.layers(part, self._outputs)
        remote = self._routing.remote
        self.features = feature_table(part, model.card, remote)
        self._x = self.features.held()
        held = np.concatenate([part.owned, remote])
        self._keys = part.tensor(part.keys[held] if model.joins_inputs else part.keys[:0].copy())
        self._lookup = model.vectors.look_up(held) if model.vectors else None
        self._embedder = Embedder(model, part)
        # Those last asked for stay on the device, as every epoch of a task on nodes asks for the same.
        self._seeds = self._targets = self._choose(self._schedule.batch(0).seeds)
        kept_bytes = int(most_kept_in_full_mode(model.workload, len(part.owned), part.chunk_bytes))
        self._inference = Inference(model, part, self.features, self._embedder, kept_bytes)
        self._judged: tuple[NDArray[np.int32], bool] | None = None  # the last targets, and whether their field is small
        self._on_cpus = on_all_ranks(part, not is_gpu(part.device))  # a GPU would upload a field's blocks each time

    def steps(self, epoch: int) -> Iterator[Step]:
        for step in range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch):
            with self._part.meter.phase("sample"):
                batch = self._schedule.batch(step)
                layers = self._routing.layers(self._part.hiding(batch.hidden)) if batch.hidden else self._layers
            yield Step(batch, self._embeddings_of_seeds(batch, layers, step), self._reduction)

    def finish(self) -> None:
        """Nothing runs ahead."""

    @torch.no_grad()
    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        return self._inference.embed(targets) if self._has_small_field(targets) else self._embed(targets)[0]

    @torch.no_grad()
    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        embeddings, inputs = self._embed(self._part.owned)
        return embeddings, RowTable(self._part, inputs)

    def _has_small_field(self, targets: NDArray[np.int32]) -> bool:
        part, layers = self._part, len(self._layers)
        if not self._on_cpus:
            return False
        if not on_all_ranks(part, self._judged is not None and np.array_equal(self._judged[0], targets)):
            edges = sum(int(in_degrees(part, nodes).sum()) for nodes in receptive_field(part, targets, layers)[1:])
            self._judged = targets.copy(), over_all_ranks(part, edges) < SMALL_FIELD * layers * part.topology.num_edges
        return self._judged is not None and self._judged[1]

    def _embeddings_of_seeds(self, batch: Batch, layers: list[RoutedLayer], step: int) -> Tensor:
        if batch.seeds is not self._seeds.nodes:
            self._seeds = self._choose(batch.seeds)
        first = self._first_rows(step)
        last = self._run(layers, 0, first, first, step)
        # Selecting keeps even an empty result tied to the exchanges, so that their backward runs on every rank.
        last = last if self._wide else last.index_select(0, self._seeds.offsets)
        return self._model.embeddings(last, self._seeds.head_rows, self._part.backend, step)

    def _embed(self, targets: NDArray[np.int32]) -> tuple[Iterator[Tensor], Tensor]:
        """The embeddings, and the last layer's inputs."""
        model, part, hidden = self._model, self._part, len(self._layers) - 1
        first = self._first_rows(None)
        inputs = self._run(self._layers[:hidden], 0, first, first, None)
        if self._wide or (self._outputs is not None and targets is part.owned):
            chunked = last_layer(model, part, inputs, targets)
            return self._embedder.in_chunks(chunked, targets), inputs
        last = self._run(self._layers[hidden:], hidden, inputs, first, None)
        _, row_bytes = chunk_row_bytes(model.workload, model.workload.layers[-1])
        chunks = part.chunks(len(targets), row_bytes)
        if targets is part.owned:
            return (self._embedder(last[rows], targets[rows]) for rows in chunks), inputs
        if targets is not self._targets.nodes:
            self._targets = self._choose(targets)
        last, head_rows = last.index_select(0, self._targets.offsets), self._targets.head_rows
        return (model.embeddings(last[rows], head_rows and head_rows[rows], part.backend) for rows in chunks), inputs

    def _choose(self, nodes: NDArray[np.int32]) -> _Chosen:
        part, outputs = self._part, self._outputs
        offsets = nodes.astype(np.int64) - part.start if outputs is None else np.searchsorted(outputs, nodes)
        return _Chosen(nodes, part.tensor(offsets), self._embedder.rows(nodes))

    def _first_rows(self, step: int | None) -> Tensor:
        table = self._model.vectors
        vectors = table.take(self._lookup, step) if table and self._lookup else None
        return self._model.first_rows(self._x, vectors, self._keys, self._part.backend, step)

    def _run(self, layers: list[RoutedLayer], start: int, x: Tensor, first: Tensor, step: int | None) -> Tensor:
        """`x` through these layers, of which the first is number `start`."""
        for index, layer in enumerate(layers, start):
            x = self._model.with_first_rows(layer(self._model, index, x, step), lambda: first)
        return x
