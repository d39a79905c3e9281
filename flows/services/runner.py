"""The Prefect runner behind a schedule, which starts each run as a process of its own."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Cancelled, Crashed

from halograph.flows import scheduled_flows
from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import environment
from halograph.flows.services.schedule import Schedule
from halograph.flows.services.servers import Servers
from halograph.storage.errors import RunError
from halograph.storage.files import locked
from halograph.storage.secrets import without_secrets

POLL_SECONDS = 3  # how long a run started from the UI may wait
FOLLOW_SECONDS = 5
SCHEDULER_SECONDS = 130  # two rounds of the server's scheduler


def serve(schedule: Schedule, workspace: Workspace, servers: Servers) -> None:
    run_lock = workspace.lock(f"scheduled-{schedule.key}")
    context = scheduled_flows.RunnerContext(schedule.request, schedule.timezone, os.getpid(), str(run_lock))
    # PYTHONSAFEPATH: a `random.py` in the user's folder must not shadow a module in the flow's process.
    with environment({**context.environment(), "PYTHONSAFEPATH": "1"}):
        try:
            asyncio.run(_serve(schedule, _deployment(schedule), run_lock, servers))
        except* RunError as errors:
            raise errors.exceptions[0] from None
        except* (httpx.HTTPError, RuntimeError) as errors:
            cause: BaseException = errors
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise RunError(f"The schedule stopped, as it cannot work with its Prefect server: {cause!r}") from None


def _deployment(schedule: Schedule) -> RunnerDeployment:
    parameters = {"job": schedule.request.job, "overrides": without_secrets(schedule.request.overrides)}
    return RunnerDeployment.from_flow(
        scheduled_flows.predict if schedule.model else scheduled_flows.retrain,
        schedule.name,
        schedule=Cron(schedule.cron, timezone=schedule.timezone),
        parameters=parameters | ({"model": schedule.model} if schedule.model else {}),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


async def _serve(schedule: Schedule, deployment: RunnerDeployment, run_lock: Path, servers: Servers) -> None:
    # One run at a time by the runner's limit and a lock. The deployment's own limit is a lease, which the server
    # forgets when it restarts, and that would end a long run.
    runner = Runner(limit=1, query_seconds=POLL_SECONDS, prefetch_seconds=0, pause_on_shutdown=False)
    deployment_id = await runner.aadd_deployment(deployment)
    with locked(run_lock):  # waits for a run that has just lost its runner
        await _crash_leftovers(deployment_id)

    def interrupt(*_: object) -> None:
        """A person means the schedule to stop. After a reboot or a crash, the missed runs are still wanted."""
        runner.pause_on_shutdown = True
        runner.handle_sigterm()

    signal.signal(signal.SIGINT, interrupt)
    print(f"Serving {schedule.name} at '{schedule.cron}', {schedule.timezone}. Ctrl-C pauses it.", flush=True)
    async with asyncio.TaskGroup() as group:
        duties = _announce(schedule, deployment_id), _tend(servers), _follow_deployment(schedule, deployment_id)
        helpers = [group.create_task(duty) for duty in duties]
        await runner.start()
        for helper in helpers:
            helper.cancel()


async def _tend(servers: Servers) -> None:
    while True:
        servers.tend()
        await asyncio.sleep(1)


async def _follow_deployment(schedule: Schedule, deployment_id: UUID) -> None:
    """What Prefect's runner overlooks."""
    async with get_client() as client:
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            with suppress(httpx.HTTPError):  # an outage is the runner's to deal with
                try:
                    await client.read_deployment(deployment_id)
                except ObjectNotFound:
                    (await client.hello()).raise_for_status()  # a proxy may say the same of a server that is restarting
                    raise RunError(
                        f"The deployment {schedule.name} is gone from Prefect, so nothing would run. "
                        "Start `halograph schedule` again to put it back."
                    ) from None
                await _finish_cancelling(client, deployment_id)


async def _finish_cancelling(client: PrefectClient, deployment_id: UUID) -> None:
    """The UI's Cancel leaves a paused or waiting run as Cancelling, though it has no process that could end that."""
    for run in await _runs(deployment_id, "CANCELLING"):
        with suppress(ObjectNotFound):
            states = sorted(await client.read_flow_run_states(run.id), key=lambda state: state.timestamp)
            before = [state for state in states if not state.is_cancelling()]
            if not before or before[-1].is_paused() or before[-1].is_scheduled():
                await client.set_flow_run_state(run.id, Cancelled(), force=True)


async def _announce(schedule: Schedule, deployment_id: UUID) -> None:
    """Prefect accepts a schedule that will never fire, so ask it what it has planned."""
    deadline = time.monotonic() + SCHEDULER_SECONDS
    while time.monotonic() < deadline:
        for run in await _runs(deployment_id, "SCHEDULED"):
            if run.auto_scheduled and run.expected_start_time:
                due = run.expected_start_time.astimezone(ZoneInfo(schedule.timezone))
                print(f"The next run is the one for {due:%Y-%m-%d %H:%M:%S %Z}.", flush=True)
                return
        await asyncio.sleep(POLL_SECONDS)
    print(
        f"Warning: Prefect has planned no run. Does '{schedule.cron}' fire within 100 days, "
        "and is the server's scheduler service on?",
        file=sys.stderr,
    )


async def _crash_leftovers(deployment_id: UUID) -> None:
    """No process of this deployment is alive now, whatever Prefect last heard."""
    async with get_client() as client:
        for run in await _runs(deployment_id, "PENDING", "RUNNING", "CANCELLING"):
            await client.set_flow_run_state(run.id, Crashed(message="The schedule's process died."), force=True)


async def _runs(deployment_id: UUID, *states: str) -> list[FlowRun]:
    wanted = {"deployment_id": {"any_": [deployment_id]}, "state": {"type": {"any_": states}}}
    async with get_client() as client:
        return await client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(wanted), sort=FlowRunSort.EXPECTED_START_TIME_ASC
        )
