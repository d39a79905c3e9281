"""Scoring with a registered model: which of the job's settings give way to the model's, and what to say about that."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.graph import EDGE_TYPE, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import EDGES, NODES
from halograph.storage.settings.data import AUTO, DataSettings, EdgeSettings, TargetSettings
from halograph.storage.settings.job import AutoJob, Job, ModelSettings, TrainSettings
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.drift.tables import column_prefix
from halograph.tasks.ingest import ingest, ingest_job
from halograph.tasks.ingest.typed.job_keys import AsOf
from halograph.tasks.train import as_trained
from halograph.tasks.train.as_trained import read_as_in_training, without_labels
from halograph.tasks.train.typed_card import has_given_times, message_warnings
from halograph.trainer.objectives import example_unit

_NAMED = 5  # columns in a warning
_EDGE_INPUTS = ("features", "categories", "relation")


def with_settings_of(card: ModelCard, job: Job) -> Job:
    """The job as it will in fact be scored. Its own `data.fill` holds only for a model that has no rule for gaps."""
    as_trained.check_same_tables(job.data, job.target, card)
    transform = card.transform
    fill = job.data.fill if transform.fill == "error" else transform.fill
    fanouts = job.train.fanouts if job.model.layers == card.settings.layers else None
    return replace(
        job.plain() if isinstance(job, AutoJob) else job,
        task=card.target.task,
        model=card.settings,
        data=replace(read_as_in_training(job.data, card), normalize=transform.normalize, fill=fill),  # type: ignore[arg-type]
        train=_sampled_as_in_training(replace(job.train, precision=card.precision, fanouts=fanouts), card),  # type: ignore[arg-type]
        cache=replace(job.cache, embedding_max_age=0),  # scoring is exact, and the model may have no hidden layer
    )


def _sampled_as_in_training(train: TrainSettings, card: ModelCard) -> TrainSettings:
    """In time, a model sees a sample of the past. Otherwise it is scored from all neighbours."""
    if not (timing := card.types and card.types.timing):
        return replace(train, neighbours=TrainSettings.neighbours, delay=0.0)
    fanouts = timing.fanouts if card.settings.layers else None
    return replace(train, mode="sampled", fanouts=fanouts, neighbours=timing.neighbours, batch_size=timing.batch_size)  # type: ignore[arg-type]


def ingest_to_score(job: Job, card: ModelCard, store: StageStore, pool: Executor, warn: Callable[[str], None]) -> Stage:
    """Tables to score may lack labels and splits, or have unusable ones."""
    try:
        return ingest_as_given(job, card, store, pool)
    except InputError as error:
        of_nodes, as_of = example_unit(card.target.task) == NODES, job.predict.as_of
        if of_nodes and not (job.data.node_table or job.data.node_types or job.target):
            raise
        target = _type_alone(card)
        if job.target and job.target.path and not (of_nodes and as_of is not None):  # then all nodes are scored
            target = replace(job.target, label=None, split=None, negatives=None)
        stage = _ingest_without_labels(job.data, card, store, pool, target, as_of)
        warn(f"Scoring without labels, and so without metrics, because: {error}")
        return stage


def ingest_as_given(job: Job, card: ModelCard, store: StageStore, pool: Executor) -> Stage:
    """The first attempt of `ingest_to_score`."""
    if _needs_given_times(card) and not (job.target and job.target.path):
        # A column of the nodes' own that looks like a label is not what this model predicts.
        return _ingest_without_labels(job.data, card, store, pool, _type_alone(card), job.predict.as_of)
    return _with_times_checked(ingest_job(job, store, pool), card, job.predict.as_of)


def _needs_given_times(card: ModelCard) -> bool:
    timing = card.types and card.types.timing
    return bool(timing and timing.given_times) and example_unit(card.target.task) == NODES


def _with_times_checked(stage: Stage, card: ModelCard, as_of: AsOf) -> Stage:
    """Or else each node would be scored as of the day that it came to exist."""
    if _needs_given_times(card) and as_of is None and not has_given_times(StoredGraph.open(stage.folder)):
        raise InputError(
            "The model scores nodes as of a time, and none is given. Set predict.as_of, or give a target table of ids "
            "and times."
        )
    return stage


def ingest_new_tables(
    data: DataSettings,
    card: ModelCard,
    store: StageStore,
    pool: Executor,
    target: TargetSettings | None = None,
    as_of: AsOf = None,
) -> Stage:
    """For scoring alone, with the examples of `target` if given.

    An edge table keeps its labels and split if it has them, as a run of `predict` does. Labels are inputs to other
    edges' scores, and the degrees among a link model's features go by the split.
    """
    target = target or _type_alone(card)
    if example_unit(card.target.task) != NODES:
        with contextlib.suppress(InputError):
            whole = as_trained.with_edges_of(without_labels(data, card), read_as_in_training(data, card))
            return ingest(whole, store, pool, card.target.task, target, as_of=as_of)
    return _ingest_without_labels(data, card, store, pool, target, as_of)


def _type_alone(card: ModelCard) -> TargetSettings | None:
    return TargetSettings(type=card.types.target) if card.types and card.data.get("edges") is None else None


def _ingest_without_labels(
    data: DataSettings, card: ModelCard, store: StageStore, pool: Executor, target: TargetSettings | None, as_of: AsOf
) -> Stage:
    task, bare = card.target.task, without_labels(data, card)
    if example_unit(task) == NODES:
        return _with_times_checked(ingest(bare, store, pool, task, target, as_of=as_of), card, as_of)
    name = card.types.target if card.types else EDGE_TYPE
    read = read_as_in_training(data, card)
    given = as_trained.edge_tables(read).get(name)
    entries = vars(given) if given else {}, as_trained.trained_entry(card, "edge", name)
    roles = ("label", "split", "split_time", *["time"] * (card.types is None))
    named = [each.get(role) for each in entries for role in roles]
    passed_over = tuple(sorted({name for name in named if isinstance(name, str)} - {AUTO}))
    if timed := as_trained.with_split_time(bare, read, name):  # times keep repeats apart, and put labels in order
        with contextlib.suppress(InputError):
            return ingest(timed, store, pool, task, target, passed_over, as_of=as_of)
    return ingest(bare, store, pool, task, target, passed_over, as_of=as_of)


def setting_warnings(card: ModelCard, job: Job) -> list[str]:
    """A key at its default is passed over, as a job that only scores has no reason to set it."""
    given, used = _settings(job), _settings(with_settings_of(card, job))
    if isinstance(job, AutoJob):  # what it leaves open is the model's to decide
        given = {key: value for key, value in given.items() if key in job.given - {"model.type"}}
    defaults = {"task": Job.task, "train.precision": TrainSettings.precision, **_model_settings(ModelSettings())}
    defaults |= {"data.normalize": DataSettings.normalize, "data.fill": DataSettings.fill}
    defaults |= {"model.type": "sage"} if job.data.has_schema else {}
    defaults |= {"train.fanouts": None, "train.neighbours": TrainSettings.neighbours}
    if not card.inputs.timed:  # it is scored from all neighbours
        given.pop("train.fanouts", None)
    overruled = [f"{key} {used[key]!r} (not {v!r})" for key, v in given.items() if v not in (used[key], defaults[key])]
    warnings = [f"The model is scored with the settings that it was trained with: {', '.join(overruled)}."]
    warnings = warnings if overruled else []
    by_type = as_trained.edge_tables(job.data).items()
    return warnings + [warning for name, edges in by_type for warning in _edge_warnings(card, job, name, edges)]


def _edge_warnings(card: ModelCard, job: Job, name: str, given: EdgeSettings) -> list[str]:
    trained, edges = as_trained.trained_entry(card, "edge", name), as_trained.edges_as_in_training(given, name, card)
    if not trained:  # a new type, of which `column_warnings` tells
        return []
    warnings, section = [], f"data.edge_types.{name}" if job.data.is_typed else "data.edges"
    if ignored := [key for key in _EDGE_INPUTS if key in given.keys_set() and key not in edges.keys_set()]:
        warnings.append(f"The model was trained without {section}.{ignored[0]}, and ignores it.")
    if given.time is not None and edges.time is None:
        warnings.append(
            "The model does not look back in time, so data.edges.time hides no edge from it, and at most splits. "
            "To say so, name that column as data.edges.split_time."
        )
    had_times = trained.get("split_time") is not None or (card.types is None and trained.get("time") is not None)
    if had_times and edges.split_time is None and not _asks_for_edges(job, card):
        warnings.append(
            f"The model was trained with {section}.split_time, and this job has none. Splits, and what the model sees "
            "of repeated or later edges, may differ from its training."
        )
    if trained["undirected"] != edges.undirected:
        warnings.append(
            f"The model was trained with data.edges.undirected: {str(trained['undirected']).lower()}, and this job "
            "differs. Unless the table has every edge both ways, the model sees other neighbours than it learned from."
        )
    return warnings


def _asks_for_edges(job: Job, card: ModelCard) -> bool:
    """Then the times are those of the target table."""
    return example_unit(card.target.task) == EDGES and job.target is not None


def column_warnings(card: ModelCard, graph: StoredGraph) -> list[str]:
    unused, warnings = [], message_warnings(card, graph)
    for transform, table in zip(card.node_transforms, graph.node_tables, strict=True):
        unused += [column_prefix(table) + x for x in transform.unused_columns(table) if x not in as_trained.FROM_EDGES]
    if not unused:
        return warnings
    names = ", ".join(map(repr, unused[:_NAMED])) + (f" and {len(unused) - _NAMED:,} more" if unused[_NAMED:] else "")
    warnings.append(
        f"The model was trained without the feature {names}, and ignores it. Train again to make use of it."
    )
    return warnings


def _settings(job: Job) -> dict[str, Any]:
    own: dict[str, Any] = {
        "task": job.task,
        "train.precision": job.train.precision,
        "train.neighbours": job.train.neighbours,
    }
    own["train.fanouts"] = job.train.fanouts and list(job.train.fanouts)
    return own | {"data.normalize": job.data.normalize, "data.fill": job.data.fill} | _model_settings(job.model)


def _model_settings(model: ModelSettings) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in asdict(model).items()}
