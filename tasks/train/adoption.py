"""Scoring with a registered model: which of the job's settings give way to the model's, and what to say about that."""

from dataclasses import asdict, replace
from typing import Any

from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.data import DataSettings
from halograph.storage.settings.job import Job, ModelSettings, TrainSettings
from halograph.tasks.ingest.features import DEGREE_COLUMN

_NAMED = 5  # columns in a warning


def with_settings_of(card: ModelCard, job: Job) -> Job:
    """The job as it will in fact be scored. Its own `data.fill` holds only for a model that has no rule for gaps."""
    transform = card.transform
    fill = job.data.fill if transform.fill == "error" else transform.fill
    fanouts = job.train.fanouts if job.model.layers == card.settings.layers else None
    return replace(
        job,
        task=card.target.task,
        model=card.settings,
        data=replace(job.data, normalize=transform.normalize, fill=fill),  # type: ignore[arg-type]
        train=replace(job.train, precision=card.precision, fanouts=fanouts),  # type: ignore[arg-type]
        cache=replace(job.cache, embedding_max_age=0),  # scoring is exact, and the model may have no hidden layer
    )


def setting_warnings(card: ModelCard, job: Job) -> list[str]:
    """A key at its default is passed over, as a job that only scores has no reason to set it."""
    given, used = _settings(job), _settings(with_settings_of(card, job))
    defaults = {"task": Job.task, "train.precision": TrainSettings.precision, **_model_settings(ModelSettings())}
    defaults |= {"data.normalize": DataSettings.normalize, "data.fill": DataSettings.fill}
    overruled = [f"{key} {used[key]!r} (not {v!r})" for key, v in given.items() if v not in (used[key], defaults[key])]
    warnings = [f"The model is scored with the settings that it was trained with: {', '.join(overruled)}."]
    warnings = warnings if overruled else []
    undirected = card.data["edges"]["undirected"]
    if undirected != job.data.edges.undirected:
        warnings.append(
            f"The model was trained with data.edges.undirected: {str(undirected).lower()}, and this job differs. "
            "Unless the table has every edge both ways, the model sees other neighbours than it learned from."
        )
    return warnings


def column_warnings(card: ModelCard, graph: StoredGraph) -> list[str]:
    unused = [name for name in card.transform.unused_columns(graph) if name != DEGREE_COLUMN]
    if not unused:
        return []
    names = ", ".join(map(repr, unused[:_NAMED])) + (f" and {len(unused) - _NAMED:,} more" if unused[_NAMED:] else "")
    return [f"The model was trained without the feature {names}, and ignores it. Train again to make use of it."]


def _settings(job: Job) -> dict[str, Any]:
    own = {"task": job.task, "train.precision": job.train.precision}
    return own | {"data.normalize": job.data.normalize, "data.fill": job.data.fill} | _model_settings(job.model)


def _model_settings(model: ModelSettings) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in asdict(model).items()}
