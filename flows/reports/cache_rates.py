"""The feature cache in figures, predicted and measured under the same names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.cache_plan import CachePlan

MOST_OWNERS = 16  # beyond this, a metric for each would swamp MLflow's tables; `history.json` still has them all


def predicted_rates(plan: CachePlan) -> dict[str, float]:
    if not plan.expected:
        return {}
    hits = np.sum([rank.hits for rank in plan.expected], axis=0)
    needed = np.sum([rank.needed for rank in plan.expected], axis=0)
    return _rates(hits, needed, hits.sum() - sum(rank.device_hits for rank in plan.expected))


def measured_rates(record: Mapping[str, Any]) -> dict[str, float]:
    """From an epoch's record."""
    if "cache_hits" not in record:
        return {}
    hits, misses = (np.sum(record[name], axis=0) for name in ("cache_hits", "cache_misses"))
    return _rates(hits, hits + misses, sum(record["ranks"]["cache_host_hits"]))


def _rates(hits: NDArray[np.float64], needed: NDArray[np.float64], host_hits: float) -> dict[str, float]:
    """Shares of the remote rows that were needed: in all, by tier, and of each owner's."""
    total = needed.sum()
    if not total:
        return {}
    rates = {"": hits.sum() / total, "/device": (hits.sum() - host_hits) / total, "/host": max(host_hits, 0) / total}
    if len(needed) <= MOST_OWNERS:
        rates |= {f"/owner_{rank}": hits[rank] / needed[rank] for rank in np.flatnonzero(needed)}
    return {f"cache_hit_rate{suffix}": round(float(rate), 6) for suffix, rate in rates.items()}
