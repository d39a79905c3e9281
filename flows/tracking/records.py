"""What MLflow is told, under names that are the same in every run, so that its compare view lines them up."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from halograph.flows.config.settings_file import as_written, flatten
from halograph.flows.tracking.journal import Tracker
from halograph.storage.files import write_json
from halograph.storage.graph import StoredGraph
from halograph.storage.quoting import finite, for_terminal
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.job import Job
from halograph.storage.stages import fingerprint
from halograph.tasks.cluster.connection import Member

TAG_LENGTH = 8000  # MLflow's limit
DESCRIPTION_LENGTH = 5000  # MLflow's limit
SCORES_VIEW = "scores"


def log_job(tracker: Tracker, job: Job, folder: Path) -> None:
    resolved = without_secrets(json.loads(json.dumps(as_written(job))))
    resolved["train"]["fanouts"] = list(job.fanouts)
    tracker.params(flatten(resolved))
    (folder / "job.yaml").write_text(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True), encoding="utf-8")
    tracker.artifact(folder / "job.yaml")


def log_workers(tracker: Tracker, members: Sequence[Member], folder: Path) -> None:
    kinds = [f"{w.processor} ({w.threads} thread{'s' * (w.threads != 1)})" for w in (each.worker for each in members)]
    tracker.params({"workers": len(members)})
    tracker.tags({"hardware": ", ".join(f"{kinds.count(kind)} x {kind}" for kind in sorted(set(kinds)))})
    log_json(tracker, folder / "hardware.json", [{**asdict(m.worker), "memory_bytes": m.memory_bytes} for m in members])


def log_graph(tracker: Tracker, graph: StoredGraph, counts: Mapping[str, int], folder: Path) -> None:
    tracker.params({"data.fingerprint": fingerprint(graph.fingerprints)})
    tracker.tags(flatten(asdict(graph.fingerprints), "fingerprint."))
    report = flatten(graph.report)
    numbers = {key: v for key, v in report.items() if isinstance(v, int | float) and re.fullmatch(r"\w+(\.\w+)?", key)}
    # MLflow refuses some characters in a name, and data.json has every table's counts.
    rows = {
        name: found["count"]
        for key in ("node_types", "edge_types")
        for name, found in graph.report.get(key, {}).items()
    }
    numbers |= {f"rows/{name}": count for name, count in rows.items() if re.fullmatch(r"[\w-]+", name)}
    tracker.metrics({f"data/{key}": value for key, value in {**numbers, **counts}.items()})
    log_json(tracker, folder / "data.json", graph.report)


def log_scores(tracker: Tracker, scores: Mapping[str, float]) -> None:
    """Put the scores that people compare where MLflow shows them, as their plain names come last among sixty."""
    tracker.metrics({f"Scores/{name}": value for name, value in scores.items()})  # Compare sorts capitals first
    columns = [f"metrics.`{name}`" for name in scores]
    state = json.dumps({"selectedColumns": columns, "columnOrder": columns})
    view = {"name": "Scores", "createdAt": int(time.time() * 1000), "state": state}
    tracker.experiment_tag(f"mlflow.sharedViewState.{SCORES_VIEW}", json.dumps(view))


def log_text(tracker: Tracker, tag: str, text: str) -> None:
    tracker.tags({tag: for_terminal(text)[:TAG_LENGTH]})


def describe(tracker: Tracker, markdown: str) -> None:
    """Set the description, which the run's page shows above its metrics."""
    tracker.tags({"mlflow.note.content": markdown[:DESCRIPTION_LENGTH]})


def log_json(tracker: Tracker, path: Path, value: Any) -> None:
    write_json(path, without_secrets(finite(value)))
    tracker.artifact(path)
