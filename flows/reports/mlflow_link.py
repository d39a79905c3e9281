"""The link from a run in Prefect to the same run in MLflow."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context

from prefect.logging import get_run_logger

from halograph.flows.reports.artifacts import Artifacts
from halograph.flows.run.workspace import Workspace
from halograph.flows.services.servers import USUAL_PORTS, without_user
from halograph.flows.tracking.journal import Tracker
from halograph.storage.settings.site import Site

POLL_SECONDS = 0.2


def mlflow_ui(site: Site, workspace: Workspace) -> str | None:
    """Where a browser finds the site's runs. None for a bare database, whose server we cannot know."""
    # In a container, the address that a run writes to is not one that a browser can reach.
    base = os.environ.get("HALOGRAPH_MLFLOW_UI") or site.tracking_uri or workspace.running_servers().get("mlflow")
    base = base or f"http://127.0.0.1:{USUAL_PORTS['mlflow']}"  # where `halograph ui` will be, when this is read there
    return without_user(base) if base.startswith("http") else None


@contextmanager
def linking_to_mlflow(ui: str | None, tracker: Tracker, artifacts: Artifacts) -> Iterator[None]:
    """Posts the link as soon as MLflow has opened the run, or else one to MLflow itself when the block ends."""
    ended = threading.Event()

    def post() -> None:
        while not tracker.state["run_id"] and not ended.wait(POLL_SECONDS):
            pass
        if ui and (run_id := tracker.state["run_id"]):
            url = f"{ui}/#/experiments/{tracker.state['experiment_id']}/runs/{run_id}?workflowType=machine_learning"
            artifacts.link("mlflow", url, "This run in MLflow")
            get_run_logger().info(f"This run in MLflow: {url}")  # the page refreshes its logs, but not its artifacts
        elif ui:
            artifacts.link("mlflow", ui, "MLflow, which lacks this run")

    poster = threading.Thread(target=copy_context().run, args=(post,), name="mlflow-link", daemon=True)
    poster.start()
    try:
        yield
    finally:
        ended.set()
        poster.join()
