"""What the examples that are pairs of nodes share: their shuffle, and the way to embeddings of any owner."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.graph import TRAIN
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest, RowTable
from halograph.trainer.examples.base import Batch, Embeddings
from halograph.trainer.model.exact_layers import joined
from halograph.trainer.model.in_time import InferenceInTime
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._link_ends import is_an_end
from halograph.trainer.streams import shuffled, stream


@dataclass(frozen=True, eq=False)
class PairBatch(Batch):
    """Every node is embedded once, by its owner, and its embedding goes to the ranks whose examples name it.

    In time a rank embeds all that it wants itself.
    """

    wanted: NDArray[np.int32]  # ascending: the nodes that this rank's examples name


class ShuffledPairs:
    """Each epoch draws `train.edge_share` of the training examples, and shares them evenly among its steps."""

    def __init__(self, part: Part, train: TrainSettings, whole: bool) -> None:
        self._training = np.flatnonzero(part.objective.members(part.stored, TRAIN))
        self._keys, self._seed = part.stored.pair_keys()[self._training], train.seed
        self._drawn = math.ceil(train.edge_share * len(self._training))
        self.steps_per_epoch = train.steps_for(len(self._training), whole)
        self._epoch, self._batches = -1, list[NDArray[np.intp]]()

    def examples(self, step: int) -> NDArray[np.intp]:
        """Places among the graph's pairs, in an order that depends on their keys alone."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = shuffled(self._keys, stream(self._seed, "shuffle", epoch), self._drawn)
            self._epoch, self._batches = epoch, np.array_split(self._training[order], self.steps_per_epoch)
        return self._batches[number]


def even_share(part: Part, examples: NDArray[np.intp]) -> NDArray[np.intp]:
    """This rank's run of them. It follows that of the rank before."""
    first, last = np.array([part.start, part.stop]) * len(examples) // part.topology.num_nodes
    return examples[first:last]


def owned_among(part: Part, ascending: NDArray[np.int32]) -> NDArray[np.int32]:
    first, last = np.searchsorted(ascending, [part.start, part.stop])
    return ascending[first:last]


def wanted_rows(model: Model, part: Part, batch: PairBatch, embeddings: Tensor) -> Tensor:
    """The finished embeddings of `batch.wanted`, from each rank's of its seeds. A collective, both ways."""
    finished = model.head.train()(embeddings)
    if part.transport.size == 1 or batch.moments is not None:
        return finished
    request = RowRequest.send_for(part, batch.wanted)
    places = np.searchsorted(batch.seeds, request.send_rows.numpy() + part.start)
    return request.carry(finished.index_select(0, part.tensor(places)))


@torch.no_grad()
def finished_table(model: Model, part: Part, source: Embeddings, only: NDArray[np.int32] | None = None) -> RowTable:
    """The finished embedding of every node of the ends' types, or `only` of these, held by its owner. A collective."""
    nodes = part.owned[is_an_end(part.stored)[part.stored_indices()]] if only is None else owned_among(part, only)
    return _table_of(model, part, nodes, source.embed(nodes))


@torch.no_grad()
def table_as_of(model: Model, part: Part, source: Embeddings) -> RowTable:
    """The same in time, of the nodes that exist at `Times.as_of`, as they are then."""
    schema, nodes = part.stored.schema, part.owned[is_an_end(part.stored)[part.stored_indices()]]
    assert schema and schema.times
    nodes = nodes[part.node_moments[nodes] < schema.times.as_of]
    batches = InferenceInTime(model, part).embed_all(source.features, nodes, np.full(len(nodes), schema.times.as_of))
    return _table_of(model, part, nodes, (embeddings for embeddings, _ in batches))


def _table_of(model: Model, part: Part, nodes: NDArray[np.int32], embeddings: Iterable[Tensor]) -> RowTable:
    """`embeddings` are those of the owned `nodes`, in chunks. Other nodes get zeros."""
    rows = joined(part, map(model.outputs, embeddings), len(part.owned))
    if len(nodes) < len(rows):
        places = torch.from_numpy(nodes - part.start).to(rows.device, torch.int64)
        found = rows[: len(nodes)].clone()
        rows.zero_().index_copy_(0, places, found)
    if part.transport.max(int(not rows.isfinite().all())):
        raise FloatingPointError("the model gives embeddings that are not finite. Lower train.lr")
    return RowTable(part, rows)
