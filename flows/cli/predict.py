"""`halograph predict`."""

from typing import Annotated

from typer import Option

from halograph.flows.cli.flow_command import carry_out
from halograph.flows.cli.options import AsJson, Date, JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption


def predict(
    job: JobFile,
    model: Annotated[str, Option(metavar="NAME@ALIAS", help="A registered model; NAME/VERSION also works.")],
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    date: Date = None,
    as_json: AsJson = False,
) -> None:
    """Score the job's data with a registered model."""
    carry_out("predict", as_json, job, overrides, date, workspace, workers, scheduler, site, model=model)
