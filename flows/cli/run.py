"""`halograph run`."""

from halograph.flows.cli.flow_command import carry_out
from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption


def run(
    job: JobFile,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline, or continue an interrupted run of the same job and data."""
    carry_out("run", as_json, job, overrides, date, workspace, workers, scheduler, site)
