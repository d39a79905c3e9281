"""What Prefect sees of a run that was started at a terminal, with a stand-in for its stages."""

import subprocess
import sys

import pytest

from support.cli import wait_until
from support.services import Prefect
from support.written import files_holding

# In a process of its own, as Prefect reads its settings on import and the watch uses signals.
SCRIPT = """
import sys, threading, time
from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.states import Cancelling, Completed, Paused
from halograph.flows.run import prefect_watch
from halograph.flows.run.prefect_errors import reporting_errors
from halograph.flows.run.prefect_task import run_as_task

prefect_watch.POLL_SECONDS = 0.05
client = get_client(sync_client=True)
DEEDS = {
    "cancel": lambda: client.set_flow_run_state(flow_run.id, Cancelling(), force=True),
    "pause": lambda: client.set_flow_run_state(flow_run.id, Paused(), force=True),
    "complete": lambda: client.set_flow_run_state(flow_run.id, Completed(), force=True),
    "delete": lambda: client.delete_flow_run(flow_run.id),
    "fault": lambda: {}["ftp://me:s3cret@127.0.0.1"],
}

@flow
def watched(deed, place):
    def work():
        DEEDS[deed]()
        while place == "thread":
            watch.check()
            time.sleep(0.01)
        time.sleep(600 * (place == "main"))

    print(deed, place, flow_run.id, end=" ")
    watch = prefect_watch.Watch()
    with reporting_errors(), watch.settling(), watch.interrupting():
        run_as_task("stage", work, None)

def attempt(*arguments):
    try:
        watched(*arguments)
    except BaseException as error:
        print(error)

for deed in DEEDS:
    attempt(deed, "main")
thread = threading.Thread(target=attempt, args=("cancel", "thread"))
thread.start()
thread.join()
prefect_watch.POLL_SECONDS = 600
attempt("cancel", "end")
"""


@pytest.fixture(scope="module")
def server(prefect_server):
    return Prefect(prefect_server.url.removesuffix("/api"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(scope="module")
def runs(prefect_server, home):
    """Each run's id and what it raised, by what was done to it and where it then was."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect_server.url)
        patch.setenv("PREFECT_HOME", str(home))
        ran = subprocess.run([sys.executable, "-P", "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    lines = [line.split(" ", 3) for line in ran.stdout.splitlines()]
    return {(deed, place): (run_id, raised) for deed, place, run_id, raised in lines}


@pytest.mark.parametrize(
    ("deed", "place", "said", "state", "task"),
    [
        ("cancel", "main", "cancelled", "Cancelled", "Cancelled"),
        ("cancel", "thread", "cancelled", "Cancelled", "Cancelled"),
        ("cancel", "end", "cancelled", "Cancelled", "Completed"),  # too late for the watcher, but not for the last look
        ("pause", "main", "paused", "Cancelled", "Cancelled"),  # nothing could resume it
        ("complete", "main", "marked Completed", "Completed", "Cancelled"),
    ],
)
def test_a_run_stops_once_its_state_is_not_running(runs, server, deed, place, said, state, task):
    run_id, raised = runs[deed, place]
    assert raised == f"The run was {said} in Prefect."
    assert server.run(run_id)["state_name"] == state
    wait_until(lambda: server.tasks(run_id) == {"stage": task}, 30, lambda: server.tasks(run_id))


def test_a_deleted_run_stops(runs):
    assert runs["delete", "main"][1] == "The run was deleted in Prefect."


def test_a_fault_has_one_traceback_and_no_secret(runs, server, home):
    run_id, _ = runs["fault", "main"]
    assert server.run(run_id)["state"]["message"].endswith("KeyError: 'ftp://me:***@127.0.0.1'")
    logs = "\n".join(server.logs(run_id))
    assert logs.count("Traceback") == 1 and "s3cret" not in logs
    assert files_holding(["me:***@"], home) and not files_holding(["s3cret"], home)
