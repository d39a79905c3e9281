"""Explains one node's score: chooses what to explain, and turns the attribution into an `Explanation`."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import NODES
from halograph.tasks.drift.tables import column_prefix
from halograph.tasks.few_nodes.explanation import LABELS, Cause, ColumnEffect, Explanation, Totals
from halograph.tasks.few_nodes.features import features_of, summed_by_feature
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.tasks.few_nodes.moments import when_scored
from halograph.tasks.ingest.names import listing
from halograph.trainer.device import HOST
from halograph.trainer.local.attribution import Attribution, attribute
from halograph.trainer.local.in_time import score_in_time
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.local.scoring import score_nodes
from halograph.trainer.model.model import Model
from halograph.trainer.objectives.base import LabelObjective


def explain(
    graph: StoredGraph,
    folder: Path,
    node_id: str,
    class_name: str | None = None,
    top: int = 10,
    has_as_of: bool = False,
) -> Explanation:
    """With the model in `folder`. Each ranking keeps its `top` entries."""
    if graph.unit != NODES:
        raise InputError(
            f"`explain` is for a node's score, and this model predicts {graph.unit}. "
            "To see those of a node, use `halograph predict --ids`."
        )
    nodes, model, around = find_nodes(graph, [node_id]), Model.load(folder, HOST), Neighbourhoods(graph)
    objective, classes = model.labelled, model.card.target.classes
    when = when_scored(graph, nodes, has_as_of) if graph.timed else None
    scores = (score_in_time(model, around, nodes, when.moments) if when else score_nodes(model, around, nodes))[
        "scores"
    ]
    prediction = objective.columns(scores)["prediction"][0].as_py()
    column = _explained_column(classes, class_name, prediction, scores[0])
    zero, unit = _units(objective)

    moment = float(when.moments[0]) if when else None
    found = attribute(_in_exact_precision(model, folder), around, int(nodes[0]), column, moment)
    effects = _Effects(model, around, found, unit)
    of_own, by_neighbour = effects.of(0), effects.by_node()[1:]
    own = [effects.cause(0, at, of_own[at]) for at in _largest(of_own, top)]
    neighbours = [
        effects.cause(1 + at, int(np.argmax(effects.of(1 + at) * np.sign(by_neighbour[at]))), by_neighbour[at])
        for at in _largest(by_neighbour, top)
    ]
    labels, labelled = [], None
    if found.label_effect is not None:
        mean = None
        if when is None:
            known = _labels_next_to(model, around, int(nodes[0]))[:, column]
            mean, labelled = zero + unit * float(known.mean()) if len(known) else None, len(known)
        labels = [Cause("labels", None, None, LABELS, mean, unit * found.label_effect)]

    score, reference = zero + unit * float(scores[0, column]), zero + unit * found.reference
    label_effect = labels[0].effect if labels else None
    explained = float(of_own.sum()), float(by_neighbour.sum())
    names, by_column = effects.of_neighbours_by_column()
    return Explanation(
        id=effects.id_of(0),
        prediction=prediction,
        explained_class=classes[column] if classes else None,
        score=score,
        reference_score=reference,
        causes=sorted([*own, *neighbours, *labels], key=lambda each: -abs(each.effect))[:top],
        features=own,
        neighbours=neighbours,
        neighbour_features=[ColumnEffect(names[at], float(by_column[at])) for at in _largest(by_column, top)],
        totals=Totals(*explained, label_effect, score - reference - sum(explained) - (label_effect or 0)),
        neighbourhood=len(by_neighbour),
        labelled_neighbours=labelled,
        sampled=found.sampled,
        type=effects.type_of(0),
        time=_plain_time(when.times[0].as_py()) if when else None,
    )


class _Effects:
    """An attribution by the user's columns. A `node` is a place among its nodes, so 0 is the explained one."""

    def __init__(self, model: Model, around: Neighbourhoods, found: Attribution, unit: float) -> None:
        self._found, self._bounds, self._stored = found, around.bounds, around.stored.node_tables
        self._tables, self._rows = found.inputs.tables, found.inputs.rows
        self._features = list(map(features_of, model.card.node_transforms, self._stored))
        self._effects = [unit * each for each in map(summed_by_feature, found.effects, self._features)]
        holders = around.stored.schema.nodes if around.stored.schema else (around.stored,)
        self._ids = cache(lambda table: holders[table].ids())

    def of(self, node: int) -> NDArray[np.float64]:
        """For each feature of its table."""
        return np.asarray(self._effects[self._tables[node]][self._rows[node]])

    def by_node(self) -> NDArray[np.float64]:
        sums = np.empty(len(self._tables))
        for table, effects in enumerate(self._effects):
            sums[self._tables == table] = effects.sum(axis=1)
        return sums

    def of_neighbours_by_column(self) -> tuple[list[str], NDArray[np.float64]]:
        sums = [effects[int(table == self._tables[0]) :].sum(axis=0) for table, effects in enumerate(self._effects)]
        return [feature.name for features in self._features for feature in features], np.concatenate(sums)

    def id_of(self, node: int) -> Any:
        table = int(self._tables[node])
        return self._ids(table)[int(self._found.nodes[node] - self._bounds[table])].as_py()

    def type_of(self, node: int) -> str | None:
        return column_prefix(self._stored[self._tables[node]]).removesuffix(".") or None

    def cause(self, node: int, at: int, effect: float) -> Cause:
        table = self._tables[node]
        feature, raw = self._features[table][at], self._found.inputs.raw[table][self._rows[node]]
        named = self.id_of(node), int(self._found.hops[node]), feature.name, feature.value(raw)
        return Cause("neighbour" if node else "feature", *named, float(effect), self.type_of(node))


def _plain_time(time: Any) -> Any:
    return time.isoformat() if hasattr(time, "isoformat") else time


def _explained_column(classes: tuple[Any, ...], asked: str | None, prediction: Any, scores: NDArray[Any]) -> int:
    """That of the class asked for, else of the predicted one, which a threshold may choose, else of the likeliest."""
    if asked is None:
        return classes.index(prediction) if prediction in classes else int(scores.argmax())
    if not classes:
        raise InputError("This model predicts a number, and has no classes. Leave out --class.")
    for column, value in enumerate(classes):
        if asked == str(value):
            return column
    for column, value in enumerate(classes):  # as JSON and CSV spell them: true for True, and 1 for 1.0
        if not isinstance(value, str) and asked.lower() in (str(value).lower(), f"{value:g}"):
            return column
    raise InputError(f"--class is {asked!r}, but the model's classes are {listing(list(classes))}.")


def _units(objective: LabelObjective) -> tuple[float, float]:
    """What a score of 0 is to the user, and how much 1 more is. Probabilities are shown as they are."""
    if objective.target.classes:
        return 0.0, 1.0
    zero, one = objective.columns(np.array([[0.0], [1.0]]))["prediction"].to_pylist()
    return zero, one - zero


def _in_exact_precision(model: Model, folder: Path) -> Model:
    """In 16 bits, the small gradients of distant nodes would round to zero."""
    if model.dtype == model.exact_dtype:
        return model
    exact = Model(replace(ModelCard.open(folder), precision="float32"), HOST)
    exact.load_weights(folder)
    return exact


def _largest(effects: NDArray[np.float64], top: int) -> list[int]:
    """The places of the largest effects, of either sign. One of exactly 0 is no cause."""
    order = np.argsort(-np.abs(effects), kind="stable")[:top]
    return [int(at) for at in order if effects[at]]


def _labels_next_to(model: Model, around: Neighbourhoods, node: int) -> NDArray[np.float64]:
    """The rows that the model is given for the labels of the node's direct neighbours."""
    known = model.known_labels(around.stored)
    return known.rows[np.isin(known.nodes, around.sampler.block(np.array([node], np.int32)).nodes[1:])]
