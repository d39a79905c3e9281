"""PyG's LightGCN, trained until it reaches a recall or its time is up.

python -m benchmarks.quality.pyg_lightgcn LINKS.parquet [--split val] [--layers N] [--batch-size N] [--lr RATE]

The table has `src`, `dst` and `split`. Only the training steps are timed.
"""

import argparse
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch_geometric.nn import LightGCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

TOP_K = 20
USERS_AT_ONCE = 512


@dataclass(frozen=True)
class Settings:
    """The defaults reached the target soonest on validation links: see docs/benchmarks/links.md."""

    layers: int = 2
    width: int = 64
    batch_size: int = 262144
    lr: float = 0.08
    penalty: float = 1e-3
    steps_per_check: int = 5


@dataclass(frozen=True)
class Links:
    """Users and items are each numbered from 0."""

    known: sparse.csr_array
    held_out: sparse.csr_array

    @classmethod
    def read(cls, path: Path, split: str) -> "Links":
        table = pd.read_parquet(path)
        (users, user_ids), (items, item_ids) = pd.factorize(table.src), pd.factorize(table.dst)

        def matrix(rows: np.ndarray) -> sparse.csr_array:
            return sparse.csr_array(
                (np.ones(rows.sum(), bool), (users[rows], items[rows])), (len(user_ids), len(item_ids))
            )

        return cls(matrix((table.split == "train").to_numpy()), matrix((table.split == split).to_numpy()))

    def recall(self, embeddings: torch.Tensor, most_users: int | None = None) -> float:
        """The mean, over users with held-out links, of the share of those among their best unknown items."""
        of_users, of_items = embeddings.split(self.known.shape)
        users = np.flatnonzero(np.diff(self.held_out.indptr))
        users, shares = users[:: math.ceil(len(users) / (most_users or len(users)))], []
        for chunk in np.array_split(users, math.ceil(len(users) / USERS_AT_ONCE)):
            scores, held_out = of_users[chunk] @ of_items.T, self.held_out[chunk]
            scores[self.known[chunk].nonzero()] = -torch.inf
            best = scores.topk(TOP_K).indices.numpy()
            hits = held_out[np.repeat(np.arange(len(chunk)), TOP_K), best.ravel()].reshape(best.shape)
            shares.append(hits.sum(1) / np.diff(held_out.indptr))
        return float(np.concatenate(shares).mean())


def checks(links: Links, settings: Settings, most_users: int | None = None) -> Iterator[tuple[float, float]]:
    """Without end: the seconds of training so far, and the recall then."""
    torch.manual_seed(0)
    users, items = links.known.shape
    pairs = torch.from_numpy(np.stack(links.known.nonzero())).long() + torch.tensor([[0], [users]])
    # A sparse matrix that is normalised once is PyG's quickest way. Its example normalises an edge list in every layer.
    both_ways, weights = gcn_norm(torch.cat([pairs, pairs.flip(0)], 1), add_self_loops=False, num_nodes=users + items)
    with warnings.catch_warnings(action="ignore"):
        adjacency = to_torch_csr_tensor(both_ways, weights, users + items)
    model = LightGCN(users + items, settings.width, settings.layers, normalize=False)
    adam, seconds = torch.optim.Adam(model.parameters(), settings.lr, fused=True), 0.0
    batches = _batches(pairs, settings.batch_size)
    while True:
        began = time.perf_counter()
        for _ in range(settings.steps_per_check):
            true = next(batches)
            drawn = torch.stack([true[0], torch.randint(users, users + items, true[0].shape)])
            asked = torch.cat([true, drawn], 1)
            nodes = torch.bincount(asked.flatten()).nonzero().flatten()
            adam.zero_grad()
            model.recommendation_loss(*model(adjacency, asked).chunk(2), nodes, settings.penalty).backward()
            adam.step()
        seconds += time.perf_counter() - began
        with torch.no_grad():
            recall = links.recall(model.get_embedding(adjacency), most_users)
        yield seconds, recall


def _batches(pairs: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    count = pairs.shape[1]
    while True:
        yield from pairs[:, torch.randperm(count)].tensor_split(math.ceil(count / size), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--recall", type=float, default=0.15, help="stop on reaching this")
    parser.add_argument("--seconds", type=float, default=120, help="or after this much training")
    parser.add_argument("--users", type=int, help="judge by at most this many")
    for each in fields(Settings):
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=each.type, default=each.default)
    options = parser.parse_args()
    settings = Settings(**{each.name: getattr(options, each.name) for each in fields(Settings)})
    for seconds, recall in checks(Links.read(options.table, options.split), settings, options.users):
        print(f"{seconds:.1f} s: {recall:.4f}", flush=True)
        if recall >= options.recall or seconds >= options.seconds:
            break


if __name__ == "__main__":
    main()
