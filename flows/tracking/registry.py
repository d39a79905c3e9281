"""Registered models: fetching one, and adding a version."""

import os
import shutil
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from halograph.flows.run.workspace import Workspace
from halograph.flows.tracking.champion import Verdict
from halograph.flows.tracking.packages import CHAMPION, Registered, Unusable, open_package, split_reference
from halograph.storage.errors import InputError, RunError
from halograph.storage.files import locked
from halograph.storage.stages import fingerprint

__all__ = ["CHAMPION", "NotRegistered", "Registered", "Unusable", "fetch", "fetch_champion", "register"]

ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is how a missing alias is reported


class NotRegistered(InputError):
    """MLflow answered, and knows no such model."""


def fetch(client: MlflowClient, reference: str, folder: Path, downloads: Path | None = None) -> Registered:
    """Put `NAME@ALIAS` or `NAME/VERSION` into `folder`.

    The registry is asked every time. But calls with the same folder of `downloads` download each version only once.
    """
    name, alias, number = split_reference(reference)
    try:
        version = _find(client, name, alias, number)
        if version is None:
            raise NotRegistered(f"No model {reference} is registered in MLflow. Train it first.")
        return _copy(client, version, folder, downloads)
    except (MlflowException, OSError) as error:
        raise RunError(f"Cannot fetch the model {reference} from MLflow: {error}") from error


def fetch_champion(client: MlflowClient, name: str, folder: Path, downloads: Path | None = None) -> Registered | None:
    version = _find(client, name, CHAMPION)
    return _copy(client, version, folder, downloads) if version else None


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


def _copy(client: MlflowClient, version: ModelVersion, folder: Path, downloads: Path | None) -> Registered:
    """Copies share their files by hard links. A file is only ever replaced whole, so no copy changes another."""
    named = version.name, str(version.version), str(version.source)
    if downloads is None:
        return open_package(_download(client, version, folder), *named)
    kept = downloads / fingerprint(named)
    if not kept.exists():
        draft = downloads / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        _download(client, version, draft).rename(kept)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(kept, folder, copy_function=_link_or_copy)
    try:
        return open_package(folder, *named)
    except Unusable:
        shutil.rmtree(kept)  # the damage may be this download's alone
        raise


def _download(client: MlflowClient, version: ModelVersion, folder: Path) -> Path:
    """Returns the package's root."""
    folder.mkdir(parents=True, exist_ok=True)
    return Path(download_artifacts(version.source, dst_path=str(folder), tracking_uri=client.tracking_uri))


def _link_or_copy(source: str, copy: str) -> None:
    try:
        os.link(source, copy)
    except OSError:  # not every file system has links
        shutil.copyfile(source, copy)
