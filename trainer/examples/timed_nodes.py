"""Examples that are nodes at a time. A node's owner learns from its examples; for scoring, the ranks take even runs."""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.graph import TEST, TRAIN, VAL
from halograph.storage.predictions import save_scores
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.evaluation import Tally, evaluate
from halograph.trainer.examples.base import Batch, Embeddings, Examples, Schedule
from halograph.trainer.examples.pairs import ShuffledPairs, even_share
from halograph.trainer.model.in_time import InferenceInTime
from halograph.trainer.model.model import Model
from halograph.trainer.objectives.base import Floats
from halograph.trainer.scoring import NOT_FINITE, account_of

Places = NDArray[np.intp]  # among the graph's examples


class _TimedNodeSchedule:
    def __init__(self, part: Part, train: TrainSettings) -> None:
        self._part, self._shuffled = part, ShuffledPairs(part, train, whole=False)
        self.steps_per_epoch = self._shuffled.steps_per_epoch

    def batch(self, step: int) -> Batch:
        part, examples = self._part, self._shuffled.examples(step)
        mine = _owned(part, examples)
        return Batch(examples, part.pairs.src[mine], None, moments=part.example_moments[mine])


def _owned(part: Part, examples: NDArray[np.integer]) -> NDArray[np.integer]:
    return examples[part.owns(part.pairs.src[examples])]


class TimedNodeExamples(Examples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._inference = InferenceInTime(model, part)
        splits = part.stored.splits()
        self._held_out = {split: even_share(part, np.flatnonzero(splits == split)) for split in (VAL, TEST)}

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _TimedNodeSchedule(part, train)

    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        part, model = self.part, self.model
        truth = part.tensor(model.labelled.truth(part.labels[_owned(part, batch.examples)]))
        weight = model.labelled.weight(part.labels[batch.examples])
        return model.criterion(model.head.train()(embeddings), truth) / weight, weight

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        mine = self._held_out[VAL]
        outputs = (rows for rows, _ in self._outputs(source, mine, again=quick))
        return evaluate(self.model.labelled, self.part, VAL, outputs, mine)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        part, objective = self.part, self.model.labelled

        def of_constant(row: Floats, split: int) -> Metrics:
            mine = self._held_out[split]
            return evaluate(objective, part, split, [torch.from_numpy(row).expand(len(mine), -1)], mine)

        return {
            name: {title: of_constant(row, split) for title, split in splits.items()}
            for name, row in objective.baselines(part.labels[objective.members(part.stored, TRAIN)]).items()
        }

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        """A held-out example that gets a prediction is embedded once, for both."""
        model, part, splits, published = self.model, self.part, self.part.stored.splits(), self.part.stored.published()
        unpublished = np.setdiff1d(np.flatnonzero((splits == VAL) | (splits == TEST)), published, assume_unique=True)
        mine, others, embeddings = even_share(part, published), even_share(part, unpublished), []
        in_turn = np.concatenate([mine, others])
        tallies = {x: Tally(model.labelled, part, x, in_turn[splits[in_turn] == x]) for x in (VAL, TEST)}

        def tallied(examples: Places) -> Iterator[tuple[Tensor, Tensor]]:
            for outputs, last_inputs in self._outputs(source, examples):
                done, examples = examples[: len(outputs)], examples[len(outputs) :]
                for split, tally in tallies.items():
                    tally.add(outputs.index_select(0, part.tensor(np.flatnonzero(splits[done] == split))))
                yield outputs, last_inputs

        def scores() -> Iterator[NDArray[np.floating]]:
            for outputs, last_inputs in tallied(mine):
                if assignment.embeddings:
                    embeddings.append(last_inputs.cpu().to(model.exact_dtype).numpy())
                yield model.labelled.scores(outputs).cpu().numpy()

        save_scores(assignment.scores, "scores", part.transport.rank, len(mine), scores())
        if assignment.embeddings:
            save_scores(assignment.scores, "embedding", part.transport.rank, len(mine), embeddings)
        deque(tallied(others), maxlen=0)
        return account_of(assignment, model, part, tallies[VAL].gathered(), tallies[TEST].gathered())

    def _outputs(self, source: Embeddings, examples: Places, again: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """A batch at a time, with the inputs to the last layer."""
        seeds = self.part.pairs.src[examples], self.part.example_moments[examples]
        for embeddings, last_inputs in self._inference.embed_all(source.features, *seeds, again):
            outputs = self.model.outputs(embeddings)
            if not outputs.isfinite().all():
                raise FloatingPointError(NOT_FINITE)
            yield outputs, last_inputs
