"""Computes a node's layer once, at its owner, for all the ranks that need it: the row crosses, and its gradient back.

No rank has to ask. Samples depend on the node, the step and the hop alone, and every rank maps the whole topology, so
each works out the others' needs by itself. That takes the hops nearest the seeds, which are the small ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.routes import Routes
from halograph.trainer.device import gathered, unfilled_rows
from halograph.trainer.distributed.part import Part
from halograph.trainer.full.routing import links_at_owner
from halograph.trainer.sampled.sampler import Block, Sampler
from halograph.trainer.streams import stream

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Crossing:
    """How a rank's outputs of one layer become its inputs to the next. The outputs start with those that it keeps."""

    kept: NDArray[np.intp]  # places among the inputs
    arriving: NDArray[np.intp]  # places among the inputs, by ascending node and so by owner
    leaving: Ids  # places among the outputs, by receiving rank
    send: list[int]
    receive: list[int]

    def inputs(self, part: Part, outputs: Tensor) -> Tensor:
        """A collective, both ways."""
        return _Cross.apply(outputs, self, part)


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, crossing: Crossing, part: Part) -> Tensor:
        indices = crossing.kept, crossing.arriving, crossing.leaving
        kept, arriving, leaving = part.tensor(np.concatenate(indices)).split([len(each) for each in indices])
        ctx.way_back = crossing, part, kept, arriving, leaving, len(outputs)
        with part.meter.phase("fetch"):
            wait = part.transport.start_exchange(gathered(outputs, leaving), crossing.send, crossing.receive)
            inputs = unfilled_rows(outputs, len(kept) + len(arriving)).index_copy_(0, kept, outputs[: len(kept)])
            return inputs.index_copy_(0, arriving, wait())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        crossing, part, kept, arriving, leaving, outputs = ctx.way_back
        with part.meter.phase("fetch"):
            wait = part.transport.start_exchange(gathered(gradient, arriving), crossing.receive, crossing.send)
            own = unfilled_rows(gradient, outputs)
            torch.index_select(gradient, 0, kept, out=own[: len(kept)])
            own[len(kept) :].zero_()
            return own.index_add_(0, leaving, wait()), None, None


class AtOwner:
    """Cuts one rank's blocks under routes that leave some layers to the nodes' owners."""

    def __init__(self, routes: Routes, bounds: NDArray[np.int64], rank: int) -> None:
        self._bounds, self._rank = bounds, rank
        # By layer, [owner, needer]: whether the row crosses. The last layer's outputs are the seeds' own.
        self._crosses = links_at_owner(routes)[:-1]
        self._layers = [index for index, crosses in enumerate(self._crosses) if crosses.any()]

    def __bool__(self) -> bool:
        return bool(self._layers)

    @cached_property
    def _owners(self) -> NDArray[np.int16]:
        """By node."""
        return np.repeat(np.arange(len(self._bounds) - 1, dtype=np.int16), np.diff(self._bounds))

    def blocks(
        self, sampler: Sampler, all_seeds: Ids, fanouts: Sequence[int], seed: int, step: int
    ) -> tuple[list[Block], dict[int, Crossing]]:
        """As `Sampler.blocks` of the seeds that this rank owns, and by layer what crosses after it."""
        me, owners = self._rank, self._owners[all_seeds]
        targets = {rank: all_seeds[owners == rank] for rank in range(len(self._bounds) - 1)}
        blocks, crossings = [], {}
        for hop, fanout in enumerate(fanouts):
            draws, below = stream(seed, "sample", step, hop), len(fanouts) - hop - 2
            blocks.append(sampler.block(targets[me], fanout, draws))
            needed = {
                rank: blocks[-1].nodes if rank == me else sampler.block(nodes, fanout, draws).nodes
                for rank, nodes in targets.items()
            }
            if below in self._layers:
                # Where no lower layer crosses, what the others compute is no concern of this rank's.
                followed = list(needed) if below > self._layers[0] else [me]
                targets, crossings[below] = self._divide(needed, self._crosses[below], followed)
            else:
                targets = needed
        return blocks[::-1], crossings

    def _divide(
        self, needed: dict[int, Ids], crosses: NDArray[np.bool_], followed: list[int]
    ) -> tuple[dict[int, Ids], Crossing]:
        """The nodes that each of the `followed` ranks computes, given those whose outputs every rank needs."""
        me = self._rank
        is_asked = {rank: crosses[:, rank].take(self._owners.take(nodes)) for rank, nodes in needed.items()}
        asked = [np.sort(nodes[is_asked[rank]]) for rank, nodes in needed.items()]
        cuts = np.array([np.searchsorted(nodes, self._bounds) for nodes in asked])
        computed, places = {}, {}
        for rank in followed:
            of_it = [nodes[start:stop] for nodes, (start, stop) in zip(asked, cuts[:, rank : rank + 2], strict=True)]
            computed[rank], places[rank] = Sampler.distinct(np.concatenate([needed[rank][~is_asked[rank]], *of_it]))

        kept, arriving = np.flatnonzero(~is_asked[me]), np.flatnonzero(is_asked[me])
        arriving = arriving[np.argsort(needed[me][arriving])]
        counts = np.diff(cuts)
        leaving = places[me][len(kept) :]
        return computed, Crossing(kept, arriving, leaving, counts[:, me].tolist(), counts[me].tolist())
