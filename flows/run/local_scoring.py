"""Readies a registered model and a job's graph in this process, without Prefect or ranks.

Such a command lasts seconds, most of them for importing torch. So that goes on while the model is fetched and the
tables are hashed.
"""

import gc
import importlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from halograph.flows.reports.terminal import Lines
from halograph.flows.run.request import Request
from halograph.flows.run.result import GraphCounts, ModelOutcome, StageOutcome
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.quick_fetch import fetch_by_client, quick_fetch
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.few_nodes.drift import drifted_features
from halograph.tasks.train import adoption, model_card

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Scoring:
    job: Job  # with the model's task and settings in place of its own
    workspace: Workspace
    graph: StoredGraph
    card: ModelCard
    folder: Path  # the model's card and weights
    model: ModelOutcome
    ingest: StageOutcome
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        """The keys that a flow's result has too."""
        return {
            "graph": vars(GraphCounts.of(self.graph)),
            "stages": {"ingest": vars(self.ingest)},
            "model": {"name": self.model.name, "version": self.model.version},
        } | ({"warnings": self.warnings} if self.warnings else {})


@contextmanager
def open_scoring(request: Request, reference: str) -> Iterator[Scoring]:
    """The graph and the model's files last until the end of the block, in which nothing prints to standard output."""
    asked, site = request.load_job(), request.load_site()
    workspace, warnings = Workspace.create(site), []
    uri = site.tracking_uri or workspace.tracking_uri

    def warn(message: str) -> None:
        warnings.append(message)
        Lines().warn(message)

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="halograph-")))
        # One thread, as in a worker: before Python 3.11.8, two that open .npy files at once can raise SystemError.
        pool = stack.enter_context(ThreadPoolExecutor(1))
        with _importing_torch() as wait_for_torch:
            model = quick_fetch(workspace, uri, reference, scratch)
            if model is None:
                wait_for_torch()
                model = fetch_by_client(workspace, uri, reference, scratch / "fetched")
            card = ModelCard.open(model.folder)
            job, start = adoption.with_settings_of(card, asked), time.monotonic()
            for message in adoption.setting_warnings(card, asked):
                warn(message)
            if _needs_more_libraries(job):
                wait_for_torch()
            try:
                finished = stack.enter_context(_FinishedStages(workspace.root, warn))
                stage = adoption.ingest_as_given(job, card, finished, pool)
            except (_NotStored, InputError):
                stage = None
            if stage is None:
                wait_for_torch()
                with _ingesting_pool(site, workspace, pool) as workers:
                    store = stack.enter_context(StageStore(workspace.root, warn))
                    stage = adoption.ingest_to_score(job, card, store, workers, warn)
            graph, seconds = StoredGraph.open(stage.folder), round(time.monotonic() - start, 3)
            model_card.ready_to_score(model.folder, graph, job.data.fill)
            drift = drifted_features(job.drift, graph, model.folder, pool)

        if drift and job.drift.action == "stop":
            raise InputError(f"{drift} Or score regardless, with --set drift.action=warn.")
        code_paths = [str(model.code), str(Path(request.job).parent)]
        of_code = model_card.check_code(card, job.train.backend, code_paths)
        for warning in filter(None, [*of_code, *adoption.column_warnings(card, graph), drift]):
            warn(warning)
        version, ingest = ModelOutcome(model.name, int(model.version)), StageOutcome(stage.reused, seconds)
        yield Scoring(job, workspace, graph, card, model.folder, version, ingest, warnings)


def _needs_more_libraries(job: Job) -> bool:
    """Even to find its stage: for a remote file system, or for a text model."""
    paths = [table.path for table in (*job.data.edge_entries, *job.data.node_entries, job.target) if table]
    paths += [job.target.negatives] if job.target else []
    return any("://" in path for path in paths if path) or any(each.text_model for each in job.data.node_entries)


@contextmanager
def _importing_torch() -> Iterator[Callable[[], object]]:
    """In a thread, which the end of the block waits for. So does the yielded function.

    Wait before importing another library: two threads that import one package at once may each find half of it.
    """

    def load() -> None:
        try:
            importlib.import_module("torch")
        finally:
            gc.freeze()
            gc.enable()

    gc.disable()  # an import leaves next to no garbage, but searching for it takes time, then and at exit
    pa.array([])  # Arrow imports pandas for its first array
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(load).result


class _NotStored(Exception):
    pass


class _FinishedStages(StageStore):
    """Finds and verifies stages as usual, but makes none."""

    def build(self, name: str, inputs: Mapping[str, Any], write: Any, *arguments: Any, **options: Any) -> Stage:
        def refuse(folder: Path) -> Mapping[str, Any]:
            raise _NotStored

        return super().build(name, inputs, refuse, *arguments, **options)


@contextmanager
def _ingesting_pool(site: Site, workspace: Workspace, here: Executor) -> Iterator[Executor]:
    """The workers that the site or the options ask for, and else this process."""
    if not (site.scheduler or site.workers):
        yield here
        return
    from halograph.tasks.cluster.connection import open_cluster

    with open_cluster(site, workspace.logs) as cluster:
        cluster.check()
        yield cluster.pool
