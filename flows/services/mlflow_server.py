"""`python -m halograph.flows.services.mlflow_server WORKSPACE FD`: MLflow's server on a socket that is already bound.

`mlflow server` would start four workers and a job runner, which outlive it if it is killed.
"""

import os
import sys
from pathlib import Path

import uvicorn

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.refusals import Refused
from halograph.flows.tracking.store import prepare
from halograph.storage.files import locked


def serve(workspace: Workspace, descriptor: int) -> None:
    from mlflow.server.assistant.api import assistant_router

    assistant_router.routes.clear()  # it would let anyone who reaches the port run commands as this user

    from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    database, artifacts = workspace.tracking_uri, workspace.artifacts.as_uri()
    os.environ.update({BACKEND_STORE_URI_ENV_VAR: database, ARTIFACT_ROOT_ENV_VAR: artifacts})
    with locked(workspace.lock("mlflow-start")):
        prepare(workspace, database)
        initialize_backend_stores(database, database, artifacts)
    # The lifespan only looks after MLflow's assistant and job runner, and calls on Docker to do it.
    uvicorn.run(app, fd=descriptor, lifespan="off", log_level="warning")


if __name__ == "__main__":
    try:
        serve(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
    except Refused as refusal:
        sys.exit(str(refusal))
