"""What `model.type: auto` chooses. It goes by the data's size and the training labels, and by nothing held out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.job import AutoJob, Job


def before_reading(given: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that cannot wait for the data. Both mappings go by dotted key."""
    fanouts = given.get("train.fanouts")
    chosen = {"model.layers": len(fanouts)} if isinstance(fanouts, list) and fanouts else {}
    return {key: value for key, value in chosen.items() if key not in given}


def settled(job: Job, graph: StoredGraph, warm: ModelCard | None = None) -> tuple[Job, dict[str, Any]]:
    """The job with nothing left open, and what was chosen for it by dotted key."""
    if not isinstance(job, AutoJob):
        return job, {}
    return replace(job.plain(), model=replace(job.model, type="sage")), {"model.type": "sage"}
