"""The training time that Halograph and PyG's LightGCN each need to reach a test Recall@20."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from benchmarks.quality.pairs import PAIR_CASES, timed_run
from benchmarks.quality.report import Report

RACED = ("gowalla",)
RECALL, LEAD, MOST_EPOCHS = 0.15, 5, 8
# For an early score rather than the best one. They were chosen on validation links, as were the peer's.
QUICK = {
    "model": {"type": "auto", "layers": 3, "hidden": 64},
    "train": {"schedule": "constant", "steps_per_epoch": 8, "lr": 0.08, "negatives": 96},
}


def race(names: Sequence[str], data: Path, folder: Path) -> Report:
    report = Report(("case", "trainer", "Recall@20", "training (s)", "times Halograph's", "whole command (s)"))
    for name in names:
        job = PAIR_CASES[name].write_job(data, folder / name, **QUICK)
        recall, ours, whole = _halograph(job)
        report.rows.append([name, "Halograph", f"{recall:.4f}", f"{ours:.1f}", "", f"{whole:.0f}"])
        checks = _peer(Path(yaml.safe_load(job.read_text())["data"]["edges"]["path"]), LEAD * ours)
        short = [check for check in checks if check[1] < RECALL][-1:]
        for seconds, found in [*short, *(check for check in checks if check[1] >= RECALL)]:
            report.rows.append([name, "PyG", f"{found:.4f}", f"{seconds:.1f}", f"{seconds / ours:.2f}", ""])
        if recall < RECALL or not short or short[0][0] < LEAD * ours:
            report.missed.append(f"Recall@20 {RECALL} on {name} did not come {LEAD} times sooner than with PyG")
    return report


def _halograph(job: Path) -> tuple[float, float, float]:
    """Of the shortest run that gets there: its recall, its seconds of training, and those of its whole command."""
    for epochs in range(1, MOST_EPOCHS + 1):
        workspace = job.with_name(f"workspace-{epochs}")
        result, whole = timed_run(job, f"--set=train.epochs={epochs}", f"--workspace={workspace}")
        (history,) = workspace.glob("runs/*/history.json")
        seconds = sum(record["seconds"] for record in json.loads(history.read_text()))
        recall = result["metrics"]["test_recall_at_20"]
        print(f"Halograph: {recall:.4f} after {seconds:.1f} s", file=sys.stderr)
        if recall >= RECALL:
            break
    return recall, seconds, whole


def _peer(table: Path, enough: float) -> list[tuple[float, float]]:
    """Its seconds of training and its recall at each check, until it gets there or has trained for `enough`."""
    from benchmarks.quality.pyg_lightgcn import Links, Settings, checks  # no other study needs torch in this process

    found = []
    for seconds, recall in checks(Links.read(table, "test"), Settings()):
        found.append((seconds, recall))
        print(f"PyG: {recall:.4f} after {seconds:.1f} s", file=sys.stderr)
        if recall >= RECALL or seconds >= enough:
            break
    return found
