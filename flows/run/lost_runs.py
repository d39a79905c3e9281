"""A run that is killed outright cannot say so. The next run in the workspace says it for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed

from halograph.flows.run.workspace import OPEN, Workspace
from halograph.flows.tracking.journal import JOURNAL, Tracker
from halograph.storage.files import locked, read_json, write_json

DIED = "died without ending. It is now marked as killed."
EPITAPH = "The run's process died without a word, as it does when killed or when its machine goes down."


@contextmanager
def open_record(workspace: Workspace, folder: Path, tracker: Tracker) -> Iterator[None]:
    with locked(workspace.run_lock(folder)):
        write_json(folder / OPEN, {"flow_run_id": flow_run.id})
        try:
            yield
        finally:
            if tracker.ended and tracker.delivered:
                (folder / OPEN).unlink(missing_ok=True)
            workspace.run_lock(folder).unlink(missing_ok=True)


def close_lost_runs(workspace: Workspace, tracking_uri: str | None = None) -> list[str]:
    """Deliver what dead runs left undelivered, and end those that never ended. Returns warnings."""
    warnings = []
    for marker in sorted(workspace.runs.glob(f"*/{OPEN}")):
        with locked(workspace.run_lock(marker.parent), wait=False) as dead:
            if not dead or not marker.exists():
                continue
            try:
                news = _close(workspace, marker, tracking_uri or workspace.tracking_uri)
            except Exception as error:  # an old run's remains must not stop tonight's
                news = [f"could not be closed: {str(error).rstrip('.')}. To give up its records, delete {marker}"]
            warnings += [f"Run {marker.parent.name} {item}" for item in news]
    return warnings


def _close(workspace: Workspace, marker: Path, tracking_uri: str) -> list[str]:
    """What the user should hear of the run. One that only missed MLflow is no news."""
    if (flow_run_id := _flow_run_of(marker)) and str(flow_run_id) != flow_run.id:  # Retry and Resume keep the id
        _crash_in_prefect(flow_run_id)
    if not (marker.parent / JOURNAL).exists():
        marker.unlink()
        return [DIED]
    tracker = Tracker.recover(workspace, marker.parent, tracking_uri)
    if not tracker.started:
        marker.unlink()
        return [f"cannot be recorded in MLflow, as {marker.parent / JOURNAL} is damaged."]
    with tracker:
        tracker.try_once()
        news = [] if tracker.ended else [DIED]
        if not tracker.ended:
            tracker.tags({"error": EPITAPH})
            tracker.end("KILLED")
    if tracker.refusal:
        raise tracker.refusal
    if tracker.delivered:
        marker.unlink()
        if tracker.damaged:
            news.append(f"has lost {tracker.damaged} of its records, as {marker.parent / JOURNAL} is damaged.")
    return news


def _flow_run_of(marker: Path) -> UUID | None:
    try:
        return UUID(read_json(marker)["flow_run_id"])
    except (ValueError, KeyError, TypeError):  # it had none, or the file is damaged
        return None


def _crash_in_prefect(flow_run_id: UUID) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        for task_run in client.read_task_runs(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))):
            if task_run.state and not task_run.state.is_final():
                client.set_task_run_state(task_run.id, Crashed(message=EPITAPH), force=True)
        state = client.read_flow_run(flow_run_id).state
        if state and (state.is_running() or state.is_pending() or state.is_cancelling()):  # others need no process
            client.set_flow_run_state(flow_run_id, Crashed(message=EPITAPH), force=True)
