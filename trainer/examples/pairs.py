"""What the examples that are pairs of nodes share: their shuffle, and the way to embeddings of any owner."""

import math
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
from halograph.trainer.model.inference import joined
from halograph.trainer.model.model import Model
from halograph.trainer.streams import shuffled, stream


@dataclass(frozen=True, eq=False)
class PairBatch(Batch):
    """Every node is embedded once, by its owner, and its embedding goes to the ranks whose examples name it."""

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


def owned_among(part: Part, ascending: NDArray[np.int32]) -> NDArray[np.int32]:
    first, last = np.searchsorted(ascending, [part.start, part.stop])
    return ascending[first:last]


def wanted_rows(model: Model, part: Part, batch: PairBatch, embeddings: Tensor) -> Tensor:
    """The finished embeddings of `batch.wanted`, from each rank's of its seeds. A collective, both ways."""
    finished = model.head.train()(embeddings)
    if part.transport.size == 1:
        return finished
    request = RowRequest.send_for(part, batch.wanted)
    places = np.searchsorted(batch.seeds, request.send_rows.numpy() + part.start)
    return request.carry(finished.index_select(0, part.tensor(places)))


@torch.no_grad()
def finished_table(model: Model, part: Part, source: Embeddings) -> RowTable:
    """Every node's finished embedding, each held by its owner. A collective."""
    rows = joined(part, map(model.outputs, source.embed(part.owned)))
    if part.transport.max(int(not rows.isfinite().all())):
        raise FloatingPointError("the model gives embeddings that are not finite. Lower train.lr")
    return RowTable(part, rows)
