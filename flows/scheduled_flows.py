"""The flows that a schedule serves. Their parameters are the form in Prefect's UI; the runner says where they run."""

import dataclasses
import datetime
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, cast
from zoneinfo import ZoneInfo

from coolname.data import config as name_parts
from prefect import flow
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.runtime import deployment, flow_run
from pydantic import Field

from halograph.flows import pipeline
from halograph.flows.reports.terminal import Lines
from halograph.flows.run.context import Run
from halograph.flows.run.form import Form
from halograph.flows.run.lifecycle import carry_out
from halograph.flows.run.prefect_errors import reporting_errors
from halograph.flows.run.prefect_flow import flow_name
from halograph.flows.run.prefect_watch import why_stopped
from halograph.flows.run.request import Caller, Request
from halograph.flows.run.result import Outcome
from halograph.storage.files import locked
from halograph.storage.quoting import for_run_name, for_terminal
from halograph.storage.settings.job import TrainSettings

ORPHAN_SECONDS = 15  # what a run whose runner died is given to record its end


@dataclass(frozen=True)
class RunnerContext:
    """What a runner tells its flow processes, through their environment."""

    request: Request
    timezone: str
    runner: int  # process id
    lock: str  # held by the run in progress

    def environment(self) -> dict[str, str]:
        return {"HALOGRAPH_SCHEDULE": json.dumps(dataclasses.asdict(self))}

    @classmethod
    def received(cls) -> Self:
        values = json.loads(os.environ["HALOGRAPH_SCHEDULE"])
        return cls(Request(**values.pop("request")), **values)

    def scheduled_time(self) -> datetime.datetime:
        """When the current run was due, which after an outage may be days ago."""
        return flow_run.scheduled_start_time.astimezone(ZoneInfo(self.timezone))


def _train_field(key: str) -> Any:
    """Read as `--set` reads it. For a number that may be absent, the form would ask for a type before a value."""
    declared = next(field for field in dataclasses.fields(TrainSettings) if field.name == key)
    return Field(description=f"{declared.metadata['description']} Empty: the job's train.{key}.")


JobField = Annotated[str, Field(description="The job file, on the machine that serves the schedule.")]
DateField = Annotated[
    str, Field(description="YYYY-MM-DD, for {date} in the job's paths. Empty: the day the run is scheduled for.")
]
OverridesField = Annotated[tuple[str, ...], Field(description="Any other job keys, each like model.hidden=128.")]


def _run_name() -> str:
    """The name that somebody gave the run, else its time and its schedule."""
    context = FlowRunContext.get()
    if (run := context and context.flow_run) and not run.auto_scheduled and not is_made_up(run.name):
        return for_run_name(run.name)
    date = flow_run.parameters.get("date")
    due = RunnerContext.received().scheduled_time()  # first, as MLflow's table shows only the start of a name
    return for_run_name(f"{due:%Y-%m-%d %H.%M.%S} {deployment.name}{f' for {date}' if date else ''}")


def is_made_up(name: str) -> bool:
    """Whether it is like brave-otter, as Prefect calls a run that was given no name."""
    parts = cast(dict[str, dict[str, Any]], name_parts).values()
    words = {word for part in parts for word in part.get("words", ())}
    return name.count("-") == 1 and words.issuperset(name.split("-"))


@flow(name=flow_name("run"), flow_run_name=_run_name, persist_result=False)
def retrain(
    job: JobField,
    date: DateField = "",
    epochs: Annotated[str, _train_field("epochs")] = "",
    lr: Annotated[str, _train_field("lr")] = "",
    seed: Annotated[str, _train_field("seed")] = "",
    overrides: OverridesField = (),
) -> None:
    """Train a model on a job's tables, predict with it, and register the model."""
    _carry_out("run", pipeline.retrain, Form(job, date, overrides, {"epochs": epochs, "lr": lr, "seed": seed}))


@flow(name=flow_name("predict"), flow_run_name=_run_name, persist_result=False)
def predict(
    job: JobField,
    model: Annotated[str, Field(description="A registered model: NAME@ALIAS or NAME/VERSION.")],
    date: DateField = "",
    overrides: OverridesField = (),
) -> None:
    """Score a job's tables with a registered model."""
    _carry_out("predict", lambda run: pipeline.score(run, model=model.strip()), Form(job, date, overrides, {}))


def _carry_out(command: str, steps: Callable[[Run], Outcome], form: Form) -> None:
    context = RunnerContext.received()
    _follow(context.runner)
    with reporting_errors(), locked(Path(context.lock)):
        _say("started")
        try:
            request = form.request(context.request, context.scheduled_time().date().isoformat())
            for notice in form.notices(context.request):
                get_run_logger().warning(for_terminal(notice))
            with Lines() as display:
                result = carry_out(command, request, steps, Caller(display, {"date": str(request.date)}))
        except BaseException as error:
            _say(f"failed: {error}" if isinstance(error, Exception) else f"ended. {why_stopped(error)}")
            raise
        _say(f"finished. Predictions: {result.predictions}")


def _say(news: str) -> None:
    with suppress(OSError):  # the runner, which passes it on, may be gone
        print(for_terminal(f"{flow_run.name} {news}"), flush=True)


def _follow(runner: int) -> None:
    """End with the runner, even if that is killed. Ctrl-C is left to the runner, which cancels in good order."""

    def watch() -> None:
        while os.getppid() == runner:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    os.setpgrp()
    threading.Thread(target=watch, name="runner-watch", daemon=True).start()
