"""What the ranks are asked to train and score, and their account of it. Both travel as JSON."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypedDict

from halograph.storage.graph import TEST, VAL
from halograph.storage.model import ModelCard
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.storage.settings.predict import PredictSettings


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """Score every node with the model in `model`, after training it if `train` is set."""

    graph: Path  # the ingest stage
    partition: Path  # the partition stage
    model: Path  # holds the card; training adds the weights
    scores: Path  # where each rank leaves its nodes' scores
    backend: str = "native"
    embeddings: bool = False
    top_k: int = PredictSettings.top_k
    search: str = PredictSettings.search
    only: tuple[int, ...] = ()  # links: the stored indices of the only sources that get new ones. Nothing is ranked
    train: TrainSettings | None = None
    cache: Path | None = None  # the cache stage
    routes: Routes | None = None  # None sends every row directly
    memory_bytes: tuple[int, ...] = ()  # by rank, what the plan took each to have; it sets the size of their chunks
    checkpoints: Path | None = None  # where rank 0 writes them
    resume: Path | None = None  # the checkpoint to continue from
    warm_start: Path | None = None  # a model whose weights training starts from
    champion: Path | None = None  # a model to score on the same validation nodes

    def card(self) -> ModelCard:
        return ModelCard.open(self.model)

    def to_json(self) -> dict[str, Any]:
        values = {name: str(value) if isinstance(value, Path) else value for name, value in vars(self).items()}
        return {**values, "train": self.train and vars(self.train), "routes": self.routes and self.routes.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        paths = {each.name for each in fields(cls) if each.type in (Path, Path | None)}
        values: dict[str, Any] = {name: Path(v) if name in paths and v else v for name, v in stored.items()}
        values["memory_bytes"] = tuple(stored.get("memory_bytes", ()))
        values["only"] = tuple(stored.get("only", ()))
        values["routes"] = stored.get("routes") and Routes.from_json(stored["routes"])
        return cls(**{**values, "train": stored.get("train") and TrainSettings(**stored["train"])})


Metrics = dict[str, float]
HELD_OUT = {"val": VAL, "test": TEST}
CONSTANT, TREES, TREES_WITH_NEIGHBOURS = "constant", "trees", "trees_with_neighbours"  # the baselines
POPULARITY, ADAMIC_ADAR = "popularity", "adamic_adar"  # those of links
REPEATS = "repeats"  # in time, in place of the second: whether the link has occurred before
ENDS = "ends"  # and one more for edges


class Curves(TypedDict):
    """How a model with two classes fares on the validation examples. All is about the first of `classes`."""

    classes: list[str]
    recall: list[float]  # rising
    precision: list[float]
    predicted_share: list[float]  # the mean probability, by bin of probabilities
    actual_share: list[float]
    confusion: list[list[int]]  # [label][prediction]


class Sameness(TypedDict):
    """That a model predicts nearly one value for all validation examples."""

    finding: str  # a clause, as in "it predicts 'ok' for 100% of ..."
    advice: str
    still_ranks: bool  # whether its probabilities tell the examples apart all the same


@dataclass(frozen=True, kw_only=True)
class Account:
    """What came of an assignment. Metrics are over all ranks' examples, and empty for a split that has none."""

    val: Metrics
    test: Metrics
    baselines: dict[str, dict[str, Metrics]] = field(default_factory=dict)  # by name, and then by split
    history: list[dict[str, Any]] = field(default_factory=list)  # a record for each epoch, as `history.json` has it
    best_epoch: int = 0  # counted from 0
    curves: Curves | None = None  # of a model that was just trained, as is `sameness`
    sameness: Sameness | None = None
    ranking: dict[str, Any] | None = None  # links: what the held-out ones were ranked against
    search: dict[str, Any] | None = None  # links: how the best new ones were found, and an index's measured recall
    champion_val: Metrics | None = None  # the champion on the same validation examples
    champion_error: str | None = None  # or why it could not be scored
