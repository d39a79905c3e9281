"""`train.delay`: some training examples see the tables as they stood a while before their time.

A model that has only ever seen tables that are up to date takes a lack of recent rows for a fact about the node. Where
it is to score far past the tables' end, it must have met that in training.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from halograph.storage.schema import Moments
from halograph.trainer.sampled.sampler import Block
from halograph.trainer.streams import stream, uniform

UP_TO_DATE = 0.5  # the share of the examples that are not delayed


def delayed_blocks(
    blocks_at: Callable[[Moments], list[Block]], moments: Moments, most: float, seed: int, step: int
) -> list[Block]:
    """Sampled as of earlier moments, and then given their true ones back, from which ages are counted.

    Examples of one moment have one delay, so that they still share their neighbours.
    """
    times, places = np.unique(moments, return_inverse=True)
    draws = uniform(times.view(np.int64), stream(seed, "delay", step))
    earlier = times - most * np.maximum(draws - UP_TO_DATE, 0) / (1 - UP_TO_DATE)
    order = np.argsort(earlier)

    def restored(block: Block) -> Block:
        assert block.moments is not None
        return replace(block, moments=times[order][np.searchsorted(earlier[order], block.moments)])

    return [restored(block) for block in blocks_at(earlier[places])]
