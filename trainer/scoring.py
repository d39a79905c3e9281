"""Scores every node that a rank owns, a chunk at a time: into its file, and into the held-out metrics."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Account, Assignment
from halograph.storage.graph import TEST, VAL
from halograph.storage.predictions import save_scores
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.evaluation import Tally, metrics_of
from halograph.trainer.model.model import Model
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives.base import Floats, LabelObjective, with_labels

NOT_FINITE = "the model gives scores that are not finite. Lower train.lr, or set data.normalize"


def score(
    assignment: Assignment, model: Model, part: Part, embeddings: Iterator[Tensor], last_inputs: RowTable
) -> Account:
    """`embeddings` are those of all owned nodes, in chunks. A collective."""
    tallies = {split: Tally(model.labelled, part, split) for split in (VAL, TEST)}

    def scores() -> Iterator[NDArray[np.floating]]:
        start = part.start
        for outputs in map(model.outputs, embeddings):
            if not outputs.isfinite().all():
                raise FloatingPointError(NOT_FINITE)
            for split, tally in tallies.items():
                first, last = np.searchsorted(part.seeds[split], [start, start + len(outputs)])
                tally.add(outputs.index_select(0, part.tensor(part.seeds[split][first:last] - start)))
            start += len(outputs)
            yield model.labelled.scores(outputs).cpu().numpy()

    save_scores(assignment.scores, "scores", part.transport.rank, len(part.owned), scores())
    if assignment.embeddings:
        save_embeddings(assignment, model, part, last_inputs)
    return account_of(assignment, model, part, tallies[VAL].gathered(), tallies[TEST].gathered())


def save_embeddings(assignment: Assignment, model: Model, part: Part, table: RowTable) -> None:
    """Leave the rows of the nodes that this rank owns."""
    chunks = part.chunks(len(part.owned), table.value_width * torch.float64.itemsize)
    rows = (table.owned_rows(chunk).cpu().to(model.exact_dtype).numpy() for chunk in chunks)
    save_scores(assignment.scores, "embedding", part.transport.rank, len(part.owned), rows)


def account_of(assignment: Assignment, model: Model, part: Part, val: Floats, test: Floats) -> Account:
    """From all ranks' tallies of the held-out examples."""
    objective = _finished(assignment, part, val) if assignment.train else model.labelled
    account = Account(val=metrics_of(objective, val, part), test=metrics_of(objective, test, part))
    if assignment.train is None or objective.why_validation_cannot_tell(part.stored):
        return account
    return replace(account, curves=objective.curves(val, part.stored), sameness=objective.sameness(val, part.stored))


def _finished(assignment: Assignment, part: Part, validation: Floats) -> LabelObjective:
    """A new model's objective once it has taken what it needs from validation. Rank 0 stores that in the card."""
    card = assignment.card()
    fitted = with_labels(objective_of(card.target)).fit_on_validation(validation, part.stored)
    target = replace(card.target, fitted=fitted)
    if part.transport.rank == 0 and target != card.target:
        replace(card, target=target).save(assignment.model)
    return with_labels(objective_of(target))
