"""What the ranks are asked to do. It reaches them as JSON, so that `torchrun` can start them too."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from halograph.storage.model import ModelCard
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """Score every node with the model in `model`, after training it if `train` is set."""

    graph: Path  # the ingest stage
    partition: Path  # the partition stage
    model: Path  # holds the card; training adds the weights
    scores: Path  # where each rank leaves its nodes' scores
    backend: str = "native"
    embeddings: bool = False
    train: TrainSettings | None = None
    cache: Path | None = None  # the cache stage
    routes: Routes | None = None  # None sends every row directly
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
        paths = {field.name for field in fields(cls) if field.type in (Path, Path | None)}
        values: dict[str, Any] = {name: Path(v) if name in paths and v else v for name, v in stored.items()}
        values["routes"] = stored.get("routes") and Routes.from_json(stored["routes"])
        return cls(**{**values, "train": stored.get("train") and TrainSettings(**stored["train"])})
