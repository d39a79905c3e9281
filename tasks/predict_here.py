"""A whole graph's predictions, made in this process on the CPU: for the MLflow model, and for a few nodes' pairs."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import torch

from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.predict import PredictSettings
from halograph.storage.stages import StageStore
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.partition import partition
from halograph.tasks.predict import gather_predictions
from halograph.tasks.reorder import reorder
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.work import carry_out


def predict_here(
    graph: StoredGraph,
    model: Path,
    settings: PredictSettings,
    scratch: Path,
    pool: Executor,
    version: int | None = None,
    sources: Sequence[int] = (),
) -> Path:
    """The file of predictions. It lies in `scratch`, with the stages that it took.

    With `sources`, new links are sought for those nodes only.
    """
    with StageStore(scratch) as store:
        mapping = map_nodes(graph, {"here": 1.0}, "equal", store, pool)
        parts = partition(graph, mapping, reorder(graph, ["none"], store, pool), "none", store, pool)
        assignment = Assignment(
            graph=graph.folder,
            partition=parts.folder,
            model=model,
            scores=scratch / "scores",
            embeddings=settings.embeddings,
            top_k=settings.top_k,
            search=settings.search,
            only=tuple(sources),
        )
        carry_out(assignment, Transport(torch.device("cpu"), Events()))
        gather_predictions(assignment, scratch / "predictions.parquet", pool, settings.columns, version)
    return scratch / "predictions.parquet"
