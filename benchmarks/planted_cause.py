"""Where `explain` ranks a cause that was planted in a graph. It exits 1 unless each comes first.

python -m benchmarks.planted_cause [--seed N]

An account is a fraud if it has many `refunds`, or if it deals with an account that has many `chargebacks`. The other
columns are noise. Two test accounts are explained: one with only the first cause, and one with only the second.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.commands import halograph

NODES, EDGES = 3000, 7500
LEAST_NEIGHBOURS = 5  # of an explained account, so that there are wrong answers to give


@dataclass(frozen=True)
class Planted:
    explained: str  # an account
    account: str  # whose column is the cause
    column: str

    def rank_in(self, explanation):
        """From 1, among the `causes` that `explain --json` printed. None if it is not there."""
        named = [(cause["id"], cause["column"]) for cause in explanation["causes"]]
        return named.index((self.account, self.column)) + 1 if (self.account, self.column) in named else None


def write_tables(folder, seed=0):
    """Write edges.csv and nodes.csv, and return the planted causes by kind."""
    random = np.random.default_rng(seed)
    ids = np.array([f"acct-{number}" for number in range(NODES)])
    pairs = np.unique(np.sort(random.integers(NODES, size=(EDGES, 2))), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    src, dst = np.concatenate([pairs, pairs[:, ::-1]]).T
    refunding, charged = random.random(NODES) < 0.1, random.random(NODES) < 0.03
    bad_neighbours = np.bincount(dst, charged[src], NODES)
    split = random.choice(["train", "val", "test"], NODES, p=[0.6, 0.2, 0.2])
    nodes = {
        "id": ids,
        "age": random.integers(18, 80, NODES),
        "balance": random.lognormal(6, 1, NODES).round(2),
        "refunds": random.poisson(1, NODES) + 12 * refunding,
        "logins": random.poisson(20, NODES),
        "chargebacks": random.poisson(0.3, NODES) + 8 * charged,
        "country": random.choice(["de", "fr", "uk", "us"], NODES),
        "label": np.where(refunding | (bad_neighbours > 0), "fraud", "honest"),
        "split": split,
    }
    pd.DataFrame(nodes).to_csv(Path(folder, "nodes.csv"), index=False)
    pd.DataFrame({"src": ids[src], "dst": ids[dst]}).to_csv(Path(folder, "edges.csv"), index=False)

    fair = (split == "test") & (np.bincount(dst, minlength=NODES) >= LEAST_NEIGHBOURS)
    by_itself = np.flatnonzero(fair & refunding & (bad_neighbours == 0))[0]
    by_neighbour = np.flatnonzero(fair & ~refunding & (bad_neighbours == 1))[0]
    [neighbour] = src[(dst == by_neighbour) & charged[src]]
    return {
        "own column": Planted(str(ids[by_itself]), str(ids[by_itself]), "refunds"),
        "neighbour's column": Planted(str(ids[by_neighbour]), str(ids[neighbour]), "chargebacks"),
    }


def planted_cause_ranks(folder, seed=0):
    """Go through `init`, `run` and `explain` in the empty `folder`, and return the rank of each kind of cause."""
    planted = write_tables(folder, seed)
    halograph("init", "edges.csv", "nodes.csv", folder=folder)
    model = json.loads(halograph("run", "job.yaml", "--json", folder=folder))["model"]
    explain = ("explain", "job.yaml", "--model", f"{model['name']}/{model['version']}", "--class", "fraud", "--json")
    return {
        kind: cause.rank_in(json.loads(halograph(*explain, "--id", cause.explained, "--top", "1000", folder=folder)))
        for kind, cause in planted.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ranks = planted_cause_ranks(folder, options.seed)
    for kind, rank in ranks.items():
        print(f"{kind}: rank {rank}")
    sys.exit(0 if set(ranks.values()) == {1} else 1)


if __name__ == "__main__":
    main()
