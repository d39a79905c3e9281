"""`halograph validate`."""

import sys
import time
from contextlib import redirect_stdout

from halograph.flows.cli.options import (
    AsJson,
    Date,
    JobFile,
    Overrides,
    Scheduler,
    SiteFile,
    Workers,
    WorkspaceOption,
)


def validate(
    job: JobFile,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Ingest the job's data, and print a report on it."""
    from halograph.flows.reports.data_report import job_warnings, report_markdown
    from halograph.flows.reports.terminal import Lines
    from halograph.flows.run.request import Request
    from halograph.flows.run.result import GraphCounts
    from halograph.flows.run.workspace import Workspace
    from halograph.storage.graph import TRAIN, StoredGraph
    from halograph.storage.quoting import for_json
    from halograph.storage.stages import StageStore
    from halograph.storage.transform import FeatureTransform
    from halograph.tasks.cluster.connection import open_cluster
    from halograph.tasks.ingest import ingest_job
    from halograph.tasks.train import model_card, recipe

    request = Request.of(job, overrides, date, workspace, workers, scheduler, site)
    settings, place = request.load_job(), request.load_site()
    home = Workspace.create(place)
    with open_cluster(place, home.logs) as cluster, StageStore(home.root, Lines().warn) as store:
        cluster.check()
        start = time.monotonic()
        with redirect_stdout(sys.stderr):
            stage = ingest_job(settings, store, cluster.pool)
        stages = {"ingest": {"reused": stage.reused, "seconds": round(time.monotonic() - start, 3)}}
        graph = StoredGraph.open(stage.folder)
        result = {"graph": vars(GraphCounts.of(graph)), "stages": stages, "report": graph.report}
        warnings = job_warnings(graph, settings)
        print(for_json({**result, "warnings": warnings}) if as_json else report_markdown(graph, warnings))
        # After the report, which shows what this refuses.
        if graph.schema and (graph.splits() == TRAIN).any():
            settings, _ = recipe.settled(settings, graph)
            model_card.check_trainable(settings, graph)
            model_card.draft_card(settings, graph, cluster.pool)  # which fits the transforms too
            return
        edge_tables = [each.table for each in graph.schema.edges] if graph.schema else [graph.edge_table()]
        for rows in (each for each in (*graph.node_tables, *edge_tables) if each and each.columns):
            cluster.pool.submit(FeatureTransform.fit, rows, settings.data).result()
