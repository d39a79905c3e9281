"""Job files and site files."""

import datetime
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halograph.flows.config.settings_file import build, flatten, located, read_mapping, with_overrides
from halograph.flows.config.task_keys import check_task_keys
from halograph.flows.config.typed_jobs import as_plain_job, typed_defaults
from halograph.storage.errors import InputError
from halograph.storage.settings.data import AUTO
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import AutoJob, Job
from halograph.storage.settings.site import Site
from halograph.tasks.train.recipe import before_reading
from halograph.trainer.objectives import task_names

TRACKING_SCHEMES = r"databricks|(https?|sqlite|postgresql|mysql|mssql)(\+\w+)?://"


def load_job(path: str | Path, overrides: Mapping[str, Any] | None = None, date: str | None = None) -> Job:
    """The job in a file, with dotted `overrides`, absolute paths, and `date` (default today) put for `{date}`."""
    path = Path(path).absolute()
    tree = with_overrides(read_mapping(path), overrides or {})
    if tree.get("name") is None:
        tree["name"] = re.sub(r"[^\w -]+", "-", unicodedata.normalize("NFC", path.stem)).strip("- ")[:100] or "job"
    elif isinstance(tree["name"], str):
        tree["name"] = unicodedata.normalize("NFC", tree["name"])  # one model, however its accents were typed
    day = checked_date(date)
    given = flatten(tree)
    as_of = "{date}" if "predict.as_of.date" in given else given.get("predict.as_of")  # unquoted, YAML makes it a map
    if isinstance(as_of, str):
        tree = with_overrides(tree, {"predict.as_of": as_of.replace("{date}", day)})
    job = _checked_job(tree, path, day)
    plain = as_plain_job(tree, job)
    return job if plain is None else _checked_job(plain, path, day)


def _checked_job(tree: dict[str, Any], path: Path, day: str) -> Job:
    given = flatten(tree)
    tree = with_overrides(tree, typed_defaults(tree))
    if given.get("model.type") == AUTO:
        tree = with_overrides(tree, before_reading(given))
    job = build(Job, tree, path.name, lambda value: located(path.parent, value.replace("{date}", day)))
    require(job.task in task_names(), f"{path.name}: task", job.task, f"one of {', '.join(task_names())}")
    try:
        check_task_keys(job)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None
    return AutoJob(**vars(job), given=frozenset(given)) if job.model.type == AUTO else job


def checked_date(date: str | None) -> str:
    try:
        return (datetime.date.fromisoformat(date) if date else datetime.date.today()).isoformat()
    except ValueError:
        raise InputError(f"The date is {date!r}, but must be like 2031-05-24.") from None


def load_site(
    path: str | Path | None = None,
    workspace: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Site:
    """The site file, if there is one, under the options given beside it and over the environment."""
    source = Path(path).absolute() if path else None
    tree: dict[str, Any] = {
        "workspace": os.path.abspath(Site().workspace),
        "tracking_uri": os.environ.get("MLFLOW_TRACKING_URI") or None,
        "prefect_url": os.environ.get("PREFECT_API_URL") or None,
        **(read_mapping(source) if source else {}),
    }
    options = {"workspace": workspace and os.path.abspath(workspace), "workers": workers, "scheduler": scheduler}
    tree |= {key: value for key, value in options.items() if value is not None}
    folder = source.parent if source else Path.cwd()
    site = build(Site, tree, source.name if source else "options", lambda value: located(folder, value))
    # Once the run has begun, an address that can never work would pass for an outage.
    if site.tracking_uri and not re.match(TRACKING_SCHEMES, site.tracking_uri):
        raise InputError(
            "tracking_uri (or MLFLOW_TRACKING_URI) must name an MLflow server or database, as in http://host:5000 "
            "or sqlite:////data/mlflow.db. A plain folder cannot hold registered models."
        )
    return site
