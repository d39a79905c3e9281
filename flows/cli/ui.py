"""`halograph ui`."""

import sys
import time

from halograph.flows.cli.options import MlflowPort, PrefectPort, SiteFile, WorkspaceOption
from halograph.flows.cli.service_command import until_told_to_stop


def ui(
    workspace: WorkspaceOption = None,
    site: SiteFile = None,
    prefect_port: PrefectPort = None,
    mlflow_port: MlflowPort = None,
) -> None:
    """Serve the workspace's Prefect and MLflow UIs on loopback."""
    from halograph.flows.config.job_file import load_site
    from halograph.flows.run.workspace import Workspace
    from halograph.flows.services.servers import without_user, workspace_servers

    place = load_site(site, workspace)
    for elsewhere in filter(None, (place.prefect_url, place.tracking_uri)):
        print(f"Warning: runs of this site report to {without_user(elsewhere)}, not to here.", file=sys.stderr)
    with until_told_to_stop(), workspace_servers(Workspace.create(place), prefect_port, mlflow_port) as servers:
        print(f"Prefect  {servers.urls['prefect']}\nMLflow   {servers.urls['mlflow']}", flush=True)
        print("Ctrl-C stops them." if servers.started else "Another command is running them.", file=sys.stderr)
        while servers.started:
            servers.tend()
            time.sleep(0.5)
