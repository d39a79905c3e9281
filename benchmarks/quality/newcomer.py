"""Public tables as a new user would bring them, and the commands that such a user would type."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.commands import halograph

SEEDS = range(3)


@dataclass(frozen=True)
class Tables:
    edges: str  # under the folder of real data
    nodes: str
    metric: str
    label: str | None = None  # for `--label`, where the column's name does not say so
    change: Callable[[pd.DataFrame], pd.DataFrame] | None = None  # made to the node table, which is then Parquet

    def init(self, data: Path, folder: Path) -> Path:
        """Leave `job.yaml` in the new `folder`."""
        folder.mkdir()
        nodes = data / self.nodes
        if self.change:
            table, nodes = self.change(pd.read_parquet(nodes)), folder / "nodes.parquet"
            table.to_parquet(nodes, index=False)
        label = [f"--label={self.label}"] if self.label else []
        halograph("init", str(data / self.edges), str(nodes), *label, folder=folder)
        return folder / "job.yaml"


TABLES = {
    "tolokers": Tables("graphs/tolokers/edges.parquet", "graphs/tolokers/nodes.parquet", "roc_auc"),
    "twitch-de": Tables("tables/twitch-de/edges.csv.gz", "tables/twitch-de/nodes.csv.gz", "roc_auc", "mature"),
    "facebook-pages": Tables(
        "tables/facebook-pages/edges.csv.gz", "tables/facebook-pages/nodes.csv.gz", "accuracy", "page_type"
    ),
    "amazon-photo": Tables("graphs/amazon-photo/edges.parquet", "graphs/amazon-photo/nodes.parquet", "accuracy"),
    "us-county": Tables("tables/us-county/borders.parquet", "tables/us-county/county.parquet", "r2"),
    "acm-text": Tables(
        "tables/hgb-acm/paper_cites_paper.parquet",
        "tables/hgb-acm/paper.parquet",
        "accuracy",
        change=lambda papers: papers.drop(columns="features"),
    ),
}


@dataclass(frozen=True)
class Run:
    """One `halograph run`. Scores are in points: hundredths of the metric."""

    result: dict[str, Any]
    metric: str
    seconds: float  # of the whole command

    def score(self, split: str = "test") -> float:
        return 100 * self.result["metrics"][f"{split}_{self.metric}"]

    def baselines(self, split: str = "test") -> dict[str, float]:
        return {name: 100 * found[f"{split}_{self.metric}"] for name, found in self.result["baselines"].items()}

    @property
    def lead(self) -> float:
        """Over whichever baseline is best on the test nodes."""
        return self.score() - max(self.baselines().values())


def run(job: Path, metric: str, seed: int = 0) -> Run:
    began = time.perf_counter()
    printed = halograph("run", job.name, "--json", f"--set=train.seed={seed}", folder=job.parent)
    done = Run(json.loads(printed), metric, time.perf_counter() - began)
    print(
        f"{job.parent.name}, seed {seed}: {metric} {done.score():.2f}, {done.lead:+.2f} on the best baseline, "
        f"{done.seconds:.0f} s",
        file=sys.stderr,
    )
    return done
