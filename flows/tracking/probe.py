"""Tries a site's MLflow as a run would use it."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from halograph.flows.run.workspace import Workspace
from halograph.flows.services.prefect_server import environment
from halograph.flows.services.proxies import proxy_hint
from halograph.flows.tracking import registry, store
from halograph.flows.tracking.refusals import as_refusal, refusal, summary
from halograph.storage.secrets import without_secrets

EXPERIMENT = "halograph-doctor"


def mlflow_problem(workspace: Workspace, uri: str) -> str | None:
    """A database is only read. A server gets a run with one small artifact, which is then deleted."""
    symptom = f"No MLflow {'server' if store.is_server(uri) else 'database'} answers at {uri}"
    try:
        with environment(store.IMPATIENT), tempfile.TemporaryDirectory() as folder:
            store.check_schema(workspace, uri)
            if store.is_server(uri):
                client = MlflowClient(uri, uri)
                client.search_experiments(max_results=1)
                symptom = f"MLflow at {uri} answers, but could not store a model. See its log"
                client.search_registered_models(max_results=1)
                registry.fetch_champion(client, EXPERIMENT, Path(folder))  # an old server has no aliases
                _store_an_artifact(client, Path(folder))
    except Exception as error:
        return str(as_refusal(error, uri) or without_secrets(f"{symptom} ({summary(error)}).{proxy_hint(uri)}"))
    return None


def _store_an_artifact(client: MlflowClient, folder: Path) -> None:
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment and experiment.lifecycle_stage == "deleted":  # somebody tidied up after an earlier check
        client.restore_experiment(experiment.experiment_id)
    run = client.create_run(experiment.experiment_id if experiment else client.create_experiment(EXPERIMENT)).info
    try:
        (folder / "check.txt").write_text(run.run_id)
        client.log_artifact(run.run_id, str(folder / "check.txt"))
        stored = f"{run.artifact_uri}/check.txt"
        back = download_artifacts(stored, dst_path=str(folder / "back"), tracking_uri=client.tracking_uri)
        if Path(back).read_text() != run.run_id:
            raise refusal(client.tracking_uri, f"{stored} came back changed. Is there a login page before it?")
    finally:
        client.set_terminated(run.run_id)
        client.delete_run(run.run_id)
