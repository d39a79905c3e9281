"""The bytes of the gradients' sum, and how long the links take over them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from halograph.storage.profile import ClusterProfile
from halograph.trainer.cost.load import Counts, Traffic
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.reduction import CELL, is_packed, reduction_rounds

PACKED_SHARE = 0.85  # of float32's bytes in the exact code: at most 0.89, and less the more gradients are zero


@dataclass(frozen=True, eq=False)
class SumCost:
    traffic: Traffic  # bytes, before any packing
    wire_share: float  # of those, after it
    packed_bytes: Counts | float  # that each rank packs or unpacks
    flowing_seconds: float  # in proportion to the number of gradients
    waiting_seconds: float  # however few they are

    @classmethod
    def of(
        cls,
        workload: Workload,
        cluster: ClusterProfile,
        groups: tuple[int, ...] | None,
        wire_seconds: Callable[[Traffic], Counts],
    ) -> Self:
        """Through host memory the rounds overlap, cell by cell. NCCL finishes one before it starts the next."""
        rounds, ranks = _rounds(workload, groups, len(cluster.workers)), len(cluster.workers)
        total = sum(rounds, np.zeros((ranks, ranks)))

        def latency(traffic: Traffic) -> float:
            return float((cluster.latency * (traffic > 0)).max())

        def flowing(traffic: Traffic) -> float:
            return max(float(wire_seconds(traffic).max()) - latency(traffic), 0.0)

        waiting = sum(map(latency, rounds), 0.0)
        if all(worker.is_gpu for worker in cluster.workers):
            return cls(total, 1.0, 0.0, sum(map(flowing, rounds), 0.0), waiting)
        share = PACKED_SHARE if is_packed(groups) and workload.parameter_bytes == 4 else 1.0
        cell = CELL * workload.parameter_bytes
        # The busiest link has a cell at all times, but for the first one's way to it and the last one's from it.
        cells = sorted(flowing(share * np.minimum(traffic, cell)) for traffic in rounds)
        flow = flowing(share * total)
        in_turn = sum(flowing(share * traffic) for traffic in rounds)
        between = total * (share < 1) * np.not_equal.outer(groups or 0, groups or 0)
        packed = between.sum(axis=0) + between.sum(axis=1)
        return cls(total, share, packed, flow, waiting + min(sum(cells[:-1]), max(in_turn - flow, 0.0)))


def _rounds(workload: Workload, groups: tuple[int, ...] | None, ranks: int) -> list[Traffic]:
    length, each = workload.parameters + 1, workload.parameter_bytes
    if groups is None:
        ring = np.zeros((ranks, ranks))
        ring[tuple(zip(*pairwise([*range(ranks), 0]), strict=True))] = length * each / ranks
        return [ring] * (2 * (ranks - 1))
    rounds = []
    for pieces, _ in reduction_rounds(groups, length):
        senders, receivers, starts, stops = np.array(pieces).T
        rounds.append(np.zeros((ranks, ranks)))
        rounds[-1][senders, receivers] = (stops - starts) * each
    return rounds
