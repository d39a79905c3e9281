"""Serves a job as a scheduled Prefect deployment: finds it a server, and hands it to a runner."""

from contextlib import ExitStack

from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import QUIET, environment, prefect_api
from halograph.flows.services.schedule import Schedule
from halograph.flows.services.servers import Servers, without_user, workspace_servers
from halograph.storage.errors import InputError
from halograph.storage.files import locked


def serve_schedule(schedule: Schedule, prefect_port: int | None, mlflow_port: int | None) -> None:
    """Until a signal says to stop."""
    site = schedule.request.load_site()
    workspace = Workspace.create(site)
    with ExitStack() as stack:
        with environment({**QUIET, "PREFECT_HOME": str(workspace.prefect_home)}):  # Prefect reads them on import
            _check_cron(schedule.cron)
        if not stack.enter_context(locked(workspace.lock(f"schedule-{schedule.key}"), wait=False)):
            raise InputError(
                f"Another `halograph schedule` is serving {schedule.name} in {workspace.root}. "
                "Stop it first, or give this one another --name."
            )
        servers = Servers(workspace.running_servers())
        if not site.prefect_url:  # the temporary server of a single run cannot schedule
            servers = stack.enter_context(workspace_servers(workspace, prefect_port, mlflow_port))
        api = stack.enter_context(prefect_api(site))
        mlflow = site.tracking_uri or servers.urls.get("mlflow") or "in the workspace; open it with `halograph ui`"
        print(f"Prefect  {without_user(api).removesuffix('/api')}", flush=True)
        print(f"MLflow   {without_user(mlflow)}", flush=True)

        from halograph.flows.services.runner import serve

        serve(schedule, workspace, servers)


def _check_cron(cron: str) -> None:
    from prefect.client.schemas.schedules import CronSchedule

    try:
        CronSchedule(cron=cron)
    except ValueError:
        raise InputError(
            f"--cron is {cron!r}, but must be minute, hour, day, month and weekday, as in '0 2 * * *' for 02:00 daily."
        ) from None
