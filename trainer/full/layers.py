"""One rank's forward pass over its part of the whole graph, along the planned routes."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.storage.routes import LayerRoutes, Routes
from halograph.trainer.cost.workload import is_linear
from halograph.trainer.distributed.part import Part
from halograph.trainer.full.halo import Halo, positions_in
from halograph.trainer.full.linear_layers import SpreadAggregation, run_spread, spread_aggregation
from halograph.trainer.full.routing import NO_COPIES, Copies, Crossing, Router
from halograph.trainer.model.model import Model

Nodes = NDArray[np.int32]


class RoutedLayer(Protocol):
    def __call__(self, model: Model, index: int, x: Tensor, step: int | None) -> Tensor:
        """From the rows of this rank's own nodes and its copies, to those that the next layer takes."""


@dataclass(frozen=True)
class _Whole:
    """Any layer: the remote rows come first, and then it runs as on one machine."""

    graph: Graph
    halo: Halo | None = None
    sent: Tensor | None = None
    read: Tensor | None = None  # the places of the graph's sources among those rows, unless it reads all as they are

    def __call__(self, model: Model, index: int, x: Tensor, step: int | None) -> Tensor:
        if self.halo is not None and self.sent is not None:
            x = x if isinstance(x, Tensor) else x.dense()
            x = torch.cat([x, self.halo.start(x.index_select(0, self.sent))()])
        return model.layer(index, x if self.read is None else x.index_select(0, self.read), self.graph, step)


@dataclass(frozen=True)
class _Spread:
    aggregation: SpreadAggregation
    keys: Tensor
    wanted: Tensor | None  # the rows that get an output, unless all do

    def __call__(self, model: Model, index: int, x: Tensor, step: int | None) -> Tensor:
        x = model.layer_input(index, x, self.keys, self.aggregation.backend, step)
        return model.apply(index, lambda layer: run_spread(layer, x, self.aggregation, self.wanted), step)


class Routing:
    """Which rows cross at each layer. Every rank works that out for all from the shared topology, so they agree."""

    def __init__(self, model: Model, part: Part, routes: Routes) -> None:
        size, rank, count = part.transport.size, part.transport.rank, len(model.layers)
        if (len(routes.groups), len(routes.layers)) != (size, count):
            raise ValueError(f"the routes are for {len(routes.groups)} ranks and {len(routes.layers)} layers")
        self._model, self._choices = model, routes.layers
        self.remote = NO_COPIES.nodes  # the nodes whose inputs follow this rank's own
        self._rows = [len(part.owned)] * (count + 1)  # layer i reads the first rows[i] nodes, and writes rows[i + 1]
        self._crossings: list[Crossing | None] = [None] * count
        if size == 1:
            return
        router = Router(part.topology, np.repeat(np.arange(size, dtype=np.int32), np.diff(part.bounds)), part.keys)
        held, recomputed = router.copies(routes)
        again = recomputed.of(rank)
        self.remote = np.concatenate([again, np.setdiff1d(held.of(rank), again, assume_unique=True)])
        self._rows[:2] = len(part.owned) + len(self.remote), len(part.owned) + len(again)
        copies: list[Copies] = [held, recomputed if len(recomputed.nodes) else NO_COPIES, *[NO_COPIES] * count]
        found: dict[tuple[LayerRoutes, int], Crossing] = {}
        for index, choice in enumerate(routes.layers):
            if (key := (choice, id(copies[index]))) not in found:
                found[key] = router.crossing(routes.groups, choice, copies[index])
                part.transport.events.advance()
            self._crossings[index] = found[key]

    def layers(self, part: Part, wanted: Nodes | None = None) -> list[RoutedLayer]:
        """Over the edges that `part` shows. With `wanted`, the last layer gives outputs for these owned nodes only.

        The same rows cross either way.
        """
        builder, nodes = _Builder(self._model, part), np.concatenate([part.owned, self.remote])
        built: dict[tuple[int, ...], RoutedLayer] = {}
        layers = []
        for index, (choice, crossing) in enumerate(zip(self._choices, self._crossings, strict=True)):
            only = wanted if index == len(self._choices) - 1 else None
            read, written = self._rows[index : index + 2]
            if (key := (id(crossing), read, written, id(only))) not in built:  # like layers share their matrices
                built[key] = builder.layer(nodes[:read], written, crossing, choice.overlap, only)
                part.transport.events.advance()
            layers.append(built[key])
        return layers


class _Builder:
    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part = model, part
        self._graphs: list[tuple[Nodes, Graph]] = []

    def layer(
        self, local: Nodes, num_targets: int, crossing: Crossing | None, overlap: bool, wanted: Nodes | None
    ) -> RoutedLayer:
        part, settings = self._part, self._model.settings
        if crossing is None or not len(crossing.cross.items):
            return self.whole(local, num_targets, wanted)
        if is_linear(settings, part.backend, self._model.card.inputs):
            aggregation = spread_aggregation(part, settings, self._model.dtype, local, num_targets, crossing, overlap)
            rows = None if wanted is None else part.tensor(wanted.astype(np.int64) - part.start)
            return _Spread(aggregation, part.tensor(part.keys[local]), rows)
        if len(crossing.summed_edges):
            raise ValueError(f"the routes have partial sums, which a {settings.type} layer cannot use")
        halo = Halo(part, crossing)
        sources = np.concatenate([local, halo.incoming.astype(np.int32)])
        sent = part.tensor(halo.outgoing - part.start)
        return replace(self.whole(sources, num_targets, wanted), halo=halo, sent=sent)

    def whole(self, sources: Nodes, num_targets: int, wanted: Nodes | None) -> _Whole:
        if wanted is None:
            return _Whole(self._graph(sources, num_targets))
        block = self._part.sampler.block(wanted)
        return _Whole(self._part.graph(block), read=self._part.tensor(positions_in(sources, block.nodes)))

    def _graph(self, sources: Nodes, num_targets: int) -> Graph:
        for known, graph in self._graphs:
            if graph.num_dst == num_targets and np.array_equal(known, sources):
                return graph
        graph = self._part.graph(self._part.sampler.block(sources[:num_targets]).over(sources))
        self._graphs.append((sources, graph))
        return graph
