"""Runs one of the pipeline's flows in this process, as a Prefect flow run."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from halograph.flows.pipeline import FLOWS
from halograph.flows.run.lifecycle import carry_out
from halograph.flows.run.request import Caller, Request
from halograph.flows.run.result import Result


def flow_name(command: str) -> str:
    return f"halograph-{command}"


def run_as_flow(command: str, request: Request, caller: Caller, **options: Any) -> Result:
    """`options` go to the command's function in `pipeline`. A Prefect server must be there: see `launch.serving`."""
    results: list[Result] = []  # passed around Prefect, which would otherwise walk and copy it

    @flow(
        name=flow_name(command),
        description=FLOWS[command].__doc__,
        flow_run_name=caller.run_name or _run_name,
        persist_result=False,
    )
    def shown_in_prefect(
        job: str,
        overrides: list[str],
        date: str | None,
        workspace: str | None,
        workers: int | None,
        scheduler: str | None,
        site: str | None,
        options: dict[str, Any],
    ) -> None:
        request = Request(job, overrides, date, workspace, workers, scheduler, site)
        results.append(carry_out(command, request, partial(FLOWS[command], **options), caller))

    shown_in_prefect(**asdict(request), options=options)
    return results[0]


def _run_name() -> str:
    started = flow_run.scheduled_start_time.astimezone()
    # The time comes first, as MLflow's table shows only the start of a name.
    return f"{started:%Y-%m-%d %H.%M.%S} {Path(flow_run.parameters['job']).stem}".translate(dict.fromkeys(b"/%&><"))
