"""Exact inference, one layer at a time over all neighbours, in bounded memory. Each node is computed by its owner."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from halograph.trainer.cost.kept import most_kept_bytes
from halograph.trainer.cost.scoring import first_row_bytes
from halograph.trainer.device import upload
from halograph.trainer.distributed.features import FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.exact_layers import Allowance, LayerTask, exact_layer, joined
from halograph.trainer.model.field import Nodes, Subset, on_all_ranks, receptive_field
from halograph.trainer.model.model import HeadRows, Model


class Embedder:
    """Turns the last layer's outputs for a rank's nodes into what the head takes."""

    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part = model, part
        # In time a head's rows depend on the moment, and `ModelInTime` makes them.
        self._owned = None if part.stored.timed else model.head_rows(part.stored, part.stored_indices())

    def rows(self, nodes: Nodes) -> HeadRows | None:
        return self._owned and self._owned.take(nodes - self._part.start, self._part.device)

    def __call__(self, last: Tensor, nodes: Nodes, step: int | None = None) -> Tensor:
        return self._model.embeddings(last, self.rows(nodes), self._part.backend, step)

    def in_chunks(self, chunks: Iterator[Tensor], nodes: Nodes) -> Iterator[Tensor]:
        for last in chunks:
            yield self(last, nodes[: len(last)])
            nodes = nodes[len(last) :]


class Inference:
    """The `Embeddings` of a placed model, from a table of features.

    It computes the targets' receptive field and no more. What it builds for that, it keeps while it is asked for the
    same targets, as validation does: up to `kept_bytes`, or by default as much as the plan of a sampled rank allows.
    """

    def __init__(
        self,
        model: Model,
        part: Part,
        features: FeatureTable,
        embedder: Embedder | None = None,
        kept_bytes: int | None = None,
    ) -> None:
        self._model, self._part, self.features = model, part, features
        self._embedder = embedder or Embedder(model, part)
        self._kept_bytes = bytes_to_keep(model, part) if kept_bytes is None else kept_bytes
        self._last: _Pass | None = None

    def embed(self, targets: Nodes) -> Iterator[Tensor]:
        last = self._last
        if not on_all_ranks(self._part, last is not None and np.array_equal(targets, last.targets)) or last is None:
            self._last = last = None  # what it kept goes before the next is made
            self._last = last = _Pass(self._model, self._part, self.features, targets.copy(), self._kept_bytes)
        return self._embedder.in_chunks(last.run()[0], targets)

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        part, self._last = self._part, None
        outputs, inputs = _Pass(self._model, part, self.features, part.owned, 0).run()
        table = self.features if inputs is None else RowTable(part, inputs)
        assert isinstance(table, RowTable)  # a typed graph's inputs are always joined
        return self._embedder.in_chunks(outputs, part.owned), table


def bytes_to_keep(model: Model, part: Part) -> int:
    offsets, all_nodes = part.topology.offsets, part.topology.num_nodes
    edges = int(offsets[part.stop] - offsets[part.start])
    return int(most_kept_bytes(model.workload, len(part.owned), edges, all_nodes, part.chunk_bytes))


@torch.no_grad()
def last_layer(model: Model, part: Part, inputs: Tensor, targets: Nodes) -> Iterator[Tensor]:
    """Its outputs for `targets` in chunks, from `inputs`, which start with those of the owned nodes. A collective."""
    task = LayerTask(model, part, len(model.layers) - 1, Subset(part, part.owned), targets)
    for out in exact_layer(task, Allowance(part, 0))(inputs[: len(part.owned)]):
        yield out
        part.transport.events.advance()


class _Pass:
    """All layers for some owned nodes. Making one is a collective."""

    @torch.no_grad()
    def __init__(self, model: Model, part: Part, features: FeatureTable, targets: Nodes, kept_bytes: int) -> None:
        self._model, self._part, self._features, self.targets = model, part, features, targets
        self._field, allowance = receptive_field(part, targets, model.settings.layers), Allowance(part, kept_bytes)
        tables, raw = [Subset(part, nodes) for nodes in self._field[:-1]], None if model.joins_inputs else features
        self._first = tables[0]
        self._layers = [
            exact_layer(LayerTask(model, part, index, sources, nodes, None if index else raw), allowance)
            for index, (sources, nodes) in enumerate(zip(tables, self._field[1:], strict=True))
        ]

    @torch.no_grad()
    def run(self) -> tuple[Iterator[Tensor], Tensor | None]:
        """The last layer's outputs, and its table of inputs unless those are the features. A collective.

        The outputs come in chunks, each made when it is asked for. Every rank must ask for all of its own.
        """
        model, part, last = self._model, self._part, len(self._layers) - 1
        inputs = joined(part, self._first_rows(), len(self._field[0])) if model.joins_inputs else None
        first = inputs if model.settings.type == "lightgcn" else None  # no other needs them again
        for index in range(last):
            inputs = joined(part, self._outputs(index, inputs, first), len(self._field[index + 1]))
        return self._outputs(last, inputs, first), inputs

    @torch.no_grad()
    def _outputs(self, index: int, inputs: Tensor | None, first: Tensor | None) -> Iterator[Tensor]:
        part, to_come = self._part, self._field[index + 1]

        def first_rows() -> Tensor:
            assert first is not None
            places = torch.from_numpy(self._first.places(nodes))
            return first.index_select(0, upload(places, first.device)).to(part.device)

        for out in self._layers[index](inputs):
            nodes, to_come = to_come[: len(out)], to_come[len(out) :]
            yield self._model.with_first_rows(out, first_rows)
            part.transport.events.advance()

    def _first_rows(self) -> Iterator[Tensor]:
        model, part, table, nodes = self._model, self._part, self._model.vectors, self._first.nodes
        spans = part.chunks(len(nodes), first_row_bytes(model.workload))
        if self._first.is_whole:
            for span in spans:
                own, keys = self._features.owned_rows(span), part.tensor(part.keys[nodes[span]])
                yield model.first_rows(own, table.settled(span) if table else None, keys, part.backend, None)
            return
        for chunk in np.array_split(nodes, part.transport.max(len(spans))):
            own, vectors = self._features.fetch(chunk), table.take(table.look_up(chunk), None) if table else None
            yield model.first_rows(own, vectors, part.tensor(part.keys[chunk]), part.backend, None)
