"""Registered models: fetching one, and adding a version."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.champion import Verdict
from halograph.storage.checksums import Damaged
from halograph.storage.errors import InputError, RunError
from halograph.storage.files import locked
from halograph.storage.model import CARD, verify_package
from halograph.storage.secrets import without_secrets

CHAMPION = "champion"
PLAIN_MODEL = "data/model"  # within the MLflow model: the card and weights, which load without running any code
ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is how a missing alias is reported


class NotRegistered(InputError):
    """MLflow answered, and knows no such model."""


class Unusable(InputError):
    """MLflow has the version, but its files are not those of a sound model."""

    def __init__(self, name: str, version: str, reason: str) -> None:
        super().__init__(name, version, reason)
        self.name, self.version, self.reason = name, version, reason

    def __str__(self) -> str:
        return f"Version {self.version} of the model {self.name} cannot be used: {self.reason}. Use another version."


@dataclass(frozen=True)
class Registered:
    """A version of a registered model, downloaded."""

    name: str
    version: str
    folder: Path  # the card and weights
    code: Path  # the user's module, if it was stored with the model


def fetch(client: MlflowClient, reference: str, folder: Path) -> Registered:
    """Download `NAME@ALIAS` or `NAME/VERSION`."""
    match = re.fullmatch(r"([^@/]+)(?:@([\w-]+)|/(\d+))", reference)
    if match is None:
        raise InputError(f"The model is {reference!r}, but must be NAME@ALIAS or NAME/VERSION, as in cora@{CHAMPION}.")
    try:
        version = _find(client, *match.groups())
        if version is None:
            raise NotRegistered(f"No model {reference} is registered in MLflow. Train it first.")
        return _download(client, version, folder)
    except (MlflowException, OSError) as error:
        raise RunError(f"Cannot fetch the model {reference} from MLflow: {error}") from error


def fetch_champion(client: MlflowClient, name: str, folder: Path) -> Registered | None:
    version = _find(client, name, CHAMPION)
    return _download(client, version, folder) if version else None


def register(workspace: Workspace, client: MlflowClient, name: str, run_id: str, verdict: Verdict) -> dict[str, Any]:
    """Make the run's model a version, and carry out the verdict unless the champion has changed since."""
    with locked(workspace.lock("registry")):
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        made = client.search_model_versions(f"name = '{name}' and run_id = '{run_id}'")
        run = client.get_run(run_id).info
        source, deleted = f"{run.artifact_uri}/model", run.lifecycle_stage == "deleted"
        version = str((made[0] if made else client.create_model_version(name, source, run_id)).version)
        holder = _find(client, name, CHAMPION)
        current = str(holder.version) if holder else None
        if verdict.promote and current not in (verdict.against, version):
            verdict = Verdict(False, f"the champion changed to version {current} during this run", current)
        if verdict.promote and deleted and current != version:  # `mlflow gc` would take the champion's files
            verdict = Verdict(False, "its MLflow run was deleted", current)
        if verdict.promote:  # first, so that nothing says it happened unless it did
            client.set_registered_model_alias(name, CHAMPION, version)
        note = f"{'Became' if verdict.promote else 'Did not become'} champion: {verdict.reason}."
        client.update_model_version(name, version, note)
        if not deleted:
            client.set_tag(run_id, "champion", note)
    return {"name": name, "version": int(version), "champion": verdict.promote, "reason": verdict.reason}


def _find(client: MlflowClient, name: str, alias: str | None, version: str | None = None) -> ModelVersion | None:
    try:
        return (
            client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, version or "")
        )
    except MlflowException as error:
        if error.error_code in ABSENT:
            return None
        raise


def _download(client: MlflowClient, version: ModelVersion, folder: Path) -> Registered:
    folder.mkdir(parents=True, exist_ok=True)
    root = Path(download_artifacts(version.source, dst_path=str(folder), tracking_uri=client.tracking_uri))
    try:
        verify_package(root)
    except Damaged as damage:
        file = without_secrets(f"{version.source}/{damage.path.relative_to(root)}")
        raise Unusable(version.name, str(version.version), f"{file} {damage.fault}") from damage
    if not (root / PLAIN_MODEL / CARD).exists():
        raise Unusable(version.name, str(version.version), "it was not made by Halograph")
    return Registered(version.name, str(version.version), root / PLAIN_MODEL, root / "code")
