"""How a link model is built and trained, as its card keeps it. The planner reads this too, so it needs no torch."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import DEGREE_COLUMN, StoredGraph
from halograph.storage.model import Target
from halograph.storage.model_types import AGE_WIDTH
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job
from halograph.trainer.objectives._classes import places_among

LISTWISE = "listwise"
LOSSES = ("softmax", LISTWISE, "bpr", "binary")
NEGATIVES, NEGATIVES_FOR_MLP = 256, 8  # the network runs once for each
NEGATIVES_IN_TIME = 4  # each is embedded anew, at its event's moment
HISTORY_INPUTS, HISTORY_HIDDEN = 3 * (1 + AGE_WIDTH), 32  # of the network that scores a pair's earlier events
MOST_SHARING, MOST_CHUNK_SCORES = 4096, 1 << 22
POPULARITY_POWER = 0.75  # as for words in word2vec: the most popular nodes would otherwise be nearly all that is drawn


def chunk_size(negatives: int) -> int:
    """How many queries share so many negatives. Few negatives are shared by few, or a step would see hardly any."""
    shared_by = min(max(negatives * negatives // 16, negatives), MOST_SHARING)
    return max(min(shared_by, MOST_CHUNK_SCORES // negatives), 64 * (negatives > 64))


def has_features(graph: StoredGraph) -> bool:
    return any(table.columns and table.columns[0]["name"] != DEGREE_COLUMN for table in graph.node_tables)


@dataclass(frozen=True)
class LinkRecipe:
    head: str
    width: int  # of an embedding
    relations: list[Any]  # the user's values, in the order of the head's rows
    temperature: float
    length_power: float
    loss: str
    negatives: int
    penalty: float
    in_time: bool = False

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(**{each.name: target.fitted[each.name] for each in fields(cls) if each.name in target.fitted})

    @classmethod
    def fit(cls, job: Job, graph: StoredGraph, warm: Target | None) -> Self:
        """A model to start from keeps its relations' rows, and new relations follow them."""
        model, train = job.model, job.train
        head = model.link_head or ("complex" if graph.relations else "dot")
        if graph.relations:
            heeds = head not in ("dot", "cosine")
            require(heeds, "model.link_head", head, "distmult, complex or mlp, as the edges have relations")
        power = model.length_power
        require(not power or head == "cosine", "model.length_power", power, "left out, as only `cosine` takes it")
        width, key = model.width, "model.hidden"
        vectors_are_embeddings = model.type == "lightgcn" or (model.layers == 0 and not model.projection)
        if vectors_are_embeddings and not has_features(graph) and job.vector_width:
            width, key = job.vector_width, "data.nodes.embedding"
        require(head != "complex" or width % 2 == 0, key, width, "even, for the complex head's two halves")
        relations = cls.of(warm).relations if warm else []
        is_new = places_among(graph.relations, relations) < 0
        relations = [*relations, *(value for value, new in zip(graph.relations, is_new, strict=True) if new)]
        negatives = NEGATIVES_IN_TIME if graph.timed else NEGATIVES_FOR_MLP if head == "mlp" else NEGATIVES
        negatives, loss, penalty = train.negatives or negatives, train.loss or LOSSES[0], train.embedding_penalty
        return cls(head, width, relations, train.temperature, power, loss, negatives, penalty, graph.timed)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "in_time" or value}

    @property
    def num_relation_rows(self) -> int:
        """One for unknown relations, and then each relation beside its reverse."""
        return 1 + 2 * max(len(self.relations), 1)

    def relation_rows(self, graph: StoredGraph) -> NDArray[np.int64]:
        """The head's row for each of `graph`'s relations, and then for each of their reverses."""
        places = places_among(graph.relations, self.relations) if graph.relations else np.zeros(1, np.int64)
        return np.concatenate([np.where(places < 0, 0, 2 * places + way) for way in (1, 2)])
