"""Embeddings of nodes as they were at given moments. Training, validation and prediction all sample that past."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels import Graph
from halograph.storage.schema import Moments
from halograph.trainer.cost.kept import kept_layer_bytes
from halograph.trainer.device import upload
from halograph.trainer.distributed.features import Features, FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.model.ages import log_ages
from halograph.trainer.model.inference import bytes_to_keep
from halograph.trainer.model.labels_in_time import EarlierLabels
from halograph.trainer.model.model import HeadRows, Model
from halograph.trainer.sampled.sampler import Block

Nodes = NDArray[np.int32]
# Outside training, samples are those of this seed and step, so that a score depends on the model and the data alone.
SCORING_DRAW = 0, -1


class Numbering(Protocol):
    """What is known of each node of the whole graph, by the number that blocks give it."""

    keys: NDArray[np.int64]
    nodes: Nodes  # its stored index
    backend: str

    @property
    def node_moments(self) -> Moments: ...


@dataclass(frozen=True, eq=False)
class Past:
    """The sampled past of some seeds, with its inputs on the device."""

    blocks: Sequence[Block]
    graphs: Sequence[Graph]
    nodes: Nodes  # the distinct ones of the first block, which may have a node at many moments
    places: NDArray[np.integer]  # for each node of that block, its place among them
    features: Features  # of `nodes`
    vectors: Tensor | None


def distinct_seeds(nodes: Nodes, moments: Moments) -> tuple[Nodes, Moments, NDArray[np.intp]]:
    """Each pair of a node and a moment once, and the place among those of each that was given."""
    times, at = np.unique(moments, return_inverse=True)
    _, first, places = np.unique(nodes.astype(np.int64) * len(times) + at, return_index=True, return_inverse=True)
    return nodes[first], moments[first], places


class ModelInTime:
    """A node is encoded once, however many moments it is seen from. Its age is added for each of them."""

    def __init__(self, model: Model, numbering: Numbering, labels: EarlierLabels | None) -> None:
        assert model.card.types and model.card.types.timing
        self._model, self._numbering, self._labels = model, numbering, labels
        self.timing = model.card.types.timing

    def embeddings(self, past: Past, step: int | None) -> tuple[Tensor, Tensor]:
        """The seeds' embeddings, and their inputs to the last layer."""
        model, numbering, inputs = self._model, self._numbering, past.blocks[0]
        assert inputs.moments is not None

        def tensor(values: NDArray[np.generic]) -> Tensor:
            return upload(torch.from_numpy(values), past.graphs[0].device)

        keys = tensor(np.asarray(numbering.keys[past.nodes]))
        rows = model.first_rows(past.features, past.vectors, keys, numbering.backend, step)
        ages = log_ages(inputs.moments, numbering.node_moments[inputs.nodes], self.timing.span)
        x = last_inputs = first = model.aged(rows.index_select(0, tensor(past.places)), tensor(ages))
        for index, graph in enumerate(past.graphs):
            last_inputs, x = x, model.with_first_rows(model.layer(index, x, graph, step), lambda: first)
        labels = tensor(self._labels.inputs(past.blocks, numbering.nodes[inputs.nodes])) if self._labels else None
        head_rows = HeadRows(past.graphs[-1].keys[: len(x)], labels) if model.settings.head else None
        return model.embeddings(x, head_rows, numbering.backend, step), last_inputs[: len(x)]


@dataclass(frozen=True, eq=False)
class _Drawn:
    """All of a batch's past that depends on neither weights nor features, in host memory."""

    blocks: Sequence[Block]
    graphs: Callable[[], list[Graph]]
    nodes: Nodes  # these two as in `Past`
    places: NDArray[np.integer]
    repeats: NDArray[np.intp]  # for each seed that was given, its place among the distinct ones


class InferenceInTime:
    """A rank may embed any node: it has the whole topology, and fetches the features."""

    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part = model, part
        labels = EarlierLabels(model.labelled, part.stored, model.folder) if model.settings.label_inputs else None
        self.network = ModelInTime(model, part, labels)
        self._kept: dict[bytes, _Drawn] = {}  # by the seeds and their moments
        self._room = bytes_to_keep(model, part)

    def batches(self, count: int, seeds_each: int = 1) -> list[NDArray[np.intp]]:
        """Runs of so many examples, as many on every rank, and at least one. A collective."""
        size = max(self.network.timing.batch_size // seeds_each, 1)
        return np.array_split(np.arange(count), self._part.transport.max(max(-(-count // size), 1)))

    @torch.no_grad()
    def embed(
        self, features: FeatureTable, nodes: Nodes, moments: Moments, again: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `ModelInTime.embeddings`, for one batch, in which seeds may repeat. A collective.

        `again` says that the same batch will be asked for again, so its blocks are kept if there is room.
        """
        model, part, key = self._model, self._part, nodes.tobytes() + moments.tobytes()
        if (drawn := self._kept.get(key)) is None:
            drawn = self._draw(nodes, moments)
            if again and (size := self._size_of(drawn)) <= self._room:
                self._kept[key], self._room = drawn, self._room - size
        graphs, inputs, repeats = drawn.graphs(), drawn.nodes, part.tensor(drawn.repeats)
        vectors = model.vectors.take(model.vectors.look_up(inputs), None) if model.vectors else None
        past = Past(drawn.blocks, graphs, inputs, drawn.places, features.fetch(inputs), vectors)
        embeddings, last_inputs = self.network.embeddings(past, None)
        part.transport.events.advance()
        return embeddings.index_select(0, repeats), last_inputs.index_select(0, repeats)

    def embed_all(
        self, features: FeatureTable, nodes: Nodes, moments: Moments, again: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The same for any number of seeds, a batch at a time. Every rank must ask for all of its own."""
        return (self.embed(features, nodes[batch], moments[batch], again) for batch in self.batches(len(nodes)))

    def _draw(self, nodes: Nodes, moments: Moments) -> _Drawn:
        part, (seeds, seen_from, repeats) = self._part, distinct_seeds(nodes, moments)
        blocks = part.sampler.blocks(seeds, self.network.timing.fanouts, *SCORING_DRAW, moments=seen_from)
        graphs = part.prepare_blocks(blocks, self._model.workload, backward=False)
        return _Drawn(blocks, graphs, *part.sampler.distinct(blocks[0].nodes), repeats)

    def _size_of(self, drawn: _Drawn) -> int:
        workload, size = self._model.workload, 0
        for layer, block in zip(workload.layers, drawn.blocks, strict=True):
            size += kept_layer_bytes(workload, layer, len(block.sources), len(block.nodes))
            size += sum(array.nbytes for array in vars(block).values() if isinstance(array, np.ndarray))
        return size
