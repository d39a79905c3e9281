"""A trained model on disk: plain weights, and a card with all else that scoring needs."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from halograph.storage.files import read_json, write_json
from halograph.storage.settings.job import ModelSettings
from halograph.storage.stages import FORMAT_VERSION, check_format
from halograph.storage.transform import FeatureTransform

CARD = "model.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class ModelCard:
    settings: ModelSettings
    precision: str
    transform: FeatureTransform  # fitted on the training nodes, and never again
    classes: tuple[Any, ...]  # the user's label values, in the order of the logits
    label_type: pa.DataType
    weighted: bool  # whether it was trained with edge weights
    data: dict[str, Any]  # the job's `data` section, by which new tables are read the same way

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "task": "node_classification",
            "model": asdict(self.settings),
            "precision": self.precision,
            "transform": self.transform.to_json(),
            "classes": list(self.classes),
            "label_type": str(self.label_type),
            "weighted": self.weighted,
            "data": self.data,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            ModelSettings(**stored["model"]),
            stored["precision"],
            FeatureTransform.from_json(stored["transform"]),
            tuple(stored["classes"]),
            pa.type_for_alias(stored["label_type"]),
            stored["weighted"],
            stored["data"],
        )

    def save(self, folder: Path) -> None:
        write_json(folder / CARD, self.to_json())

    @classmethod
    def open(cls, folder: Path) -> Self:
        stored = read_json(folder / CARD)
        check_format(stored, folder / CARD)
        return cls.from_json(stored)
