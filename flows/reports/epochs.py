"""An epoch's record as figures and as a line of text."""

import statistics
from collections.abc import Mapping
from typing import Any

from halograph.flows.reports.cache_rates import measured_rates
from halograph.trainer.objectives.base import Objective


def epoch_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    """Curves have a prefix, so that the plain names hold the kept epoch's values rather than the last one's."""
    ranks = record["ranks"]
    values = {
        "seconds": record["seconds"],
        **{name: record[name] for name in ["validation_seconds"] if name in record},
        **{f"val_{name}": value for name, value in record["val"].items()},
        **{name: statistics.mean(by_rank) for name, by_rank in ranks.items() if name.endswith("_seconds")},
        "bytes_sent": sum(ranks["bytes_sent"]),
        "peak_memory_bytes": max(ranks["peak_memory_bytes"]),
        **measured_rates(record),
    }
    return {"loss": record["loss"], **{f"epoch/{name}": value for name, value in values.items()}}


def epoch_note(record: Mapping[str, Any], epochs: int, objective: Objective) -> str:
    note = f"epoch {record['epoch'] + 1}/{epochs}, loss {record['loss']:.4f}"
    if not record["val"]:
        return note
    score = objective.selects_by(record["val"])
    return f"{note}, val {score.title} {score.text(record['val'][score.name])}"
