"""The part of a model's card that a typed graph, or one with times, adds; and what such a graph cannot be used with."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import EdgeTable
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import Inputs, ModelCard
from halograph.storage.model_types import AGE_WIDTH, ModelTypes, Timing
from halograph.storage.pairs import NODES
from halograph.storage.schema import NodeType, Schema
from halograph.storage.settings.data import DataSettings
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job, ModelSettings, TrainSettings
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest.names import listing

SEE_TYPES = ("sage", *ATTENTION_TYPES)  # the built-in layers that take edge types, edges' features and degrees


def sees_types(settings: ModelSettings) -> bool:
    return settings.layers > 0 and (settings.type in SEE_TYPES or settings.type not in MODEL_TYPES)


def check_time_is_honoured(job: Job, graph: StoredGraph) -> None:
    if not graph.timed:
        for key in ("neighbours", "delay"):
            value = getattr(job.train, key)
            require(
                value == getattr(TrainSettings, key), f"train.{key}", value, "left out, as the examples have no times"
            )
        return
    if job.mode == "full":
        raise InputError(
            "train.mode is full, in which all examples share one graph, so each would see rows from after its time. "
            "Set it to sampled. If the times are only to split the examples, name them as split_time instead of time."
        )
    age = job.cache.embedding_max_age
    require(age == 0, "cache.embedding_max_age", age, "0, as a kept row may have seen an example's future")


def no_features(data: DataSettings) -> FeatureTransform:
    """It still carries the rules for scaling and gaps."""
    return FeatureTransform((), data.normalize, data.fill)


def fit_types(job: Job, graph: StoredGraph, pool: Executor, warm: ModelCard | None) -> ModelTypes:
    """A model to start from keeps its message types and its edges' codes. Its nodes' codes take in what is new."""
    schema, data = _schema(graph), job.data
    earlier = warm.types if warm else None

    def fit(table: NodeType) -> FeatureTransform:
        if not table.columns:
            return no_features(data)
        known = earlier and earlier.nodes[table.name]
        return pool.submit(known.extended if known and known.columns else FeatureTransform.fit, table, data).result()

    tables = {each.name: each.table for each in schema.edges if each.table}
    if earlier:
        edges = {name: x.filling(tables[name], data.fill) for name, x in earlier.edges.items() if name in tables}
    else:
        passed = tables if sees_types(job.model) else {}
        edges = {name: pool.submit(FeatureTransform.fit, table, data).result() for name, table in passed.items()}
        _check_edge_features_count(job, graph, {} if passed else tables)
    messages = earlier.messages if earlier else _trained_messages(graph)
    nodes = {table.name: fit(table) for table in schema.nodes}
    return ModelTypes(nodes, edges, messages, _target_name(graph), _timing(job, graph, earlier))


def _trained_messages(graph: StoredGraph) -> tuple[str, ...]:
    """Not those that begin after the last training example. Their weights would stay as drawn, and add only noise."""
    messages, topology = _schema(graph).messages, graph.topology()
    training = graph.example_moments()[graph.splits() == TRAIN] if graph.timed else ()
    if not len(training) or topology.types is None or topology.moments is None:
        return tuple(each.name for each in messages)
    is_seen = np.zeros(len(messages), bool)
    is_seen[topology.types[topology.moments < np.max(training)]] = True
    return tuple(each.name for each, seen in zip(messages, is_seen, strict=True) if seen)


def _check_edge_features_count(job: Job, graph: StoredGraph, not_passed: dict[str, EdgeTable]) -> None:
    """Those of an edge task's own rows still reach its head."""
    own = _target_name(graph) if graph.pairs_are_edge_rows else None
    if ignored := [table.section for name, table in not_passed.items() if name != own]:
        what = job.model.type if job.model.layers else "a model without layers"
        raise InputError(
            f"{ignored[0]}.features is set, but {what} would ignore it. Use layers of {', '.join(SEE_TYPES)}, or "
            "leave those features out."
        )


def has_given_times(graph: StoredGraph) -> bool:
    """Whether target.path says when the examples are."""
    table = graph.report["labels"].get("own_table")
    return bool(graph.timed and table and table["columns"]["time"])


def _timing(job: Job, graph: StoredGraph, earlier: ModelTypes | None) -> Timing | None:
    schema = _schema(graph)
    if schema.times is None:
        return None
    train, edge_ages = job.train, sees_types(job.model) and any(each.has_times for each in schema.edges)
    span = earlier.timing.span if earlier and earlier.timing else schema.times.span
    are_dates, given_times = schema.times.are_dates, has_given_times(graph)
    return Timing(job.fanouts, train.neighbours, train.batch_size, span, are_dates, edge_ages, given_times)


def typed_inputs(job: Job, graph: StoredGraph, types: ModelTypes) -> Inputs:
    model, widths = job.model, tuple(transform.width for transform in types.nodes.values())
    if job.data.degrees:
        fits = model.type in SEE_TYPES and model.layers > 0
        require(
            fits, "data.degrees", True, "left out, as with types or times only sage and attention layers take degrees"
        )
    with_vectors = tuple(has_vectors(job.data, table) for table in _schema(graph).nodes)
    ages = AGE_WIDTH if types.timing and types.timing.edge_ages else 0
    return Inputs(
        vector_width=(job.vector_width or model.width) * any(with_vectors),
        features=any(widths),
        edge_width=sum(transform.width for transform in types.edges.values()) + ages,
        type_widths=widths,
        vector_types=with_vectors,
        message_types=(len(types.messages) + 1) * sees_types(model),
        degrees=job.data.degrees,
        timed=graph.timed,
    )


def has_vectors(data: DataSettings, table: NodeType) -> bool:
    """By default where nothing else tells the nodes apart. Rows with times are events, which seldom come up twice."""
    settings = (data.node_types or {}).get(table.name) if data.is_typed else data.nodes
    if settings is None or settings.embedding is None:
        return not table.columns and not table.has_times
    return settings.embedding > 0


def unlike(card: ModelCard, graph: StoredGraph) -> str | None:
    """Why a model does not suit a graph's types and times, as what follows the model's name in a sentence."""
    types, schema = card.types, graph.schema
    if types is None or schema is None:
        reason = f"was trained {'with' if types else 'without'} types or times, unlike this job"
        return reason if types or schema else None
    if bool(types.timing) != graph.timed:
        return f"was trained on examples {'with' if types.timing else 'without'} times, unlike this job's"
    if types.timing and schema.times and types.timing.are_dates != schema.times.are_dates:
        return f"was trained with {'dates' if types.timing.are_dates else 'plain numbers'} as times, unlike this job"
    if list(types.nodes) != (names := [each.name for each in schema.nodes]):
        return f"was trained on the node types {listing(list(types.nodes))}, and this job has {listing(names)}"
    if types.target != _target_name(graph):
        return f"was trained for the type {types.target!r}, and this job's target.type is {_target_name(graph)!r}"
    with_tables = {each.name for each in schema.edges if each.table}
    if lacking := [name for name in types.edges if name not in with_tables]:
        return f"was trained with the features of the edge type {lacking[0]!r}, which this job lacks"
    return None


def check_types_scorable(card: ModelCard, graph: StoredGraph) -> None:
    if reason := unlike(card, graph):
        raise InputError(f"The model {reason}. Score it with the tables that it was trained on, or train a new one.")
    if card.types is None:
        return
    tables = {each.name: each.table for each in _schema(graph).edges}
    pairs = [*zip(card.types.nodes.values(), graph.node_tables, strict=True)]
    pairs += [(transform, table) for name, transform in card.types.edges.items() if (table := tables[name])]
    for transform, rows in pairs:
        if transform.columns:
            transform.bind(rows)
            transform.check_precision(rows, card.precision)


def filling(types: ModelTypes, graph: StoredGraph, fill: str) -> ModelTypes:
    """With another rule for gaps."""
    tables = {each.name: each.table for each in _schema(graph).edges}
    nodes = zip(types.nodes.items(), graph.node_tables, strict=True)
    return replace(
        types,
        nodes={name: x.filling(table, fill) if x.columns else x for (name, x), table in nodes},
        edges={name: x.filling(table, fill) for name, x in types.edges.items() if (table := tables[name])},
    )


def message_warnings(card: ModelCard, graph: StoredGraph) -> list[str]:
    """Of edge types that the model and the graph do not share."""
    if card.types is None or not card.inputs.message_types:
        return []
    today = [each.name for each in _schema(graph).messages]
    warnings = []
    if new := [name for name in today if name not in card.types.messages]:
        warnings.append(
            f"The model passes over the edges {listing(new[:5])}, as it was trained without them. To make use of them, "
            "train afresh on examples that see some."
        )
    if gone := [name for name in card.types.messages if name not in today]:
        warnings.append(f"The model was trained with the edges {listing(gone[:5])}, which this data lacks.")
    return warnings


def _target_name(graph: StoredGraph) -> str:
    schema = _schema(graph)
    return schema.nodes[schema.target].name if graph.unit == NODES else schema.edges[schema.target].name


def _schema(graph: StoredGraph) -> Schema:
    assert graph.schema is not None
    return graph.schema
