"""Opens a run's cluster, stores and records, and closes them so that its status is always true."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from prefect.runtime import flow_run

from halograph.flows.reports import presentation
from halograph.flows.reports.artifacts import Artifacts
from halograph.flows.reports.mlflow_link import linking_to_mlflow, mlflow_ui
from halograph.flows.run.context import Run
from halograph.flows.run.lost_runs import close_lost_runs, open_record
from halograph.flows.run.monitor import Monitor, explaining_dask
from halograph.flows.run.prefect_watch import Watch, why_stopped
from halograph.flows.run.published import ModelAndScorer
from halograph.flows.run.request import Caller, Request, needs_ranks
from halograph.flows.run.result import ModelOutcome, Outcome, Result
from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking import records
from halograph.flows.tracking.journal import Tracker
from halograph.storage.errors import RunError
from halograph.storage.quoting import for_markdown
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.job import AutoJob, Job
from halograph.storage.stages import StageStore
from halograph.tasks.cluster.connection import open_cluster

RESERVE_BYTES = 8 << 20  # held on disk during a run, so that one which fills the disk can still record its failure


def carry_out(command: str, request: Request, steps: Callable[[Run], Outcome], caller: Caller) -> Result:
    """Within a Prefect flow: one run of `steps`, recorded as one MLflow run."""
    job, site = request.load_job(), request.load_site()
    workspace = Workspace.create(site)
    folder = workspace.new_run()
    tracker = Tracker(workspace, folder, site.tracking_uri or workspace.tracking_uri)
    watch, ui = Watch(), mlflow_ui(site, workspace)
    with watch.settling(), closing(Artifacts(job.name)) as artifacts, linking_to_mlflow(ui, tracker, artifacts):
        monitor = Monitor(folder, tracker, artifacts, caller.display, watch)
        with open_record(workspace, folder, tracker), tracker, StageStore(workspace.root, monitor.warn) as store:
            tags = {"command": command, "prefect.flow_run_id": str(flow_run.id), **caller.tags}
            tracker.start(job.name, flow_run.name or folder.name, tags)
            with _recording_the_end(tracker), watch.interrupting():
                # MLflow lets no setting be changed, and these two have theirs only once the model is known.
                if command != "predict" and not isinstance(job, AutoJob):
                    records.log_job(tracker, job, folder)
                for warning in close_lost_runs(workspace, site.tracking_uri):
                    monitor.warn(warning)
                with (
                    explaining_dask(),
                    _scratch(folder / "scratch"),
                    open_cluster(site, folder / "logs", caller.machine) as cluster,
                ):
                    cluster.check()
                    if needs_ranks(command, site):
                        cluster.expect_ranks()
                    tracker.check()
                    for warning in cluster.warnings():
                        monitor.warn(warning)
                    records.log_workers(tracker, cluster.members, folder)
                    job_folder = Path(request.job).parent
                    run = Run(job, job_folder, site, workspace, folder, store, cluster, tracker, artifacts, monitor)
                    outcome = steps(run)
            if outcome.verdict:  # only now, so that a run which is cut short at any point moves no champion
                tracker.register(job.name, outcome.verdict)
        result = _result(job, outcome, tracker, monitor)
        presentation.show_result(run, result)
    return result


@contextmanager
def _recording_the_end(tracker: Tracker) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        cancelled = not isinstance(error, Exception)
        reason = why_stopped(error) if cancelled else str(error) or type(error).__name__
        records.log_text(tracker, "error", reason)
        records.describe(tracker, for_markdown(reason))
        tracker.end("KILLED" if cancelled else "FAILED")
        if cancelled:
            tracker.try_once()
        raise
    tracker.end("FINISHED")


@contextmanager
def _scratch(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(exist_ok=True)
        with (folder / "reserve").open("wb") as handle:
            os.posix_fallocate(handle.fileno(), 0, RESERVE_BYTES)
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _result(job: Job, outcome: Outcome, tracker: Tracker, monitor: Monitor) -> Result:
    """Once the tracker has closed, and so MLflow has had its say."""
    if tracker.refusal:
        predictions = f"The predictions are in {outcome.predictions}. " if outcome.predictions else ""
        raise RunError(
            f"{tracker.refusal}\n{predictions}The run's records and any model are kept in the workspace, "
            "and the next run delivers them once this is mended."
        )
    for message in tracker.rejected:
        monitor.warn(f"MLflow refused a record: {message}")
    if tracker.problem:
        monitor.warn(
            f"MLflow has not taken all of this run's records ({tracker.problem}). "
            "They are kept in the workspace, and the next run delivers them."
        )
    if outcome.verdict:
        outcome = replace(outcome, model=_new_model(job, outcome, tracker, monitor))
    return Result(
        **vars(outcome),
        stages=monitor.stages,
        warnings=monitor.warnings,
        tracking_uri=without_secrets(tracker.state["uri"]),
        mlflow_run_id=tracker.state["run_id"],
    )


def _new_model(job: Job, outcome: Outcome, tracker: Tracker, monitor: Monitor) -> ModelOutcome | None:
    """As MLflow registered it, if it has. Until now, `outcome.model` is the standing champion, if that scored."""
    registered, standing = tracker.state.get("model"), outcome.model
    if not registered:
        return None
    if job.predict.from_ == "run" or not outcome.predictions:
        return ModelOutcome(**registered)
    if not standing and not registered["champion"]:  # the alias moved in the moments since it was last looked at
        monitor.warn(
            f"The predictions are from version {registered['version']}, which then did not become the champion: "
            f"{registered['reason']}. `halograph predict` can publish the champion's."
        )
    return ModelAndScorer(**registered, scored_by=standing.version if standing else registered["version"])
