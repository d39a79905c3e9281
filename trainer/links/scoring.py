"""Ranks the held-out links, and finds each source's best new ones."""

from collections.abc import Mapping

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Embeddings
from halograph.trainer.model.model import Model


class LinkScoring:
    def __init__(self, model: Model, part: Part) -> None:
        self._model, self._part = model, part

    def validate(self, source: Embeddings, *, quick: bool) -> Metrics:
        raise NotImplementedError

    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        raise NotImplementedError

    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        raise NotImplementedError
