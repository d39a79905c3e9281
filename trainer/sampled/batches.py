"""What each step of sampled training consists of, as a function of the step's number."""

from functools import partial

from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.features import remote_places
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples import examples_in
from halograph.trainer.sampled.cache.embeddings import Ages
from halograph.trainer.sampled.delays import delayed_blocks
from halograph.trainer.sampled.prefetch import Sample
from halograph.trainer.streams import stream


class Batches:
    """Each step's examples, with the blocks around their seeds. Each seed goes to its owner."""

    def __init__(self, part: Part, train: TrainSettings, layers: int, ages: Ages | None = None) -> None:
        self._part, self._ages = part, ages
        self._seed, self._fanouts = train.seed, train.fanouts_for(layers)
        times = part.stored.schema and part.stored.schema.times
        self._delay = train.delay * times.unit if times else 0.0
        self._sampler = part.new_sampler()  # not the part's own, which validation uses meanwhile
        self._schedule = examples_in(part.stored).schedule(part, train, whole=False)
        self.steps_per_epoch = self._schedule.steps_per_epoch

    def sample(self, step: int) -> Sample:
        batch, reuse = self._schedule.batch(step), None
        sampler = self._sampler.hiding(batch.hidden)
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
