"""Measures the network: each pair of ranks, and then which links they share."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from halograph.storage.profile import ClusterProfile, Link, SharedLink, WorkerProfile
from halograph.trainer.cost.resource_tree import resource_tree
from halograph.trainer.device import HOST, now
from halograph.trainer.distributed.transport import Transport

# A small message fits a link's burst allowance and overstates its rate, so messages grow until one takes this long.
LEAST_SECONDS = 0.03
FIRST_BYTES, MOST_BYTES = 1 << 19, 8 << 20
MOST_NCCL_BYTES = 128 << 20  # between GPUs, a smaller message takes little longer than its launch
MOST_RANKS_IN_TURN = 8  # beyond this, timing each pair alone would take minutes


def measure_links(transport: Transport) -> dict[str, Any]:
    """The links of a `ClusterProfile`, the same on every rank. A collective."""
    found = _measure_network(transport)
    if transport.wire != HOST:
        found |= {f"host_{name}": links for name, links in _measure_network(transport.side_channel()).items()}
    return found


def _most_bytes(transport: Transport) -> int:
    return MOST_BYTES if transport.wire == HOST else MOST_NCCL_BYTES


def _measure_network(transport: Transport) -> dict[str, Any]:
    size, rank = transport.size, transport.rank
    found = []
    for pairs in _rounds(size):
        for first, second in pairs:
            if rank in (first, second):
                measured = _measure_pair(transport, first, second)
                found += [[first, second, *measured]] if rank == first else []
        transport.barrier()
    rows = transport.gather(torch.tensor(found, dtype=torch.float64).reshape(-1, 4)).tolist()
    links = tuple(Link(int(first), int(second), latency, rate) for first, second, latency, rate in rows)

    shared = []
    for branch in resource_tree(ClusterProfile((WorkerProfile("", 1, 1, 1, 0, 0),) * size, links)).walk():
        rate = branch.bytes_per_second or 0.0
        for index, child in enumerate(branch.children):
            siblings = [other for other in branch.ranks if other not in child.ranks]
            if len(branch.ranks) > 2 and (index == 0 or len(branch.children) > 2):
                rate = _measure_together(transport, child.ranks, siblings, branch.bytes_per_second or 0.0)
            shared.append(SharedLink(child.ranks, tuple(r for r in range(size) if r not in child.ranks), rate))
    return {"links": [asdict(link) for link in links], "shared": [asdict(link) for link in shared]}


def _rounds(size: int) -> list[list[tuple[int, int]]]:
    """The pairs that are timed at once. One at a time if that is affordable, as pairs may share an uplink."""
    pairs = list(itertools.combinations(range(size), 2))
    if size <= MOST_RANKS_IN_TURN:
        return [[pair] for pair in pairs]
    return [[pair for pair in pairs if sum(pair) % size == turn] for turn in range(size)]


def _measure_pair(transport: Transport, first: int, second: int) -> tuple[float, float]:
    """Latency, and bytes a second."""
    peer = first + second - transport.rank
    one = [int(rank == peer) for rank in range(transport.size)]
    latency = statistics.median(_there_and_back(transport, [first], [second], 64) for _ in range(7))
    size = FIRST_BYTES
    while True:
        seconds = _there_and_back(transport, [first], [second], size)
        theirs = transport.start_exchange(torch.tensor([seconds]), one, one)()  # so that both decide alike
        if size >= _most_bytes(transport) or min(torch.tensor(seconds), theirs[0]) >= LEAST_SECONDS:
            break
        size *= 4
    # Disturbances only ever slow a transfer.
    seconds = min(seconds, _there_and_back(transport, [first], [second], size))
    return latency, size / max(seconds - latency, seconds / 2)


def _measure_together(transport: Transport, side: Sequence[int], others: Sequence[int], pair_rate: float) -> float:
    """The rate at which all of `side` reach all `others` at once. A collective."""
    pairs = len(side) * len(others)
    size = int(min(2 * LEAST_SECONDS * pair_rate, _most_bytes(transport)) / pairs) + 1
    times = []
    for _ in range(2):
        transport.barrier()
        times.append(transport.max(int(_there_and_back(transport, side, others, size) * 1e9)) / 1e9)
    return max(pairs * size / min(times), pair_rate)


def _there_and_back(transport: Transport, side: Sequence[int], others: Sequence[int], size: int) -> float:
    """Half the seconds in which each of `side` sends `size` bytes to each of `others`, who then return them."""
    leads = transport.rank in side
    peers = others if leads else side if transport.rank in others else ()
    counts, nothing = [size * (rank in peers) for rank in range(transport.size)], [0] * transport.size
    message = torch.zeros(sum(counts), dtype=torch.uint8, device=transport.wire)
    start = now(transport.device)
    for sends in (leads, not leads):
        arguments = (message, counts, nothing) if sends else (message[:0], nothing, counts)
        transport.start_exchange(*arguments)()
    return (now(transport.device) - start) / 2
