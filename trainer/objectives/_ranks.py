"""The metrics of held-out links, from where each stands among its candidates."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.assignment import Metrics

RECALL, NDCG = "recall_at_", "ndcg_at_"  # each followed by K
AVERAGE_PRECISION = "average_precision"  # of links in time
KNOWN, NEW = "known_", "new_"


@dataclass(frozen=True, eq=False)
class Standing:
    """For each answer, how many other candidates score higher, and how many the same."""

    higher: NDArray[np.int64]
    tied: NDArray[np.int64]

    def __add__(self, other: "Standing") -> "Standing":
        return Standing(self.higher + other.higher, self.tied + other.tied)


@dataclass(frozen=True, eq=False)
class Ranks:
    """An entry for each held-out answer."""

    query: NDArray[np.int64]  # the number of the query that it answers
    is_new: NDArray[np.bool_]  # whether one of its link's ends has no training link
    filtered: Standing  # among the wrong answers
    offered: Standing  # among all that would be recommended, which includes the other held-out answers


def rank_metrics(ranks: Ranks, top_k: int) -> Metrics:
    mean_ranks = 1 + ranks.filtered.higher + ranks.filtered.tied / 2
    discounts = np.concatenate([[0], np.cumsum(1 / np.log2(np.arange(top_k) + 2))])  # summed up to each place
    # An answer is equally likely to take each of the places that it ties for.
    places = ranks.offered.tied + 1
    before, last = np.minimum(ranks.offered.higher, top_k), np.minimum(ranks.offered.higher + places, top_k)
    hits, gains = (last - before) / places, (discounts[last] - discounts[before]) / places

    def of(chosen: NDArray[np.bool_], prefix: str) -> Metrics:
        if not chosen.any():
            return {}
        query = ranks.query[chosen]
        answers = np.bincount(query)
        queries = int(np.count_nonzero(answers))
        return {
            f"{prefix}mrr": _sum(1 / mean_ranks[chosen]) / len(query),
            f"{prefix}hits_at_10": float(np.mean(mean_ranks[chosen] <= 10)),
            f"{prefix}{RECALL}{top_k}": _sum(hits[chosen] / answers[query]) / queries,
            f"{prefix}{NDCG}{top_k}": _sum(gains[chosen] / discounts[np.minimum(answers, top_k)][query]) / queries,
        }

    metrics = of(np.ones_like(ranks.is_new), "") | {"loss": _sum(np.log(mean_ranks)) / len(mean_ranks)}
    return metrics | of(~ranks.is_new, KNOWN) | of(ranks.is_new, NEW) if ranks.is_new.any() else metrics


def _sum(values: NDArray[np.floating]) -> float:
    """The same in any order, and so on any number of workers."""
    return math.fsum(values.tolist())
