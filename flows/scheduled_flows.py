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
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from prefect import flow
from prefect.runtime import deployment, flow_run
from pydantic import Field

from halograph.flows import pipeline
from halograph.flows.run.context import Run
from halograph.flows.run.lifecycle import carry_out
from halograph.flows.run.prefect_flow import flow_name
from halograph.flows.run.request import Caller, Request
from halograph.flows.run.result import Outcome
from halograph.storage.files import locked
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
    date = flow_run.parameters.get("date")
    due = RunnerContext.received().scheduled_time()  # first, as MLflow's table shows only the start of a name
    name = f"{due:%Y-%m-%d %H.%M.%S} {deployment.name}{f' for {date}' if date else ''}"
    return name.translate(dict.fromkeys(b"/%&><"))


@flow(name=flow_name("run"), flow_run_name=_run_name, persist_result=False)
def retrain(
    job: JobField,
    date: DateField = "",
    epochs: Annotated[str, _train_field("epochs")] = "",
    lr: Annotated[str, _train_field("lr")] = "",
    seed: Annotated[str, _train_field("seed")] = "",
    overrides: OverridesField = (),
) -> None:
    """Train a model on a job's tables, score every node, and register the model."""
    flat = {"train.epochs": epochs, "train.lr": lr, "train.seed": seed}
    given = [f"{key}={text}" for key, text in flat.items() if text.strip()]
    _carry_out("run", pipeline.retrain, job, date, [*overrides, *given])


@flow(name=flow_name("predict"), flow_run_name=_run_name, persist_result=False)
def predict(
    job: JobField,
    model: Annotated[str, Field(description="A registered model: NAME@ALIAS or NAME/VERSION.")],
    date: DateField = "",
    overrides: OverridesField = (),
) -> None:
    """Score a job's tables with a registered model."""
    _carry_out("predict", lambda run: pipeline.score(run, model=model), job, date, list(overrides))


def _carry_out(command: str, steps: Callable[[Run], Outcome], job: str, date: str, overrides: list[str]) -> None:
    context = RunnerContext.received()
    _follow(context.runner)
    day = date.strip() or context.scheduled_time().date().isoformat()
    request = dataclasses.replace(context.request, job=os.path.abspath(job.strip()), date=day, overrides=overrides)
    with locked(Path(context.lock)):
        _say("started")
        try:
            result = carry_out(command, request, steps, Caller(tags={"date": day}))
        except BaseException as error:
            _say(f"failed: {error}" if isinstance(error, Exception) else "was stopped")
            raise
        _say(f"finished. Predictions: {result.predictions}")


def _say(news: str) -> None:
    with suppress(OSError):  # the runner, which passes it on, may be gone
        print(f"{flow_run.name} {news}", flush=True)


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
