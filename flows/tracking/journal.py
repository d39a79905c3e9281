"""A run's MLflow records go to a journal first and are delivered from there, so an outage costs no time or data."""

import itertools
import json
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import environment
from halograph.flows.services.proxies import proxy_hint
from halograph.flows.tracking import journal_file, registry
from halograph.flows.tracking.champion import Verdict, unless_damaged
from halograph.flows.tracking.journal_file import Record
from halograph.flows.tracking.refusals import Refused, as_refusal, refusal, summary
from halograph.flows.tracking.store import IMPATIENT, is_server, mlflow_client
from halograph.storage.files import read_json, write_json
from halograph.storage.quoting import for_file_name
from halograph.storage.secrets import MASK, without_secrets

JOURNAL = "tracking.jsonl"
STATE = "tracking.json"
BATCH_SECONDS = 1.0
RETRY_SECONDS = 2.0
CHECK_SECONDS = 10.0  # at the start of a run, for MLflow to show whether it will take the run's records
PATIENCE_SECONDS = 30.0  # at the end of a run; what is still undelivered then is left to the next one
FOLDER_BYTES = 40  # of an experiment's artifacts: percent-encoded, its address must fit a column of 200
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for LLMs
REFUSAL_TAG = "delivery_error"
MODEL = "model"  # the artifact that `register` registers


class Tracker:
    """The only writer of one MLflow run. `folder` holds its journal, and the files that the journal names."""

    def __init__(self, workspace: Workspace, folder: Path, uri: str) -> None:
        self.state: dict[str, Any] = {"uri": uri, "run_id": None, "experiment_id": None, "delivered": 0}
        self.problem: str | None = None  # why the last delivery failed
        self.refusal: Refused | None = None  # set with `problem`, if waiting will not cure it
        self.rejected: list[str] = []
        self.damaged = 0  # lines of a recovered journal
        self._workspace, self._folder = workspace, folder
        self._records: list[Record] = []
        self._client: MlflowClient | None = None
        self._closing = threading.Event()
        self._awaited = threading.Event()  # somebody is waiting for a delivery, so the next batch goes at once
        self._give_up_at = float("inf")
        self._abandoned = False  # before the run did any work, so that its records are not worth keeping
        self._exit = ExitStack()
        self._sender = threading.Thread(target=self._keep_delivering, name="tracker", daemon=True)

    @classmethod
    def recover(cls, workspace: Workspace, folder: Path, uri: str) -> Self:
        """The tracker of an earlier run, as far as its journal was written and is sound.

        `uri` is the current run's, which has the password that is not stored.
        """
        tracker = cls(workspace, folder, uri)
        with suppress(OSError, ValueError, KeyError, TypeError):  # then all is delivered again, which does no harm
            stored = read_json(folder / STATE)
            tracker.state = stored | {key: stored[key] for key in tracker.state}
        if tracker.state["uri"] == without_secrets(uri):
            tracker.state["uri"] = uri
        elif MASK in tracker.state["uri"]:
            raise refusal(
                tracker.state["uri"], "its password is not stored. A run with that tracking_uri will have it."
            )
        records, tracker.damaged = journal_file.read(folder / JOURNAL)
        if not any(record.get("path") == MODEL for record in records):  # a version without files must not be champion
            records = [record for record in records if record["op"] not in ("reserve", "register")]
        tracker._records = records
        return tracker

    @property
    def started(self) -> bool:
        """False if damage has taken the record that names the experiment, before MLflow had it."""
        return bool(self.state["run_id"]) or any(record["op"] == "start" for record in self._records)

    def __enter__(self) -> Self:
        self._exit.enter_context(environment(IMPATIENT))
        self._save_state()
        self._sender.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._exit:
            self._give_up_at = min(self._give_up_at, time.monotonic() + PATIENCE_SECONDS)
            self._closing.set()
            self._awaited.set()
            self._sender.join()

    def check(self) -> None:
        """Raise `Refused` if what has been recorded so far shows that MLflow will never take this run."""
        recorded, deadline = self._next_number(), time.monotonic() + CHECK_SECONDS
        self._awaited.set()
        while self.state["delivered"] < recorded and not self.problem and time.monotonic() < deadline:
            time.sleep(0.02)
        if self.refusal:
            self._abandoned = True
            raise self.refusal

    def try_once(self) -> None:
        """Leave without waiting out an outage."""
        self._give_up_at = 0

    @property
    def delivered(self) -> bool:
        """Whether nothing is left for a later run to deliver."""
        return self._abandoned or bool(self.state["delivered"] >= self._next_number())

    @property
    def ended(self) -> bool:
        return any(record["op"] == "end" for record in self._records)

    def start(self, experiment: str, name: str, tags: Mapping[str, str]) -> None:
        self._add("start", experiment=experiment, name=name, tags={**tags, "halograph.run": self._folder.name})
        self._awaited.set()

    def params(self, values: Mapping[str, Any]) -> None:
        self._add("batch", params={key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()})

    def tags(self, values: Mapping[str, Any]) -> None:
        self._add("batch", tags={key: str(value) for key, value in values.items()})

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        """Without those that are not finite, which MLflow would show as 0 or as the largest float."""
        self._add("batch", metrics={key: value for key, value in values.items() if math.isfinite(value)}, step=step)

    def experiment_tag(self, key: str, value: str) -> None:
        self._add("experiment_tag", key=key, value=value)

    def artifact(self, path: Path) -> None:
        """Attach a file or folder that lies in the run's folder."""
        self._add("artifact", path=str(path.relative_to(self._folder)))

    def reserve_version(self, name: str) -> int | None:
        """Register the `model` artifact ahead of the run's end, for its number. That moves no alias.

        It waits out an outage as long as the end of a run does, and then returns None.
        """
        self._add("reserve", name=name)
        recorded, deadline = self._next_number(), time.monotonic() + PATIENCE_SECONDS
        self._awaited.set()
        while self.state["delivered"] < recorded and not self.refusal:
            if self.problem and time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return self.state.get("version")

    def register(self, name: str, verdict: Verdict) -> None:
        """Register the `model` artifact, unless it is reserved. `state["model"]` then says what became of it."""
        self._add("register", name=name, verdict=vars(verdict))

    def end(self, status: str) -> None:
        self._add("end", status=status)

    def _next_number(self) -> int:
        return self._records[-1]["number"] + 1 if self._records else 0

    def _add(self, op: str, **details: Any) -> None:
        number = max(self._next_number(), self.state["delivered"])
        record = {"op": op, "number": number, "time": int(time.time() * 1000), **without_secrets(details)}
        journal_file.append(self._folder / JOURNAL, record)
        self._records.append(record)

    def _save_state(self) -> None:
        write_json(self._folder / STATE, without_secrets(self.state))

    def _keep_delivering(self) -> None:
        while True:
            self._awaited.clear()
            closing = self._closing.is_set()
            try:
                self._deliver()
                self.refusal, self.problem = None, None
            except Exception as error:
                self.refusal = as_refusal(error, self.state["uri"])
                self.problem = str(self.refusal or f"{summary(error)}.{proxy_hint(self.state['uri'])}").rstrip(".")
            if not closing:
                self._awaited.wait(RETRY_SECONDS if self.problem else BATCH_SECONDS)
            elif self.problem and not self.refusal and time.monotonic() < self._give_up_at:
                time.sleep(RETRY_SECONDS)
            else:
                return self._mark_as_refused()

    def _mark_as_refused(self) -> None:
        """A refused artifact holds back the run's end. MLflow must not show it as running meanwhile."""
        if self.refusal and self._client and self.state["run_id"]:
            with suppress(Exception):
                self.state["marked"] = True
                self._save_state()
                self._client.set_tag(self.state["run_id"], REFUSAL_TAG, str(self.refusal))
                self._client.set_terminated(self.state["run_id"], "FAILED")

    def _deliver(self) -> None:
        pending = [record for record in self._records[:] if record["number"] >= self.state["delivered"]]
        for group in _groups(pending):
            self._client = self._client or mlflow_client(self._workspace, self.state["uri"])
            self._apply_what_fits(self._client, group)
            self.state["delivered"] = group[-1]["number"] + 1
            with suppress(OSError):
                self._save_state()

    def _apply_what_fits(self, client: MlflowClient, group: list[Record]) -> None:
        """A record that MLflow calls invalid is set aside. Trying it again would only hold back all the others."""
        try:
            self._apply(client, group)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" or as_refusal(error, self.state["uri"]):
                raise
            if group[0]["op"] in ("start", "reserve", "register"):  # without these, a run is not recorded at all
                raise refusal(self.state["uri"], f"{summary(error)}.") from error
            if len(group) == 1:
                self.rejected.append(without_secrets(error.message))
            else:
                self._apply_what_fits(client, group[: len(group) // 2])
                self._apply_what_fits(client, group[len(group) // 2 :])

    def _apply(self, client: MlflowClient, group: list[Record]) -> None:
        """Each of these may be repeated without harm, as an answer can be lost after the server has acted."""
        record, run_id = group[0], self.state["run_id"]
        match record["op"]:
            case "start":
                self._create_run(client, record)
            case "batch":
                client.log_batch(
                    run_id,
                    [Metric(k, v, r["time"], r["step"]) for r in group for k, v in r.get("metrics", {}).items()],
                    [Param(k, v) for r in group for k, v in r.get("params", {}).items()],
                    [RunTag(k, v) for r in group for k, v in r.get("tags", {}).items()],
                )
            case "artifact" if (path := self._folder / record["path"]).exists():
                client.log_artifacts(run_id, str(path), path.name) if path.is_dir() else client.log_artifact(
                    run_id, str(path)
                )
            case "experiment_tag":
                with suppress(MlflowException):  # a convenience, which a shared server may reserve to its owners
                    client.set_experiment_tag(self.state["experiment_id"], record["key"], record["value"])
            case "reserve":
                verdict = Verdict(False, "its run did not end well, or has not yet", None)
                reserved = registry.register(self._workspace, client, record["name"], run_id, verdict)
                self.state["version"] = reserved["version"]
            case "register":
                verdict = unless_damaged(Verdict(**record["verdict"]), self._folder / "model")
                self.state["model"] = registry.register(self._workspace, client, record["name"], run_id, verdict)
            case "end":
                if self.state.get("marked") and REFUSAL_TAG in client.get_run(run_id).data.tags:
                    client.delete_tag(run_id, REFUSAL_TAG)
                client.set_terminated(run_id, record["status"], record["time"])

    def _create_run(self, client: MlflowClient, record: Record) -> None:
        name = record["experiment"]
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            # A server chooses its own place for artifacts; a bare database would use the working directory.
            local = not is_server(self.state["uri"])
            location = (self._workspace.artifacts / for_file_name(name, FOLDER_BYTES)).as_uri() if local else None
            experiment_id = client.create_experiment(name, location, EXPERIMENT_TAGS)
        elif experiment.lifecycle_stage == "deleted":
            raise refusal(
                self.state["uri"], f"the experiment {name} is deleted. Restore it, or give the job another name."
            )
        else:
            experiment_id = experiment.experiment_id
        made = client.search_runs([experiment_id], f"tags.`halograph.run` = '{self._folder.name}'")
        run = made[0] if made else client.create_run(experiment_id, record["time"], record["tags"], record["name"])
        self.state |= {"run_id": run.info.run_id, "experiment_id": experiment_id}


def _groups(records: list[Record]) -> Iterator[list[Record]]:
    """Neighbouring batches travel together: one call for a thousand metrics costs what twenty single ones do."""
    for op, alike in itertools.groupby(records, key=lambda record: record["op"]):
        group = list(alike)
        yield from [group] if op == "batch" else ([record] for record in group)
