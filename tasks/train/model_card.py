"""Settles what a job's model will be, and refuses what cannot train, before any rank starts."""

import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path

from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.data import DataSettings
from halograph.storage.settings.job import MODEL_TYPES, Job, ModelSettings
from halograph.storage.transform import FeatureTransform
from halograph.tasks.ingest.features import DEGREE_COLUMN


def draft_card(job: Job, graph: StoredGraph, pool: Executor, warm: ModelCard | None = None) -> ModelCard:
    """The card of the model that the job will train. A warm start keeps the transform that its weights expect."""
    if graph.weighted and job.model.type in MODEL_TYPES and job.model.type != "gcn":
        raise InputError(
            f"The edges have weights, which {job.model.type} would ignore. Use gcn, or leave out data.edges.weight."
        )
    if warm:
        _check_warm_start(job, graph, warm)
    transform = warm.transform if warm else pool.submit(FeatureTransform.fit, graph, job.data).result()
    precision = job.train.precision
    card = ModelCard(job.model, precision, transform, graph.classes, graph.label_type, graph.weighted, asdict(job.data))
    pool.submit(check_scorable, card, graph).result()
    return card


def check_scorable(card: ModelCard, graph: StoredGraph) -> None:
    if card.weighted != graph.weighted:
        was, advice = ("with", "Set") if card.weighted else ("without", "Leave out")
        raise InputError(f"The model was trained {was} edge weights. {advice} data.edges.weight.")
    card.transform.bind(graph)
    card.transform.check_precision(graph, card.precision)


def without_labels(data: DataSettings, card: ModelCard) -> DataSettings:
    """For scoring, where the tables need not have the label and split columns of training.

    The features are named outright, since a range or a pattern would now take in the label, or reach past the end.
    """
    features = tuple(column.name for column in card.transform.columns if column.name != DEGREE_COLUMN)
    nodes = data.nodes and replace(data.nodes, label=None, split=None, split_time=None, features=features)
    return replace(data, nodes=nodes)


def check_trainable(job: Job, graph: StoredGraph) -> None:
    if not graph.classes:
        raise InputError("No node has a label. Set data.nodes.path and data.nodes.label.")
    if len(graph.classes) == 1:
        raise InputError(
            f"Every label is {graph.classes[0]!r}, and training needs two classes. Check data.nodes.label."
        )
    if not (graph.splits() == TRAIN).any():
        raise InputError("No labelled node is in the split `train`. Check data.nodes.split.")
    names = [str(value) for value in graph.classes]
    for name in job.train.class_weights if isinstance(job.train.class_weights, dict) else ():
        if str(name) not in names:
            raise InputError(f"train.class_weights names {name!r}, but the classes are {', '.join(names[:20])}.")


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
    from halograph.trainer.model.encoders import build_model, partition_warnings

    sys.path += [path for path in code_paths if path not in sys.path]  # last, so that they shadow nothing
    return partition_warnings(build_model(card.transform.width, len(card.classes), card.settings))


def model_source(settings: ModelSettings) -> Path | None:
    """The file of a user's model class, once `check_code` has loaded it."""
    module = None if settings.type in MODEL_TYPES else sys.modules[settings.type.partition(":")[0]]
    return Path(module.__file__) if module and module.__file__ else None


def _check_warm_start(job: Job, graph: StoredGraph, warm: ModelCard) -> None:
    then = {f"model.{key}": v for key, v in asdict(replace(warm.settings, dropout=job.model.dropout)).items()}
    now = {f"model.{key}": v for key, v in asdict(job.model).items()}
    then |= {"data.normalize": warm.transform.normalize, "classes": warm.classes, "edge weights": warm.weighted}
    now |= {"data.normalize": job.data.normalize, "classes": graph.classes, "edge weights": graph.weighted}
    differences = [f"{key} {then[key]!r} (now {now[key]!r})" for key in now if then[key] != now[key]]
    if differences:
        raise InputError(
            f"train.warm_start: {job.train.warm_start} has {', '.join(differences)}. "
            "Match it, or leave out train.warm_start."
        )
