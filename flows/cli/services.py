"""The commands that keep running."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from typer import Argument, Option

from halograph.flows.cli.options import JobFile, Overrides, Scheduler, SiteFile, Workers, WorkspaceOption

PrefectPort = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="Prefect's port; 0 for any. Default: 4200, if that is free.")
]
MlflowPort = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="MLflow's port; 0 for any. Default: 5000, if that is free.")
]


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
    from halograph.flows.services.schedule import checked_schedule, serve_schedule

    request = Request.of(job, overrides, None, workspace, workers, scheduler, site)
    with _until_told_to_stop():
        serve_schedule(checked_schedule(request, cron, timezone, model, name), prefect_port, mlflow_port)


def ui(
    workspace: WorkspaceOption = None,
    site: SiteFile = None,
    prefect_port: PrefectPort = None,
    mlflow_port: MlflowPort = None,
) -> None:
    """Serve the workspace's Prefect and MLflow UIs on loopback."""
    from halograph.flows.config.job_file import load_site
    from halograph.flows.run.workspace import Workspace
    from halograph.flows.services.servers import without_user, workspace_servers

    place = load_site(site, workspace)
    for elsewhere in filter(None, (place.prefect_url, place.tracking_uri)):
        print(f"Warning: runs of this site report to {without_user(elsewhere)}, not to here.", file=sys.stderr)
    with _until_told_to_stop(), workspace_servers(Workspace.create(place), prefect_port, mlflow_port) as servers:
        print(f"Prefect  {servers.urls['prefect']}\nMLflow   {servers.urls['mlflow']}", flush=True)
        print("Ctrl-C stops them." if servers.started else "Another command is running them.", file=sys.stderr)
        while servers.started:
            servers.tend()
            time.sleep(0.5)


def worker(
    address: Annotated[str, Argument(metavar="ADDRESS", help="The Dask scheduler, such as tcp://head:8786.")],
    name: Annotated[str | None, Option(metavar="N", help="Unique in the cluster. Default: host and device.")] = None,
    host: Annotated[str | None, Option(metavar="IP", help="The address at which other workers reach this one.")] = None,
    device: Annotated[str | None, Option(metavar="D", help="cpu or cuda:N. Default: the first GPU, else cpu.")] = None,
    threads: Annotated[int | None, Option(metavar="N", min=1, help="CPU threads. Default: all cores.")] = None,
    site: SiteFile = None,
) -> None:
    """Join a Dask scheduler as one worker."""
    from halograph.flows.config.job_file import load_site
    from halograph.tasks.cluster.worker import serve

    serve(address, name, host, device, threads, load_site(site).tls)


@contextmanager
def _until_told_to_stop() -> Iterator[None]:
    """Ctrl-C and SIGTERM are how a service is meant to end, so they unwind it and are no failure."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
