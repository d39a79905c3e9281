"""How tables are read for a trained model: it, and not the job, says what their columns are."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN
from halograph.storage.graph import DEGREE_COLUMN, DEGREE_COLUMNS, EDGE_TYPE, NODE_TYPE
from halograph.storage.inputs.column import CATEGORIES, DATES, EMBEDDED, TAGS, TEXT
from halograph.storage.model import ModelCard
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.settings.data import AUTO, DataSettings, EdgeSettings, NodeSettings, TargetSettings
from halograph.storage.settings.graph_types import GraphTypes
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest.pairs.columns import NODE_EXAMPLE_KEYS
from halograph.trainer.objectives import example_unit

FROM_EDGES = (DEGREE_COLUMN, *DEGREE_COLUMNS)
AnyNodes = TypeVar("AnyNodes", bound=NodeSettings)
AnyEdges = TypeVar("AnyEdges", bound=EdgeSettings)


def read_as_in_training(data: DataSettings, card: ModelCard) -> DataSettings:
    """Which columns are text, tags or dates, which features edges have, and whether degrees are inputs."""
    has_degrees = any(column.name in DEGREE_COLUMNS for column in card.transform.columns)
    data = _each_table(data, partial(_nodes_as_in_training, card=card), partial(edges_as_in_training, card=card))
    return replace(data, degrees=card.inputs.degrees if card.types else has_degrees or data.degrees)


def without_labels(data: DataSettings, card: ModelCard) -> DataSettings:
    """For scoring, where the tables need not have the label and split columns of training. No link is held out.

    The features are named outright, since a range or a pattern would now take in the label, or reach past the end.
    """
    unit = example_unit(card.target.task)

    def bare_nodes(nodes: Any, name: str) -> Any:
        if nodes.path is not None and (transform := _node_transform(card, name)):
            features = tuple(column.name for column in transform.columns if column.name not in FROM_EDGES)
            if nodes.split_time is not None:  # which also keeps a row from taking the time of those that it refers to
                nodes = replace(nodes, time=None)
            nodes = replace(nodes, label=None, split=None, split_time=None, features=features)
        return (
            nodes if unit == NODES else replace(nodes, **{key: getattr(NodeSettings, key) for key in NODE_EXAMPLE_KEYS})
        )

    def bare_edges(edges: Any, name: str) -> Any:
        if unit == NODES or (card.types and name != card.types.target):
            return edges
        shares = (1.0, 0.0, 0.0) if unit == LINKS else EdgeSettings.split_shares
        edges = replace(edges, label=None, label_separator=None, unlabelled=(), split=None, split_time=None)
        return replace(edges, split_shares=shares)

    return _each_table(read_as_in_training(data, card), bare_nodes, bare_edges)


def with_split_time(bare: DataSettings, read: DataSettings, name: str) -> DataSettings | None:
    """`bare`, with the `split_time` that the edges of this name have in `read`. None if they have none."""
    column = edge_tables(read)[name].split_time if name in edge_tables(read) else None

    def restored(edges: Any, its_name: str) -> Any:
        return replace(edges, split_time=column) if its_name == name else edges

    return None if column is None else _each_table(bare, lambda nodes, _: nodes, restored)


def edge_tables(data: DataSettings) -> Mapping[str, EdgeSettings]:
    return {EDGE_TYPE: data.edges} if data.edges else data.edge_types or {}


def check_same_tables(data: DataSettings, target: TargetSettings | None, card: ModelCard) -> None:
    """What would make the tables mean something else to the model, and can be told before they are read."""
    was_typed = card.data.get("edges") is None
    if was_typed != data.is_typed:
        typed, plain = "data.node_types and data.edge_types", "data.nodes and data.edges"
        raise InputError(
            f"The model was trained on {typed if was_typed else plain}, unlike this job. Score it with tables like "
            "those of its training, or train a new one."
        )
    if card.types and target and target.type not in (None, card.types.target):
        raise InputError(
            f"The model was trained for the type {card.types.target!r}, and target.type is {target.type!r}. Correct "
            "that, or name another model."
        )
    if not (card.types and card.types.timing):
        return
    types = GraphTypes.of(data)
    times = [("node", name, types.node_key(name), each.time) for name, each in types.nodes.items()]
    times += [("edge", name, types.edge_key(name), each.time) for name, each in types.edges.items()]
    for noun, name, key, time in times:
        trained = trained_entry(card, noun, name)
        had, has = (column not in (None, AUTO) for column in (trained.get("time"), time))
        if had and not has:
            raise InputError(
                f"The model was trained with {key}.time, and without it examples would see rows from their future. "
                f"Set it: the column was {trained['time']!r}."
            )
        if trained and has and not had:
            raise InputError(f"The model was trained without {key}.time. Leave it out, or train a new model.")


def with_edges_of(data: DataSettings, other: DataSettings) -> DataSettings:
    return replace(data, edges=other.edges, edge_types=other.edge_types)


def edges_as_in_training(edges: AnyEdges, name: str, card: ModelCard) -> AnyEdges:
    """The model says which features edges have, whether they have relations, and what makes two links the same."""
    trained = trained_entry(card, "edge", name)  # that of an earlier release lacks some keys
    if not trained:
        return edges
    features, categories = tuple(trained.get("features", ())), tuple(trained.get("categories", ()))
    is_own = card.types is None or name == card.types.target
    if transform := (card.types and card.types.edges.get(name)) or (is_own and card.edge_transform):
        columns = [column for column in transform.columns if column.name != RELATION_COLUMN]
        features = tuple(column.name for column in columns)
        categories = tuple(column.name for column in columns if categories and column.holds == CATEGORIES)
    relation = trained.get("relation")
    if relation is not None and edges.relation is not None:
        relation = edges.relation  # the column may have another name now
    keeps_direction = card.types is not None or example_unit(card.target.task) != NODES
    undirected = trained["undirected"] if keeps_direction else edges.undirected
    if card.types is None and edges.time is not None:  # for a model that knows no ages, times only split
        edges = replace(edges, time=None, split_time=None if example_unit(card.target.task) == NODES else edges.time)
    return replace(edges, features=features, categories=categories, relation=relation, undirected=undirected)


def trained_entry(card: ModelCard, noun: str, name: str) -> dict[str, Any]:
    """The settings that a table of this name had in training: empty if there was none."""
    by_type = card.data.get(f"{noun}_types") or {}
    return by_type.get(name) or card.data.get(f"{noun}s") or {}


def _each_table(
    data: DataSettings, of_nodes: Callable[[Any, str], Any], of_edges: Callable[[Any, str], Any]
) -> DataSettings:
    """With each table's settings passed through a function of them and of the table's name."""
    return replace(
        data,
        nodes=data.nodes and of_nodes(data.nodes, NODE_TYPE),
        edges=data.edges and of_edges(data.edges, EDGE_TYPE),
        node_types=data.node_types and {name: of_nodes(x, name) for name, x in data.node_types.items()},
        edge_types=data.edge_types and {name: of_edges(x, name) for name, x in data.edge_types.items()},
    )


def _node_transform(card: ModelCard, name: str) -> FeatureTransform | None:
    return card.types.nodes.get(name) if card.types else card.transform


def _nodes_as_in_training(nodes: AnyNodes, name: str, card: ModelCard) -> AnyNodes:
    transform = _node_transform(card, name)
    if nodes.path is None or transform is None:
        return nodes
    columns = transform.columns

    def holding(*kinds: str) -> tuple[str, ...]:
        return tuple(column.name for column in columns if column.holds in kinds)

    text, tags, dates = holding(TEXT, EMBEDDED), holding(TAGS), holding(DATES)
    categories = [column for column in nodes.categories if column not in (*text, *tags, *dates)]
    categories += [column for column in (*nodes.text, *nodes.tags, *nodes.dates) if column in holding(CATEGORIES)]
    text_model = trained_entry(card, "node", name)["text_model"] if holding(EMBEDDED) else None
    if text_model and nodes.text_model and os.path.isabs(text_model) and not os.path.isdir(text_model):
        text_model = nodes.text_model  # the folder has moved; its content is checked against the model's
    nodes = replace(nodes, text=text, text_model=text_model, tags=tags, dates=dates, categories=tuple(categories))
    if not columns or columns[0].name == DEGREE_COLUMN:  # degrees stand in only where there are no other features
        nodes = replace(nodes, features=(), categories=())
    return nodes
