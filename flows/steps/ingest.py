"""The ingest step."""

from dataclasses import asdict

from halograph.flows.reports import presentation
from halograph.flows.reports.data_report import job_warnings
from halograph.flows.run.context import Run
from halograph.flows.run.result import GraphCounts
from halograph.flows.tracking import records
from halograph.storage.checksums import Damaged, read_sealed
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.stages import Stage
from halograph.tasks.ingest import ingest_job
from halograph.tasks.ingest.guard import check_shrinkage
from halograph.tasks.train import adoption


def ingest(run: Run, *, to_score: ModelCard | None = None) -> StoredGraph:
    """Data for a model `to_score` may lack labels, or have unusable ones."""
    job = run.job

    def work() -> Stage:
        if to_score:
            return adoption.ingest_to_score(job, to_score, run.store, run.cluster.pool, run.monitor.warn)
        return ingest_job(job, run.store, run.cluster.pool)

    graph = StoredGraph.open(run.monitor.stage("ingest", work).folder)
    records.log_graph(run.tracker, graph, asdict(GraphCounts.of(graph)), run.folder)
    warnings = job_warnings(graph, job, to_score.settings.layers if to_score else None)
    presentation.show_data(run, graph, warnings)
    for warning in warnings:
        run.monitor.warn(warning)
    if job.data.max_shrink is not None and not to_score:
        check_shrinkage(graph, _last_good_counts(run), job.data)
    return graph


def _last_good_counts(run: Run) -> dict[str, int] | None:
    path = run.workspace.last_good(run.job.name)
    try:
        return read_sealed(path) if path.exists() else None
    except Damaged as damage:
        run.monitor.warn(f"{damage}, so this run goes without the check of data.max_shrink. It writes the file again.")
        return None
