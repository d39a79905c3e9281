"""What each step of sampled training consists of, as a function of the step's number."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.features import remote_places
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples import examples_in
from halograph.trainer.examples.base import Batch
from halograph.trainer.sampled.at_owner import AtOwner, Crossing
from halograph.trainer.sampled.cache.embeddings import Ages, Reuse
from halograph.trainer.sampled.delays import delayed_blocks
from halograph.trainer.sampled.sampler import Block
from halograph.trainer.streams import stream


@dataclass(frozen=True, eq=False)
class Sample:
    batch: Batch
    blocks: list[Block]
    nodes: NDArray[np.int32]  # the distinct nodes whose features and vectors the step needs
    places: NDArray[np.integer] | None  # in `nodes`, of each of the first block's nodes; None if they come first
    remote: NDArray[np.intp]  # `remote_places` of `nodes`
    reuse: Reuse | None = None
    crossings: dict[int, Crossing] = field(default_factory=dict)  # by the layer whose outputs cross
    # By layer, the places in `nodes` of its destinations, if the model needs them and they do not come first.
    first_places: list[NDArray[np.int32]] | None = None

    @cached_property
    def remote_nodes(self) -> NDArray[np.int32]:
        return self.nodes[self.remote]


class Batches:
    """Each step's examples, with the blocks around their seeds. Each seed goes to its owner."""

    def __init__(
        self, part: Part, train: TrainSettings, layers: int, ages: Ages | None = None, routes: Routes | None = None
    ) -> None:
        self._part, self._ages = part, ages
        self._seed, self._fanouts = train.seed, train.fanouts_for(layers)
        times = part.stored.schema and part.stored.schema.times
        self._delay = train.delay * times.unit if times else 0.0
        self._sampler = part.new_sampler()  # not the part's own, which validation uses meanwhile
        self._schedule = examples_in(part.stored).schedule(part, train, whole=False)
        self.steps_per_epoch = self._schedule.steps_per_epoch
        # In time a node has an output for each moment, and which embeddings a rank keeps is known to it alone.
        is_fixed = part.stored.timed or (part.cache and part.cache.embedding_max_age)
        self._at_owner = AtOwner(routes, part.bounds, part.transport.rank) if routes and not is_fixed else None

    def sample(self, step: int) -> Sample:
        batch, reuse = self._schedule.batch(step), None
        sampler = self._sampler.hiding(batch.hidden)
        if self._at_owner:
            assert batch.all_seeds is not None
            blocks, crossings = self._at_owner.blocks(sampler, batch.all_seeds, self._fanouts, self._seed, step)
            return self._with_crossings(batch, blocks, crossings)
        if self._delay and batch.moments is not None:
            blocks_at = partial(sampler.blocks, batch.seeds, self._fanouts, self._seed, step)
            blocks = delayed_blocks(blocks_at, batch.moments, self._delay, self._seed, step)
        elif self._ages is None:
            blocks = sampler.blocks(batch.seeds, self._fanouts, self._seed, step, batch.moments)
        else:
            blocks = sampler.blocks(batch.seeds, self._fanouts[:-1], self._seed, step)
            reuse = self._ages.divide(blocks[0].nodes, step)
            last_hop = stream(self._seed, "sample", step, len(blocks))
            blocks.insert(0, sampler.block(blocks[0].nodes[reuse.computed], self._fanouts[-1], last_hop))
        nodes, places = sampler.distinct(blocks[0].nodes) if self._part.stored.timed else (blocks[0].nodes, None)
        return Sample(batch, blocks, nodes, places, remote_places(self._part, nodes), reuse)

    def _with_crossings(self, batch: Batch, blocks: list[Block], crossings: dict[int, Crossing]) -> Sample:
        nodes, first_places = blocks[0].nodes, None
        if self._part.card.settings.type == "lightgcn":  # it adds a node's first row after every layer
            lists = [nodes, *(block.nodes[: block.num_dst] for block in blocks)]
            nodes, places = self._sampler.distinct(np.concatenate(lists))
            first_places = np.split(places, np.cumsum([len(each) for each in lists[:-1]]))[1:]
        remote = remote_places(self._part, nodes)
        return Sample(batch, blocks, nodes, None, remote, crossings=crossings, first_places=first_places)
