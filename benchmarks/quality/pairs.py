"""Links and edge labels on public graphs, with nothing set but the tables and `model.type: auto`."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.commands import halograph
from benchmarks.quality.report import Report

Sections = dict[str, Any]
MOST_SECONDS = 30 * 60
VALIDATION_SHARE = 0.1  # of the training rows, where a published split has none to choose an epoch by


def citeseer(negatives: str) -> Callable[[Path, Path], Sections]:
    def sections(tables: Path, scratch: Path) -> Sections:
        folder = tables / "heart-citeseer"
        edges, nodes = {"path": str(folder / "cites.parquet")}, {"path": str(folder / "paper.parquet")}
        target = {"negatives": str(folder / f"{negatives}.parquet")}
        return {"data": {"edges": edges | {"undirected": True}, "nodes": nodes}, "target": target}

    return sections


def knowledge_graph(name: str) -> Callable[[Path, Path], Sections]:
    return lambda tables, _: {
        "data": {"edges": {"path": str(tables / name / "triples.parquet"), "relation": "relation"}}
    }


def gowalla(tables: Path, scratch: Path) -> Sections:
    """User and item ids both start at 0, so each gets a prefix. With no validation links, the last epoch is kept."""
    visits, path = pd.read_parquet(tables / "gowalla" / "visited.parquet"), scratch / "visits.parquet"
    visits.assign(src="u" + visits.src.astype(str), dst="i" + visits.dst.astype(str)).to_parquet(path, index=False)
    return {"data": {"edges": {"path": str(path)}}, "predict": {"top_k": 20}}


def typed_gowalla(tables: Path, scratch: Path) -> Sections:
    """The same as users and items, under their own ids."""
    visits = {"path": str(tables / "gowalla" / "visited.parquet"), "src_type": "user", "dst_type": "item"}
    return {"data": {"edge_types": {"visited": visits}}, "predict": {"top_k": 20}}


def uci_messages(tables: Path, scratch: Path) -> Sections:
    return {"data": {"edges": {"path": str(tables / "uci-messages" / "message.parquet"), "time": "time"}}}


def bitcoin_alpha(tables: Path, scratch: Path) -> Sections:
    rates, path = pd.read_parquet(tables / "bitcoin-alpha" / "rates.parquet"), scratch / "rates.parquet"
    validates = (rates.split == "train") & (np.random.default_rng(0).random(len(rates)) < VALIDATION_SHARE)
    rates[["src", "dst", "label"]].assign(split=rates.split.mask(validates, "val")).to_parquet(path, index=False)
    return {"task": "edge_classification", "data": {"edges": {"path": str(path), "label": "label"}}}


@dataclass(frozen=True)
class AutoCase:
    sections: Callable[[Path, Path], Sections]  # of the job, from the folder of real tables and one to write in
    metric: str
    target: float  # for the mean test score
    seeds: int

    def write_job(self, data: Path, folder: Path, **more: Sections) -> Path:
        folder.mkdir(exist_ok=True)
        job = {"task": "link_prediction", "model": {"type": "auto"}} | self.sections(data / "tables", folder) | more
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        return folder / "job.yaml"


PAIR_CASES = {
    "heart-citeseer": AutoCase(citeseer("negatives"), "mrr", 0.50, seeds=3),
    "heart-citeseer-hard": AutoCase(citeseer("hard_negatives"), "mrr", 0.21, seeds=3),
    "gowalla": AutoCase(gowalla, "recall_at_20", 0.18, seeds=1),
    "gowalla-typed": AutoCase(typed_gowalla, "recall_at_20", 0.18, seeds=3),
    "uci-messages": AutoCase(uci_messages, "average_precision", 0.88, seeds=3),
    "umls": AutoCase(knowledge_graph("umls"), "mrr", 0.90, seeds=1),
    "codex-s": AutoCase(knowledge_graph("codex-s"), "mrr", 0.44, seeds=1),
    "bitcoin-alpha": AutoCase(bitcoin_alpha, "roc_auc", 0.89, seeds=3),
}


def timed_run(job: Path, *options: str) -> tuple[dict[str, Any], float]:
    """The result of `halograph run`, and the seconds of the whole command."""
    began = time.perf_counter()
    result = json.loads(halograph("run", job.name, "--json", *options, folder=job.parent))
    return result, time.perf_counter() - began


def pairs(names: Sequence[str], data: Path, folder: Path) -> Report:
    return scores_of_cases({name: PAIR_CASES[name] for name in names}, data, folder)


def scores_of_cases(cases: Mapping[str, AutoCase], data: Path, folder: Path) -> Report:
    scores = ("mean", "lowest", "highest", "target", "best baseline's score")
    report = Report(("case", "metric", "seeds", *scores, "best baseline", "slowest run (s)"))
    for name, case in cases.items():
        job, key = case.write_job(data, folder / name), f"test_{case.metric}"
        results, seconds = zip(*(timed_run(job, f"--set=train.seed={seed}") for seed in range(case.seeds)), strict=True)
        found = [result["metrics"][key] for result in results]
        baselines = {rule: metrics[key] for rule, metrics in results[0]["baselines"].items()}
        print(f"{name}: {key} {found}, baselines {baselines}", file=sys.stderr)
        sign = -1 if case.metric == "mae" else 1
        best = max(baselines, key=lambda rule: sign * baselines[rule])
        figures = [f"{x:.4f}" for x in (mean(found), min(found), max(found), case.target, baselines[best])]
        report.rows.append([name, case.metric, case.seeds, *figures, best, f"{max(seconds):.0f}"])
        if sign * mean(found) < sign * case.target:
            report.missed.append(f"{name} misses its target")
        if sign * mean(found) < sign * baselines[best]:
            report.missed.append(f"{name} is behind the baseline {best}")
        if max(seconds) > MOST_SECONDS:
            report.missed.append(f"a run on {name} took over {MOST_SECONDS} s")
    return report
