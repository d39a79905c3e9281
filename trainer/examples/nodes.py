"""Examples that are nodes. Each is learned from and scored by its owner."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.graph import TRAIN, VAL
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.evaluation import evaluate
from halograph.trainer.examples.base import Batch, Embeddings, Examples, Schedule
from halograph.trainer.model.model import Model
from halograph.trainer.scoring import score
from halograph.trainer.streams import shuffled, stream


class _AllNodes:
    """The same batch in every step, so that what is made of it can be kept."""

    steps_per_epoch = 1

    def __init__(self, part: Part) -> None:
        self._batch = Batch(part.seeds[TRAIN], part.owned_in(TRAIN), None)

    def batch(self, step: int) -> Batch:
        return self._batch


class _ShuffledNodes:
    def __init__(self, part: Part, train: TrainSettings) -> None:
        self._part, self._seed, self._training = part, train.seed, part.seeds[TRAIN]
        self.steps_per_epoch = math.ceil(len(self._training) / train.batch_size)
        self._epoch, self._batches = -1, list[NDArray[np.int32]]()

    def batch(self, step: int) -> Batch:
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            # Every training node once, in batches of even size: a last batch of one seed would make a wild step.
            order = shuffled(self._part.keys[self._training], stream(self._seed, "shuffle", epoch))
            self._epoch, self._batches = epoch, np.array_split(self._training[order], self.steps_per_epoch)
        nodes = self._batches[number]
        return Batch(nodes, nodes[self._part.owns(nodes)], None, all_seeds=nodes)


class NodeExamples(Examples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._validation = part.owned_in(VAL)
        self._labelled: tuple[Batch, float, Tensor] | None = None  # the last step's batch, weight and truth

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _AllNodes(part) if whole else _ShuffledNodes(part, train)

    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        part, model = self.part, self.model
        if self._labelled is None or self._labelled[0] is not batch:
            truth = part.tensor(model.labelled.truth(part.labels[batch.seeds]))
            self._labelled = batch, model.labelled.weight(part.labels[batch.examples]), truth
        _, weight, truth = self._labelled
        return model.criterion(model.head.train()(embeddings), truth) / weight, weight

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        return evaluate(self.model.labelled, self.part, VAL, map(self.model.outputs, source.embed(self._validation)))

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        part, objective = self.part, self.model.labelled

        def of_constant(row: NDArray[np.float64], split: int) -> Metrics:
            return evaluate(objective, part, split, [torch.from_numpy(row).expand(len(part.owned_in(split)), -1)])

        return {
            name: {title: of_constant(row, split) for title, split in splits.items()}
            for name, row in objective.baselines(part.labels[part.seeds[TRAIN]]).items()
        }

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        return score(assignment, self.model, self.part, *source.embed_all())
