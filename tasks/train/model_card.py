"""Settles what a job's model will be, and refuses what cannot train, before any rank starts."""

import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard, Target
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.job import MODEL_TYPES, Job, ModelSettings
from halograph.storage.transform import FeatureTransform
from halograph.trainer.objectives import objective_of, objective_type
from halograph.trainer.objectives.base import labels_key


def draft_card(job: Job, graph: StoredGraph, pool: Executor, warm: ModelCard | None = None) -> ModelCard:
    """The card of the model that the job will train. A warm start keeps its transform, and adds what is new."""
    if graph.weighted and job.model.type in MODEL_TYPES and job.model.type != "gcn":
        raise InputError(
            f"The edges have weights, which {job.model.type} would ignore. Use gcn, or leave out data.edges.weight."
        )
    if warm:
        _check_warm_start(job, graph, warm)
    transform = pool.submit(warm.transform.extended if warm else FeatureTransform.fit, graph, job.data).result()
    fitted = objective_type(job.task, graph.label_kind).fit(job, graph, warm.target if warm else None)
    target = Target(job.task, graph.label_kind, graph.classes, graph.label_type, fitted)
    data = without_secrets(asdict(job.data))
    card = ModelCard(job.model, job.train.precision, transform, target, graph.weighted, data)
    pool.submit(check_scorable, card, graph).result()
    return card


def check_scorable(card: ModelCard, graph: StoredGraph) -> None:
    if card.weighted != graph.weighted:
        was, advice = ("with", "Set") if card.weighted else ("without", "Leave out")
        raise InputError(f"The model was trained {was} edge weights. {advice} data.edges.weight.")
    card.transform.bind(graph)
    card.transform.check_precision(graph, card.precision)


def ready_to_score(model: Path, graph: StoredGraph, fill: str) -> None:
    """Refuse a graph that the downloaded copy in `model` cannot score. If it has no rule for gaps, it takes `fill`."""
    card = ModelCard.open(model)
    if card.transform.fill == "error" and fill != "error":
        card = replace(card, transform=card.transform.filling(graph, fill))
        card.save(model)
    check_scorable(card, graph)


def check_trainable(job: Job, graph: StoredGraph) -> None:
    objective_type(job.task, graph.label_kind).check_trainable(job, graph)


def validation_warnings(job: Job, graph: StoredGraph) -> list[str]:
    reason = objective_type(job.task, graph.label_kind).why_validation_cannot_tell(graph)
    if reason is None:
        return []
    key, unheeded = labels_key(job), ", train.patience has no effect," if job.train.patience else ""
    return [
        f"No score can tell a better model from a worse, as {reason}. So the last epoch is kept{unheeded} and a "
        f"champion is not replaced. Check {key}.split and {key}.split_shares. If a hash draws the split, "
        f"{key}.stratify: true brings small classes into it."
    ]


def check_code(card: ModelCard, backend: str, code_paths: Sequence[str]) -> list[str]:
    """Load what the model needs beyond Halograph, and return warnings about it. Only this imports torch."""
    if backend == "dgl":
        from halograph.kernels.dgl_backend import require_dgl

        try:
            require_dgl()
        except ImportError as error:
            raise InputError(f"train.backend is dgl. {error}") from error
    if card.settings.type in MODEL_TYPES:
        return []
    from halograph.trainer.model.encoders import build_encoder, partition_warnings

    sys.path += [path for path in code_paths if path not in sys.path]  # last, so that they shadow nothing
    return partition_warnings(build_encoder(card.transform.width, objective_of(card.target).width, card.settings))


def model_source(settings: ModelSettings) -> Path | None:
    """The file of a user's model class, once `check_code` has loaded it."""
    module = None if settings.type in MODEL_TYPES else sys.modules[settings.type.partition(":")[0]]
    return Path(module.__file__) if module and module.__file__ else None


def _check_warm_start(job: Job, graph: StoredGraph, warm: ModelCard) -> None:
    dropouts: dict[str, Any] = {"dropout": job.model.dropout, "input_dropout": job.model.input_dropout}
    then = {f"model.{key}": v for key, v in asdict(replace(warm.settings, **dropouts)).items()}
    now = {f"model.{key}": v for key, v in asdict(job.model).items()}
    then |= {"data.normalize": warm.transform.normalize, "edge weights": warm.weighted}
    now |= {"data.normalize": job.data.normalize, "edge weights": graph.weighted}
    then |= {"task": warm.target.task, "labels": warm.target.label_kind, "classes": warm.target.classes}
    now |= {"task": job.task, "labels": graph.label_kind, "classes": graph.classes}
    differences = [f"{key} {then[key]!r} (now {now[key]!r})" for key in now if then[key] != now[key]]
    if differences:
        raise InputError(
            f"train.warm_start: {job.train.warm_start} has {', '.join(differences)}. "
            "Match it, or leave out train.warm_start."
        )
