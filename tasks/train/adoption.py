"""Scoring with a registered model: which of the job's settings give way to the model's, and what to say about that."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN
from halograph.storage.graph import DEGREE_COLUMN, DEGREE_COLUMNS, StoredGraph
from halograph.storage.inputs.column import CATEGORIES, DATES, EMBEDDED, TAGS, TEXT
from halograph.storage.model import ModelCard
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.settings.data import AUTO, DataSettings, EdgeSettings, NodeSettings, TargetSettings
from halograph.storage.settings.job import AutoJob, Job, ModelSettings, TrainSettings
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.ingest import ingest, ingest_job
from halograph.tasks.ingest.pairs.columns import NODE_EXAMPLE_KEYS
from halograph.trainer.objectives import example_unit

_NAMED = 5  # columns in a warning
_FROM_EDGES = (DEGREE_COLUMN, *DEGREE_COLUMNS)
_EDGE_INPUTS = ("features", "categories", "relation")


def with_settings_of(card: ModelCard, job: Job) -> Job:
    """The job as it will in fact be scored. Its own `data.fill` holds only for a model that has no rule for gaps."""
    transform = card.transform
    fill = job.data.fill if transform.fill == "error" else transform.fill
    fanouts = job.train.fanouts if job.model.layers == card.settings.layers else None
    return replace(
        job.plain() if isinstance(job, AutoJob) else job,
        task=card.target.task,
        model=card.settings,
        data=replace(_read_as_in_training(job.data, card), normalize=transform.normalize, fill=fill),  # type: ignore[arg-type]
        train=replace(job.train, precision=card.precision, fanouts=fanouts),  # type: ignore[arg-type]
        cache=replace(job.cache, embedding_max_age=0),  # scoring is exact, and the model may have no hidden layer
    )


def ingest_to_score(job: Job, card: ModelCard, store: StageStore, pool: Executor, warn: Callable[[str], None]) -> Stage:
    """Tables to score may lack labels and splits, or have unusable ones."""
    try:
        return ingest_job(job, store, pool)
    except InputError as error:
        if example_unit(card.target.task) == NODES and not (job.data.node_table or job.target):
            raise
        target = replace(job.target, label=None, split=None, negatives=None) if job.target and job.target.path else None
        stage = _ingest_without_labels(job.data, card, store, pool, target)
        warn(f"Scoring without labels, and so without metrics, because: {error}")
        return stage


def ingest_new_tables(
    data: DataSettings, card: ModelCard, store: StageStore, pool: Executor, target: TargetSettings | None = None
) -> Stage:
    """For scoring alone, with the pairs of `target` if given.

    An edge table keeps its labels and split if it has them, as a run of `predict` does. Labels are inputs to other
    edges' scores, and the degrees among a link model's features go by the split.
    """
    if example_unit(card.target.task) != NODES:
        with contextlib.suppress(InputError):
            whole = replace(without_labels(data, card), edges=_edges_as_in_training(data.edges, card))
            return ingest(whole, store, pool, card.target.task, target)
    return _ingest_without_labels(data, card, store, pool, target)


def _ingest_without_labels(
    data: DataSettings, card: ModelCard, store: StageStore, pool: Executor, target: TargetSettings | None
) -> Stage:
    task, bare = card.target.task, without_labels(data, card)
    if example_unit(task) == NODES:
        return ingest(bare, store, pool, task, target)
    named = [each.get(role) for each in (vars(data.edges), card.data["edges"]) for role in ("label", "split", "time")]
    passed_over = tuple(sorted({name for name in named if isinstance(name, str)} - {AUTO}))
    if data.edges.time is not None:  # times keep repeats apart, and say which labels came earlier
        with contextlib.suppress(InputError):
            timed = replace(bare, edges=replace(bare.edges, time=data.edges.time))
            return ingest(timed, store, pool, task, target, passed_over)
    return ingest(bare, store, pool, task, target, passed_over)


def without_labels(data: DataSettings, card: ModelCard) -> DataSettings:
    """For scoring, where the tables need not have the label and split columns of training. No link is held out.

    The features are named outright, since a range or a pattern would now take in the label, or reach past the end.
    """
    data, unit = _read_as_in_training(data, card), example_unit(card.target.task)
    if nodes := data.node_table:
        features = tuple(column.name for column in card.transform.columns if column.name not in _FROM_EDGES)
        data = replace(data, nodes=replace(nodes, label=None, split=None, split_time=None, features=features))
    if unit == NODES:
        return data
    shares = (1.0, 0.0, 0.0) if unit == LINKS else EdgeSettings.split_shares
    edges = replace(data.edges, label=None, label_separator=None, unlabelled=(), split=None, time=None)
    defaults = {key: getattr(NodeSettings, key) for key in NODE_EXAMPLE_KEYS}
    nodes = data.nodes and replace(data.nodes, **defaults)
    return replace(data, edges=replace(edges, split_shares=shares), nodes=nodes)


def _edges_as_in_training(edges: EdgeSettings, card: ModelCard) -> EdgeSettings:
    """The model says which features edges have, whether they have relations, and what makes two links the same."""
    trained = card.data["edges"]  # that of an earlier release lacks these keys
    features, categories = tuple(trained.get("features", ())), tuple(trained.get("categories", ()))
    if card.edge_transform:
        columns = [column for column in card.edge_transform.columns if column.name != RELATION_COLUMN]
        features = tuple(column.name for column in columns)
        categories = tuple(column.name for column in columns if categories and column.holds == CATEGORIES)
    relation = trained.get("relation")
    if relation is not None and edges.relation is not None:
        relation = edges.relation  # the column may have another name now
    undirected = edges.undirected if example_unit(card.target.task) == NODES else trained["undirected"]
    return replace(edges, features=features, categories=categories, relation=relation, undirected=undirected)


def _read_as_in_training(data: DataSettings, card: ModelCard) -> DataSettings:
    """The model, and not the job, says which columns are text, tags or dates, and whether degrees are features."""

    def holding(*kinds: str) -> tuple[str, ...]:
        return tuple(column.name for column in card.transform.columns if column.holds in kinds)

    has_degrees = any(column.name in DEGREE_COLUMNS for column in card.transform.columns)
    data = replace(data, edges=_edges_as_in_training(data.edges, card))
    if not (nodes := data.node_table):
        return replace(data, degrees=has_degrees or data.degrees)
    text, tags, dates = holding(TEXT, EMBEDDED), holding(TAGS), holding(DATES)
    categories = [name for name in nodes.categories if name not in (*text, *tags, *dates)]
    categories += [name for name in (*nodes.text, *nodes.tags, *nodes.dates) if name in holding(CATEGORIES)]
    text_model = card.data["nodes"]["text_model"] if holding(EMBEDDED) else None
    if text_model and nodes.text_model and os.path.isabs(text_model) and not os.path.isdir(text_model):
        text_model = nodes.text_model  # the folder has moved; its content is checked against the model's
    nodes = replace(nodes, text=text, text_model=text_model, tags=tags, dates=dates, categories=tuple(categories))
    if card.transform.columns[0].name == DEGREE_COLUMN:  # degrees stand in only where there are no other features
        nodes = replace(nodes, features=(), categories=())
    return replace(data, nodes=nodes, degrees=has_degrees or data.degrees)


def setting_warnings(card: ModelCard, job: Job) -> list[str]:
    """A key at its default is passed over, as a job that only scores has no reason to set it."""
    given, used = _settings(job), _settings(with_settings_of(card, job))
    if isinstance(job, AutoJob):  # what it leaves open is the model's to decide
        given = {key: value for key, value in given.items() if key in job.given - {"model.type"}}
    defaults = {"task": Job.task, "train.precision": TrainSettings.precision, **_model_settings(ModelSettings())}
    defaults |= {"data.normalize": DataSettings.normalize, "data.fill": DataSettings.fill}
    overruled = [f"{key} {used[key]!r} (not {v!r})" for key, v in given.items() if v not in (used[key], defaults[key])]
    warnings = [f"The model is scored with the settings that it was trained with: {', '.join(overruled)}."]
    warnings = warnings if overruled else []
    edges, undirected = _edges_as_in_training(job.data.edges, card), card.data["edges"]["undirected"]
    if ignored := [key for key in _EDGE_INPUTS if key in job.data.edges.keys_set() and key not in edges.keys_set()]:
        warnings.append(f"The model was trained without data.edges.{ignored[0]}, and ignores it.")
    if card.data["edges"].get("time") is not None and edges.time is None and not _asks_for_edges(job, card):
        warnings.append(
            "The model was trained with data.edges.time, and this job has none. Splits, and what the model sees of "
            "repeated or later edges, may differ from its training."
        )
    if undirected != edges.undirected:
        warnings.append(
            f"The model was trained with data.edges.undirected: {str(undirected).lower()}, and this job differs. "
            "Unless the table has every edge both ways, the model sees other neighbours than it learned from."
        )
    return warnings


def _asks_for_edges(job: Job, card: ModelCard) -> bool:
    """Then the times are those of the target table."""
    return example_unit(card.target.task) == EDGES and job.target is not None


def column_warnings(card: ModelCard, graph: StoredGraph) -> list[str]:
    unused = [name for name in card.transform.unused_columns(graph) if name not in _FROM_EDGES]
    if not unused:
        return []
    names = ", ".join(map(repr, unused[:_NAMED])) + (f" and {len(unused) - _NAMED:,} more" if unused[_NAMED:] else "")
    return [f"The model was trained without the feature {names}, and ignores it. Train again to make use of it."]


def _settings(job: Job) -> dict[str, Any]:
    own = {"task": job.task, "train.precision": job.train.precision}
    return own | {"data.normalize": job.data.normalize, "data.fill": job.data.fill} | _model_settings(job.model)


def _model_settings(model: ModelSettings) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in asdict(model).items()}
