"""Which job runs on which public graph, and the score that it must reach."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

EXAMPLES = Path(__file__).parents[2] / "examples"

# From the folder of real data and a folder to write in, the edge table and the node table.
Tables = Callable[[Path, Path], tuple[Path, Path]]


@dataclass(frozen=True)
class Case:
    example: str
    tables: Tables
    metric: str
    seeds: int
    target: float | None  # for the mean test score

    @property
    def job(self) -> Path:
        return EXAMPLES / f"{self.example}.yaml"

    def overrides(self, data: Path, scratch: Path) -> dict[str, str]:
        edges, nodes = self.tables(data, scratch)
        return {"data.edges.path": str(edges), "data.nodes.path": str(nodes)}


def stored(folder: str, edges: str = "edges", nodes: str = "nodes") -> Tables:
    return lambda data, scratch: (data / folder / f"{edges}.parquet", data / folder / f"{nodes}.parquet")


def films_that_share_people(data: Path, scratch: Path) -> tuple[Path, Path]:
    """The typed graph of films as a plain one: an edge joins two films with a director or an actor in common."""
    folder, pairs = data / "tables" / "hgb-imdb", []
    for role in ("director", "actor"):
        credits = pd.read_parquet(folder / f"movie_{role}.parquet").rename(columns={"dst": "person"})
        pairs.append(credits.merge(credits.rename(columns={"src": "dst"}), on="person")[["src", "dst"]])
    path = scratch / "film-edges.parquet"
    pd.concat(pairs).query("src != dst").drop_duplicates().to_parquet(path, index=False)
    return path, folder / "movie.parquet"


CASES = {
    "cora": Case("cora", stored("graphs/cora"), "accuracy", seeds=5, target=0.805),
    "citeseer": Case("cora", stored("graphs/citeseer"), "accuracy", seeds=5, target=0.695),
    "cora-gat": Case("cora-gat", stored("graphs/cora"), "accuracy", seeds=3, target=0.82),
    "amazon-photo": Case("amazon-photo", stored("graphs/amazon-photo"), "accuracy", seeds=1, target=0.92),
    "us-county": Case("us-county", stored("tables/us-county", "borders", "county"), "r2", seeds=3, target=0.50),
    "imdb-genres": Case("imdb-genres", films_that_share_people, "micro_f1", seeds=1, target=None),
}
