"""Explains one node's score: chooses what to explain, and turns the attribution into an `Explanation`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import NODES
from halograph.tasks.few_nodes.explanation import LABELS, Cause, ColumnEffect, Explanation, Totals
from halograph.tasks.few_nodes.features import features_of, summed_by_feature
from halograph.tasks.few_nodes.ids import find_nodes
from halograph.tasks.ingest.names import listing
from halograph.trainer.device import HOST
from halograph.trainer.local.attribution import attribute
from halograph.trainer.local.neighbourhoods import Neighbourhoods
from halograph.trainer.local.scoring import score_nodes
from halograph.trainer.model.model import Model
from halograph.trainer.objectives.base import LabelObjective


def explain(
    graph: StoredGraph, folder: Path, node_id: str, class_name: str | None = None, top: int = 10
) -> Explanation:
    """With the model in `folder`. Each ranking keeps its `top` entries."""
    if graph.unit != NODES:
        raise InputError(
            f"`explain` is for a node's score, and this model predicts {graph.unit}. "
            "To see those of a node, use `halograph predict --ids`."
        )
    nodes, model, around = find_nodes(graph, [node_id]), Model.load(folder, HOST), Neighbourhoods(graph)
    objective, classes = model.labelled, model.card.target.classes
    scores = score_nodes(model, around, nodes)["scores"]
    prediction = objective.columns(scores)["prediction"][0].as_py()
    column = _explained_column(classes, class_name, prediction, scores[0])
    zero, unit = _units(objective)

    found = attribute(_in_exact_precision(model, folder), around, int(nodes[0]), column)
    features, ids = features_of(model.card.transform, graph), graph.ids().take(found.nodes)
    effects = unit * summed_by_feature(found.effects, features)  # [nodes, features]

    def cause(row: int, at: int, effect: float) -> Cause:
        named = ids[row].as_py(), int(found.hops[row]), features[at].name, features[at].value(found.raw[row])
        return Cause("neighbour" if row else "feature", *named, float(effect))

    by_neighbour, by_column = effects[1:].sum(axis=1), effects[1:].sum(axis=0)
    own = [cause(0, at, effects[0, at]) for at in _largest(effects[0], top)]
    neighbours = [
        cause(1 + at, int(np.argmax(effects[1 + at] * np.sign(by_neighbour[at]))), by_neighbour[at])
        for at in _largest(by_neighbour, top)
    ]
    labels, labelled = [], None
    if found.label_effect is not None:
        known = _labels_next_to(model, around, int(nodes[0]))[:, column]
        mean, labelled = zero + unit * float(known.mean()) if len(known) else None, len(known)
        labels = [Cause("labels", None, None, LABELS, mean, unit * found.label_effect)]

    score, reference = zero + unit * float(scores[0, column]), zero + unit * found.reference
    label_effect = labels[0].effect if labels else None
    unexplained = score - reference - float(effects.sum()) - (label_effect or 0)
    return Explanation(
        id=ids[0].as_py(),
        prediction=prediction,
        explained_class=classes[column] if classes else None,
        score=score,
        reference_score=reference,
        causes=sorted([*own, *neighbours, *labels], key=lambda each: -abs(each.effect))[:top],
        features=own,
        neighbours=neighbours,
        neighbour_features=[ColumnEffect(features[at].name, float(by_column[at])) for at in _largest(by_column, top)],
        totals=Totals(float(effects[0].sum()), float(by_neighbour.sum()), label_effect, unexplained),
        neighbourhood=len(by_neighbour),
        labelled_neighbours=labelled,
        sampled=found.sampled,
    )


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
