"""The figures that a run reports, from what the stages and ranks tell it."""

import statistics
from collections.abc import Mapping
from typing import Any

from halograph.flows.reports.cache_rates import measured_rates
from halograph.storage.graph import StoredGraph


def graph_counts(graph: StoredGraph) -> dict[str, int]:
    return {
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "features": graph.raw_width,
        "classes": len(graph.classes),
    }


def epoch_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    """Curves have a prefix, so that the plain names hold the kept epoch's values rather than the last one's."""
    ranks = record["ranks"]
    values = {
        "seconds": record["seconds"],
        **{f"val_{name}": value for name, value in record["val"].items()},
        **{name: statistics.mean(by_rank) for name, by_rank in ranks.items() if name.endswith("_seconds")},
        "bytes_sent": sum(ranks["bytes_sent"]),
        "peak_memory_bytes": max(ranks["peak_memory_bytes"]),
        **measured_rates(record),
    }
    return {"loss": record["loss"], **{f"epoch/{name}": value for name, value in values.items()}}


def epoch_note(record: Mapping[str, Any], epochs: int) -> str:
    accuracy = f", val accuracy {record['val']['accuracy']:.3f}" if record["val"] else ""
    return f"epoch {record['epoch'] + 1}/{epochs}, loss {record['loss']:.4f}{accuracy}"


def final_metrics(account: Mapping[str, Any]) -> dict[str, float]:
    """The result's `metrics`, from rank 0's account."""
    metrics = {f"{split}_{name}": value for split in ("val", "test") for name, value in account[split].items()}
    if history := account.get("history"):
        steady = [epoch_metrics(record) for record in history[1:] or history]  # the first epoch warms up
        metrics["epoch_seconds"] = statistics.median(epoch["epoch/seconds"] for epoch in steady)
        metrics["epoch_bytes"] = statistics.median(epoch["epoch/bytes_sent"] for epoch in steady)
        if rates := [epoch["epoch/cache_hit_rate"] for epoch in steady if "epoch/cache_hit_rate" in epoch]:
            metrics["cache_hit_rate"] = statistics.mean(rates)
        metrics["best_epoch"] = account["best_epoch"] + 1
    return metrics
