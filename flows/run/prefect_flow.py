"""Runs one of the pipeline's flows in this process, as a Prefect flow run."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from halograph.flows.pipeline import FLOWS
from halograph.flows.run.lifecycle import carry_out
from halograph.flows.run.prefect_errors import FLOW_PREFIX, reporting_errors
from halograph.flows.run.prefect_watch import Stopped
from halograph.flows.run.request import Caller, Request
from halograph.flows.run.result import Outcome, Result
from halograph.storage.errors import RunError
from halograph.storage.quoting import for_run_name
from halograph.storage.secrets import without_secrets


def flow_name(command: str) -> str:
    return FLOW_PREFIX + command


def run_as_flow(command: str, request: Request, caller: Caller, **options: Any) -> Result:
    """`options` go to the command's function in `pipeline`. A Prefect server must be there: see `launch.serving`."""
    return run_steps_as_flow(command, FLOWS[command], request, caller, **options)


def run_steps_as_flow(
    command: str, function: Callable[..., Outcome], request: Request, caller: Caller, **options: Any
) -> Result:
    """`function` takes the `Run` and the `options`, and its docstring describes the flow."""
    results: list[Result] = []  # passed around Prefect, which would otherwise walk and copy it
    errors: list[Exception] = []
    steps, job_name = partial(function, **options), request.load_job().name

    @flow(
        name=flow_name(command),
        description=function.__doc__,
        flow_run_name=for_run_name(caller.run_name) if caller.run_name else lambda: _run_name(job_name),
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
        nonlocal errors
        with reporting_errors() as errors:
            results.append(carry_out(command, request, steps, caller))  # the parameters are a masked copy

    try:
        shown_in_prefect(**without_secrets(asdict(request)), options=without_secrets(options))
    except Stopped as stop:
        raise RunError(f"{stop} The same command continues from the last checkpoint.") from None
    except Exception as error:
        errors.append(error)  # after the real one, if this is its stand-in
    if errors:
        raise errors[0]
    return results[0]


def _run_name(job_name: str) -> str:
    started = flow_run.scheduled_start_time.astimezone()
    # The time comes first, as MLflow's table shows only the start of a name.
    return for_run_name(f"{started:%Y-%m-%d %H.%M.%S} {job_name}")
