"""What each step of sampled training consists of, as a function of the step's number."""

import math

import numpy as np
from numpy.typing import NDArray

from halograph.storage.graph import TRAIN
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.sampled.cache.embeddings import Ages
from halograph.trainer.sampled.prefetch import Sample
from halograph.trainer.sampled.sampler import Sampler
from halograph.trainer.streams import shuffled, stream


class Batches:
    """Mini-batches from one shuffle of all training nodes. Each seed goes to its owner."""

    def __init__(self, part: Part, train: TrainSettings, layers: int, ages: Ages | None = None) -> None:
        self._part, self._ages = part, ages
        self._seed, self._fanouts = train.seed, train.fanouts_for(layers)
        self._sampler = Sampler(part.topology, part.keys)  # not the part's, which validation uses meanwhile
        self._training = part.seeds[TRAIN]
        self.steps_per_epoch = math.ceil(len(self._training) / train.batch_size)
        self._epoch, self._batches = -1, list[NDArray[np.int32]]()

    def sample(self, step: int) -> Sample:
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            # Every training node once, in batches of even size: a last batch of one seed would make a wild step.
            order = shuffled(self._part.keys[self._training], stream(self._seed, "shuffle", epoch))
            self._epoch, self._batches = epoch, np.array_split(self._training[order], self.steps_per_epoch)
        batch = self._batches[number]
        seeds, reuse = batch[self._part.owns(batch)], None
        if self._ages is None:
            blocks = self._sampler.blocks(seeds, self._fanouts, self._seed, step)
        else:
            blocks = self._sampler.blocks(seeds, self._fanouts[:-1], self._seed, step)
            reuse = self._ages.divide(blocks[0].nodes, step)
            last_hop = stream(self._seed, "sample", step, len(blocks))
            blocks.insert(0, self._sampler.block(blocks[0].nodes[reuse.computed], self._fanouts[-1], last_hop))
        remote = np.flatnonzero(~self._part.owns(blocks[0].nodes))
        return Sample(batch, seeds, blocks, remote[np.argsort(blocks[0].nodes[remote])], reuse)
