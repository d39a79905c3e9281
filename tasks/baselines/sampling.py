"""Draws that depend on nodes' keys alone, and so on no seed, file order or cluster."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.storage.keys import GOLDEN, mix

Nodes = NDArray[np.int64]  # indices
Keys = NDArray[np.int64]

RELATED_WIDTH = 300  # the most aggregates of related rows in a typed graph


@dataclass(frozen=True)
class Limits:
    """How much of the data the trees learn from: all that they take from a job."""

    rows: int  # training examples
    text_width: int  # terms of each text column, as for the model


def draw(keys: Keys) -> NDArray[np.uint64]:
    """Hashed twice, so that it is unrelated to the hash that decided a node's split."""
    return mix(mix(keys.view(np.uint64) + GOLDEN))


def sample(nodes: Nodes, keys: Keys, most: int) -> Nodes:
    """Up to `most` of `nodes` in the order of their draws, so that the first few of a sample are one too."""
    return nodes[np.argsort(draw(keys[nodes]))[:most]]


def edge_draws(source_keys: Keys, target_keys: Keys) -> NDArray[np.float64]:
    """Uniform between 0 and 1."""
    return mix(draw(source_keys) ^ target_keys.view(np.uint64)) / 2.0**64
