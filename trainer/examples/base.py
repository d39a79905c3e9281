"""What the loop and the modes ask of a task's examples, on one rank."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.assignment import Account, Assignment, Metrics
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.features import FeatureTable
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.model.model import Model
from halograph.trainer.sampled.hidden_edges import HiddenEdges


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's examples. Each unit adds what its loss needs."""

    examples: NDArray[np.integer]  # those of all ranks: nodes, or places among the graph's pairs
    seeds: NDArray[np.int32]  # the nodes that this rank owns and is to embed
    hidden: HiddenEdges | None  # edges that carry no message in this step
    # Where examples have times: the moment that each seed is seen from. A seed may then be any rank's node.
    moments: NDArray[np.float64] | None = field(default=None, kw_only=True)
    # Of a mini-batch without times: the seeds of all ranks, each rank's in its own order.
    all_seeds: NDArray[np.int32] | None = field(default=None, kw_only=True)


class Schedule(Protocol):
    """Batches as a function of the step's number. It needs no model and no collective, so it can run ahead."""

    steps_per_epoch: int

    def batch(self, step: int) -> Batch: ...


class Embeddings(Protocol):
    """Exact embeddings under the model's present weights. They have yet to go through `Model.outputs`."""

    features: FeatureTable

    def embed(self, targets: NDArray[np.int32]) -> Iterator[Tensor]:
        """Of owned nodes, from all neighbours and without dropout, in chunks. A collective to the last."""

    def embed_all(self) -> tuple[Iterator[Tensor], RowTable]:
        """The same for all owned nodes, and their inputs to the last layer."""


class Examples(ABC):
    """There is a subclass for each unit. All its methods but `schedule` are collectives."""

    def __init__(self, model: Model, part: Part) -> None:
        self.model, self.part = model, part

    @classmethod
    @abstractmethod
    def schedule(cls, part: Part, train: TrainSettings, whole: bool) -> Schedule:
        """With `whole`, for steps that each take the whole graph."""

    @abstractmethod
    def loss(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, float]:
        """This rank's share of the batch's mean loss, and the batch's weight in the epoch. `embeddings` are its seeds'.

        The loss must depend on `embeddings` even where there are none, so that every rank runs the same backward pass.
        """

    @abstractmethod
    def validate(self, source: Embeddings, *, quick: bool = False) -> Metrics:
        """Empty without validation examples. After an epoch it is `quick`, and may take a fixed sample of them."""

    @abstractmethod
    def baselines(self, splits: Mapping[str, int]) -> dict[str, dict[str, Metrics]]:
        """The simple rules' metrics on the model's own examples, by name and then by the title of each of `splits`."""

    @abstractmethod
    def score(self, assignment: Assignment, source: Embeddings) -> Account:
        """Leave this rank's share of the predictions in `assignment.scores`, and return the held-out metrics."""
