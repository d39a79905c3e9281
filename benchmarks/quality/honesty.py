"""Checks that a first model's scores and explanations mean what they seem to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.planted_cause import planted_cause_ranks
from benchmarks.quality.newcomer import SEEDS, TABLES, run
from benchmarks.quality.report import Report

LEAKY = ("tolokers",)  # two classes, a split column, and so many triangles that a label has many ways back to its node
CHANCE, MOST_ERRORS = 50.0, 3  # ROC AUC in points, and the standard errors by which luck may move it


def leaks(names: Sequence[str], data: Path, folder: Path) -> Report:
    report = Report(("tables", "check", "found", "limit"))
    for name in names:
        _with_shuffled_labels(name, data, folder, report)
        _with_other_test_labels(name, data, folder, report)
    return report


def explanations(names: Sequence[str], data: Path, folder: Path) -> Report:
    report = Report(("planted cause", "rank"))
    for kind, rank in planted_cause_ranks(folder).items():
        report.rows.append([kind, rank])
        if rank != 1:
            report.missed.append(f"`explain` does not rank the planted {kind} first")
    return report


def _with_shuffled_labels(name: str, data: Path, folder: Path, report: Report) -> None:
    def shuffled(nodes: pd.DataFrame) -> pd.DataFrame:
        return nodes.assign(label=np.random.default_rng(0).permutation(nodes.label))

    tables = replace(TABLES[name], change=shuffled)
    job = tables.init(data, folder / f"{name}-shuffled")
    runs, nodes = [run(job, tables.metric, seed) for seed in SEEDS], pd.read_parquet(job.with_name("nodes.parquet"))
    if not all(each.result["chosen"]["model.label_inputs"] for each in runs):
        report.missed.append(f"the model of {name} has no label inputs to check")
    for split in ("val", "test"):
        first, second = nodes.label[nodes.split == split].value_counts()
        limit = MOST_ERRORS * 100 * math.sqrt((first + second + 1) / (12 * first * second))  # Mann and Whitney's
        farthest = max((each.score(split) for each in runs), key=lambda score: abs(score - CHANCE))
        check = f"shuffled labels: the {split} ROC AUC farthest from chance"
        report.rows.append([name, check, f"{farthest:.2f}", f"{CHANCE:g} ± {limit:.2f}"])
        if abs(farthest - CHANCE) > limit:
            report.missed.append(f"with shuffled labels, the {split} score on {name} is not at chance")


def _with_other_test_labels(name: str, data: Path, folder: Path, report: Report) -> None:
    def flipped(nodes: pd.DataFrame) -> pd.DataFrame:
        return nodes.assign(label=nodes.label.mask(nodes.split == "test", 1 - nodes.label))

    def probabilities(change: object, title: str) -> np.ndarray:
        tables = replace(TABLES[name], change=change)
        done = run(tables.init(data, folder / f"{name}-{title}"), tables.metric)
        return np.stack(pd.read_parquet(done.result["predictions"]).probabilities)

    changed = (probabilities(None, "as-given") != probabilities(flipped, "flipped")).any(axis=1).sum()
    report.rows.append([name, "every test label flipped: nodes whose probabilities change", changed, 0])
    if changed:
        report.missed.append(f"the test labels of {name} change its predictions")
