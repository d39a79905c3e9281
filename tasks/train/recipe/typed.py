"""What `model.type: auto` chooses for a typed graph, or one with times. It starts from the unit's own recipe."""

import math

import numpy as np

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.settings.graph_types import GraphTypes
from halograph.storage.settings.job import AutoJob
from halograph.tasks.train.recipe import edges, links, nodes, pairs_in_time
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key, fanouts, given, schedule
from halograph.tasks.train.typed_card import SEE_TYPES

RECIPES = {NODES: nodes.choices, EDGES: edges.choices, LINKS: links.choices}
TYPED_FANOUTS = (10, 5)  # of each message type
BRIEF_EPOCHS = 80
LEAST_EDGES_FOR_VECTORS = 8  # of a type's nodes, on average
LONG_AFTER = 0.05  # of the training period's length
TIMED_FANOUTS = (32, 8, 4)
TIMED_STEPS, LEAST_EPOCHS, MOST_EPOCHS = 400, 3, 20


def choices(job: AutoJob, graph: StoredGraph) -> Choices:
    chosen = _in_time(job, graph) if graph.timed else _without_time(job, graph)
    if graph.timed and graph.unit != NODES:
        chosen = pairs_in_time.choices(job, graph, chosen)
    kind, layers = chosen["model.type"], given(job, "model.layers", chosen["model.layers"])
    # Among the inputs of a link model without times, a degree would count the very links that a step learns from.
    return chosen | {"data.degrees": kind in SEE_TYPES and layers > 0 and (graph.timed or graph.unit != LINKS)}


def _without_time(job: AutoJob, graph: StoredGraph) -> Choices:
    chosen = RECIPES[graph.unit](job, graph)
    if job.data.is_typed:
        chosen.pop("data.nodes.embedding", None)  # each type has a key of its own
    if chosen["model.type"] == "transformer":  # GraphSAGE's messages hold the edges' features here too
        chosen["model.type"] = "gat" if job.model.heads > 1 else "sage"
    if graph.unit == NODES:
        chosen |= _for_nodes(job, graph, chosen)
    if "train.fanouts" in chosen:
        chosen["train.fanouts"] = fanouts(len(chosen["train.fanouts"]), TYPED_FANOUTS)
    return chosen


def _for_nodes(job: AutoJob, graph: StoredGraph, as_if_plain: Choices) -> Choices:
    """Weights for each message type score better here than attention, and soon fit few examples by heart."""
    sizes = nodes.Sizes.of(job, graph)
    model: Choices = {"input_dropout": 0.75 if sizes.is_wide else 0.0}
    model |= {"type": "sage"} if not graph.weighted and job.model.heads == 1 else {}
    is_brief = sizes.is_wide and sizes.can_memorise and as_if_plain["train.mode"] == "full"
    train = {"lr": 0.0015, **schedule(job, BRIEF_EPOCHS)} if is_brief else {}
    return by_dotted_key(model=model, train=train) | _no_vectors(job, graph)


def _no_vectors(job: AutoJob, graph: StoredGraph) -> Choices:
    """Beside a target with features, the vector of a node with few edges would only learn labels by heart."""
    assert graph.schema is not None
    if not graph.schema.nodes[graph.schema.target].columns:
        return {}
    offsets, entries = graph.topology().offsets, GraphTypes.of(job.data).nodes
    return {
        f"{kind.key}.embedding": 0
        for kind in graph.schema.nodes
        if not kind.columns
        and entries[kind.name].embedding is None
        and offsets[kind.stop] - offsets[kind.start] < LEAST_EDGES_FOR_VECTORS * kind.count
    }


def _delay(graph: StoredGraph) -> Choices:
    """For examples long after the tables' end. It goes by times alone.

    Old rows shift a model's outputs. A predicted number feels that, and the order of a class's probabilities does not.
    """
    assert graph.schema is not None and graph.schema.times is not None
    times, moments = graph.schema.times, graph.topology().moments
    if graph.unit != NODES or graph.classes or moments is None:
        return {}
    gap = graph.example_moments().max() - np.max(moments, where=np.isfinite(moments), initial=-np.inf)
    return {"train.delay": float(f"{gap / times.unit:.2g}")} if LONG_AFTER * times.span < gap < np.inf else {}


def _in_time(job: AutoJob, graph: StoredGraph) -> Choices:
    asked, examples = job.model, int((graph.splits() == TRAIN).sum())
    model: Choices = {"type": "gat" if asked.heads > 1 else "sage", "layers": asked.layers, "dropout": 0.1}
    model |= {"hidden": max((128 if examples > 200_000 else 64) // asked.heads, 8), "input_dropout": 0.0}
    model |= dict.fromkeys(("projection", "residual", "layer_norm", "head"), True)
    batch_size = given(job, "train.batch_size", 1024 if examples > 200_000 else 256)
    epochs = round(TIMED_STEPS / max(math.ceil(examples / batch_size), 1))
    train: Choices = {"mode": "sampled", "lr": 0.003, "batch_size": batch_size}
    train |= {"fanouts": fanouts(asked.layers, TIMED_FANOUTS)} if asked.layers else {}
    train |= schedule(job, min(max(epochs, LEAST_EPOCHS), MOST_EPOCHS))
    return by_dotted_key(model=model, train=train) | _delay(graph)
