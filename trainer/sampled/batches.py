"""What each step of sampled training consists of, as a function of the step's number."""

import numpy as np

from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples import EXAMPLES
from halograph.trainer.sampled.cache.embeddings import Ages
from halograph.trainer.sampled.prefetch import Sample
from halograph.trainer.sampled.sampler import Sampler
from halograph.trainer.streams import stream


class Batches:
    """Each step's examples, with the blocks around their seeds. Each seed goes to its owner."""

    def __init__(self, part: Part, train: TrainSettings, layers: int, ages: Ages | None = None) -> None:
        self._part, self._ages = part, ages
        self._seed, self._fanouts = train.seed, train.fanouts_for(layers)
        self._sampler = Sampler(part.topology, part.keys)  # not the part's, which validation uses meanwhile
        self._schedule = EXAMPLES[part.objective.unit].schedule(part, train, whole=False)
        self.steps_per_epoch = self._schedule.steps_per_epoch

    def sample(self, step: int) -> Sample:
        batch, reuse = self._schedule.batch(step), None
        sampler = self._sampler.hiding(batch.hidden)
        if self._ages is None:
            blocks = sampler.blocks(batch.seeds, self._fanouts, self._seed, step)
        else:
            blocks = sampler.blocks(batch.seeds, self._fanouts[:-1], self._seed, step)
            reuse = self._ages.divide(blocks[0].nodes, step)
            last_hop = stream(self._seed, "sample", step, len(blocks))
            blocks.insert(0, sampler.block(blocks[0].nodes[reuse.computed], self._fanouts[-1], last_hop))
        # Without features there is nothing to fetch: learned vectors take a way of their own.
        remote = np.flatnonzero(~self._part.owns(blocks[0].nodes) & self._part.card.inputs.features)
        return Sample(batch, blocks, remote[np.argsort(blocks[0].nodes[remote])], reuse)
