"""Examples that are rows of a table of edges.

Each is learned from by the owner of its destination. For scoring, the ranks take consecutive runs of the table, so
their scores follow one another in its order.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.kernels.noise import dropout
from halograph.storage.assignment import ENDS, Account, Assignment, Metrics
from halograph.storage.graph import TEST, TRAIN, VAL
from halograph.storage.predictions import save_scores
from halograph.storage.settings.job import TrainSettings
from halograph.storage.topology import distinct
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.edges.end_labels import EndLabels, TimedEdges, head_inputs, mean_of_ends
from halograph.trainer.edges.head import EdgeHead
from halograph.trainer.evaluation import Tally, evaluate
from halograph.trainer.examples.base import Batch, Embeddings, Examples, Schedule
from halograph.trainer.examples.pairs import (
    PairBatch,
    ShuffledPairs,
    even_share,
    finished_table,
    owned_among,
    wanted_rows,
)
from halograph.trainer.model.edge_inputs import EdgeRows
from halograph.trainer.model.model import Model
from halograph.trainer.objectives._edges import MOST_LABEL_VALUES, EdgeRecipe
from halograph.trainer.objectives.base import Floats
from halograph.trainer.scoring import NOT_FINITE, account_of, save_embeddings
from halograph.trainer.streams import stream

Places = NDArray[np.intp]  # among the graph's pairs
ROW_COPIES = 4  # of an example's inputs on the way to its outputs: fetched, coded, joined, and joined the other way


@dataclass(frozen=True, eq=False)
class EdgeBatch(PairBatch):
    mine: Places  # this rank's examples
    ends: NDArray[np.intp]  # their sources and then their destinations, as places in `wanted`
    seed: int
    step: int


class _EdgeSchedule:
    """No edge is hidden, as a message carries no label."""

    def __init__(self, part: Part, train: TrainSettings, whole: bool) -> None:
        self._part, self._seed, self._pairs = part, train.seed, ShuffledPairs(part, train, whole)
        self.steps_per_epoch = self._pairs.steps_per_epoch

    def batch(self, step: int) -> EdgeBatch:
        part, examples = self._part, self._pairs.examples(step)
        edges = part.pairs[examples]
        is_mine = part.owns(edges.dst)
        wanted, ends = np.unique(np.concatenate([edges.src[is_mine], edges.dst[is_mine]]), return_inverse=True)
        needed = wanted if part.transport.size == 1 else distinct(edges.src, edges.dst)
        seeds, mine = owned_among(part, needed), examples[is_mine]
        return EdgeBatch(examples, seeds, None, wanted, mine, ends, self._seed, step, all_seeds=needed)


class _KnownLabels:
    """What each example may see of the known labels, given the moment of each."""

    def __init__(self, model: Model, part: Part, edges: TimedEdges) -> None:
        undirected = EdgeRecipe.of(model.card.target).undirected
        self._edges, self._labels = edges, EndLabels.of(model.labelled, part.stored, edges, undirected, model.folder)

    def around(self, examples: Places) -> Floats:
        return self._labels.around(self._edges[examples])


class EdgeExamples(Examples):
    def __init__(self, model: Model, part: Part) -> None:
        super().__init__(model, part)
        self._recipe, self._head = EdgeRecipe.of(model.card.target), cast(EdgeHead, model.task_head)
        self._features = (
            EdgeRows(model.card.edge_transform, part.stored.edge_table()) if self._recipe.features else None
        )
        self._run = even_share(part, np.arange(part.stored.num_pairs))  # those that this rank scores
        # Read at once, so that a champion whose stored labels are unusable fails before any collective.
        self._known = _KnownLabels(model, part, TimedEdges.of(part.stored)) if self._recipe.label_inputs else None
        self._known_in_learning: _KnownLabels | None = None

    @classmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        return _EdgeSchedule(part, train, whole)

    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        assert isinstance(batch, EdgeBatch)
        part, model = self.part, self.model
        if self._known and not self._known_in_learning:
            self._known_in_learning = _KnownLabels(model, part, TimedEdges.for_learning(part.stored, batch.seed))
        ends = wanted_rows(model, part, batch, embeddings).index_select(0, part.tensor(batch.ends))
        keys, draws = part.tensor(part.stored.pair_keys()[batch.mine]), stream(batch.seed, "head", batch.step, 1)
        drop = partial(dropout, keys=keys, p=model.settings.dropout, stream=draws, backend=part.backend)
        outputs = self._outputs(batch.mine, ends, self._known_in_learning, drop)
        weight = model.labelled.weight(part.labels[batch.examples])
        return model.criterion(outputs, part.tensor(model.labelled.truth(part.labels[batch.mine]))) / weight, weight

    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        if not len(self.part.seeds[VAL]):
            return {}
        mine, table = self._held_out[VAL], finished_table(self.model, self.part, source, self.part.seeds[VAL])
        outputs = (rows for _, rows in self._in_chunks(mine, table))
        return evaluate(self.model.labelled, self.part, VAL, outputs, mine)

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        part, objective = self.part, self.model.labelled
        training = part.labels[objective.members(part.stored, TRAIN)]

        def constant(row: Floats, examples: Places) -> Floats:
            return np.tile(row, (len(examples), 1))

        def of_ends(known: _KnownLabels, overall: Floats, examples: Places) -> Floats:
            return objective.outputs_for(mean_of_ends(known.around(examples), overall))

        def metrics(rule: Callable[[Places], Floats], split: int) -> Metrics:
            mine = self._held_out[split]
            outputs = (torch.from_numpy(rule(mine[rows])) for rows in part.chunks(len(mine), self._row_bytes))
            return evaluate(objective, part, split, outputs, mine)

        rules: dict[str, Callable[[Places], Floats]]
        rules = {name: partial(constant, row) for name, row in objective.baselines(training).items()}
        if self._known or len(training) * objective.width <= MOST_LABEL_VALUES:
            known = self._known or _KnownLabels(self.model, part, TimedEdges.of(part.stored))
            rules[ENDS] = partial(of_ends, known, objective.label_rows(training, part.stored).mean(axis=0))
        return {name: {title: metrics(rule, split) for title, split in splits.items()} for name, rule in rules.items()}

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        table = finished_table(self.model, self.part, source)
        if assignment.embeddings:
            save_embeddings(assignment, self.model, self.part, table)
        return self._save_scores(assignment, self._in_chunks(self._run, table))

    def _save_scores(self, assignment: Assignment, chunks: Iterator[tuple[Places, Tensor]]) -> Account:
        """From the outputs for this rank's run of the examples."""
        part, objective, splits = self.part, self.model.labelled, self.part.stored.splits()
        tallies = {split: Tally(objective, part, split, mine) for split, mine in self._held_out.items()}

        def scores() -> Iterator[NDArray[np.floating]]:
            for examples, outputs in chunks:
                if not outputs.isfinite().all():
                    raise FloatingPointError(NOT_FINITE)
                for split, tally in tallies.items():
                    tally.add(outputs.index_select(0, part.tensor(np.flatnonzero(splits[examples] == split))))
                yield objective.scores(outputs).cpu().numpy()

        save_scores(assignment.scores, "scores", part.transport.rank, len(self._run), scores())
        return account_of(assignment, self.model, part, tallies[VAL].gathered(), tallies[TEST].gathered())

    @cached_property
    def _held_out(self) -> dict[int, Places]:
        """By split, the examples that this rank scores."""
        splits = self.part.stored.splits()[self._run]
        return {split: self._run[splits == split] for split in (VAL, TEST)}

    @property
    def _row_bytes(self) -> int:
        recipe, outputs = self._recipe, self.model.objective.width
        inputs = 3 * (recipe.width + max(recipe.label_width, 2 * outputs)) + recipe.features
        return (ROW_COPIES * inputs + 2 * recipe.hidden) * torch.float64.itemsize

    @torch.no_grad()
    def _in_chunks(self, examples: Places, table: RowTable) -> Iterator[tuple[Places, Tensor]]:
        """Runs of `examples` with their outputs. Each is a collective, so there are as many on every rank."""
        part = self.part
        for chunk in np.array_split(examples, part.transport.max(len(part.chunks(len(examples), self._row_bytes)))):
            edges = part.pairs[chunk]
            nodes, places = np.unique(np.concatenate([edges.src, edges.dst]), return_inverse=True)
            yield chunk, self._outputs(chunk, table.fetch(nodes).index_select(0, part.tensor(places)), self._known)
            part.transport.events.advance()

    def _outputs(
        self, examples: Places, ends: Tensor, known: _KnownLabels | None, drop: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`ends` has the embeddings of the examples' sources, and then those of their destinations."""

        def on_device(rows: NDArray[np.floating]) -> Tensor:
            return self.part.tensor(np.require(rows, requirements=["C", "W"])).to(ends.dtype)

        if known:
            by_end = head_inputs(known.around(examples), self._recipe).swapaxes(0, 1)
            ends = torch.cat([ends, on_device(np.concatenate(by_end))], dim=1)
        own = on_device(self._features.coded(examples)) if self._features else ends.new_empty((len(examples), 0))
        return self._head.pairs(ends[: len(examples)], ends[len(examples) :], own, drop)
