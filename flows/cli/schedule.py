"""`halograph schedule`."""

from typing import Annotated

from typer import Option

from halograph.flows.cli.options import (
    JobFile,
    MlflowPort,
    Overrides,
    PrefectPort,
    Scheduler,
    SiteFile,
    Workers,
    WorkspaceOption,
)
from halograph.flows.cli.service_command import until_told_to_stop


def schedule(
    job: JobFile,
    cron: Annotated[str, Option(metavar="EXPR", help="When to run, such as '0 2 * * *' for 02:00 daily.")],
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="For --cron and {date}, such as Europe/Paris. Default: this machine's.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME@ALIAS", help="Score with this registered model, instead of training.")
    ] = None,
    name: Annotated[str | None, Option(metavar="N", help="The deployment's name. Default: the job's.")] = None,
    workspace: WorkspaceOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    site: SiteFile = None,
    overrides: Overrides = None,
    prefect_port: PrefectPort = None,
    mlflow_port: MlflowPort = None,
) -> None:
    """Run a job on a schedule, and whenever it is started from Prefect's UI. Starts the servers if need be."""
    from halograph.flows.run.request import Request
    from halograph.flows.services.schedule import checked_schedule
    from halograph.flows.services.serve_schedule import serve_schedule

    request = Request.of(job, overrides, None, workspace, workers, scheduler, site)
    with until_told_to_stop():
        serve_schedule(checked_schedule(request, cron, timezone, model, name), prefect_port, mlflow_port)
