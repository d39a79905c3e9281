"""A trained model on disk: plain weights, and a card with all else that scoring needs."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from halograph.storage.checksums import CHECKSUMS, record_checksums, verify_recorded
from halograph.storage.files import read_json, write_json
from halograph.storage.formats import check_format, format_version
from halograph.storage.model_types import ModelTypes
from halograph.storage.settings.job import ModelSettings
from halograph.storage.transform import FeatureTransform

CARD = "model.json"
WEIGHTS = "weights.safetensors"
KNOWN_LABELS = "known_labels.safetensors"  # the training nodes' keys and labels, if the model has label inputs


@dataclass(frozen=True)
class Target:
    """What a model predicts. The first two fields name its objective."""

    task: str
    label_kind: str
    classes: tuple[Any, ...]  # the user's label values, in the order of the outputs
    label_type: pa.DataType
    fitted: dict[str, Any]  # what the objective took from the training labels and the job, such as a scale


@dataclass(frozen=True)
class Inputs:
    """What a model takes beside its nodes' features, or in their place."""

    vector_width: int = 0  # of the vector that it learns for each node
    features: bool = True  # false where the nodes have none, and the vectors stand alone
    edge_width: int = 0  # of what each message carries of its edge; 0 where the layers cannot use that
    type_widths: tuple[int, ...] = ()  # in a typed graph: of each node type's coded features, which may be 0
    vector_types: tuple[bool, ...] = ()  # and whether its nodes get vectors
    message_types: int = 0  # how many the layers tell apart, with one for those not seen in training; or 0
    degrees: bool = False  # whether the layers take each node's number of neighbours of each message type
    timed: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()})  # type: ignore[arg-type]

    def width(self, features: int) -> int:
        """Of a node's row, given that of its coded features."""
        return features * self.features + self.vector_width


FEATURES_ALONE = Inputs()


@dataclass(frozen=True)
class ModelCard:
    settings: ModelSettings
    precision: str
    transform: FeatureTransform  # fitted on the training nodes, and never again
    target: Target
    weighted: bool  # whether it was trained with edge weights
    data: dict[str, Any]  # the job's `data` section, by which new tables are read the same way
    inputs: Inputs = FEATURES_ALONE
    edge_transform: FeatureTransform | None = None  # fitted on the training edges, if edges have features or relations
    types: ModelTypes | None = None  # of a typed graph, whose `transform` has no columns

    @property
    def node_transforms(self) -> tuple[FeatureTransform, ...]:
        """One for each of the graph's `node_tables`."""
        return tuple(self.types.nodes.values()) if self.types else (self.transform,)

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """Of the coded rows that the model takes from each of those tables. 0 where it takes none."""
        return self.inputs.type_widths or (self.transform.width * self.inputs.features,)

    @property
    def type_names(self) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Of the node types and of the message types, as the layers number them."""
        return (tuple(self.types.nodes), self.types.messages) if self.types else None

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": format_version("model"),
            "task": self.target.task,
            "model": asdict(self.settings),
            "precision": self.precision,
            "transform": self.transform.to_json(),
            "label_kind": self.target.label_kind,
            "classes": list(self.target.classes),
            "label_type": str(self.target.label_type),
            "fitted": self.target.fitted,
            "weighted": self.weighted,
            "data": self.data,
            "inputs": asdict(self.inputs),
            "edge_transform": self.edge_transform and self.edge_transform.to_json(),
            "types": self.types and self.types.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if stored["format_version"] == 1:
            stored = {**stored, "label_kind": "classes", "fitted": {}}
        label_type = pa.type_for_alias(stored["label_type"])
        return cls(
            ModelSettings(**stored["model"]),
            stored["precision"],
            FeatureTransform.from_json(stored["transform"]),
            Target(stored["task"], stored["label_kind"], tuple(stored["classes"]), label_type, stored["fitted"]),
            stored["weighted"],
            stored["data"],
            Inputs.from_json(stored.get("inputs", {})),
            FeatureTransform.from_json(stored["edge_transform"]) if stored.get("edge_transform") else None,
            ModelTypes.from_json(stored["types"]) if stored.get("types") else None,
        )

    def save(self, folder: Path) -> None:
        write_json(folder / CARD, self.to_json())

    @classmethod
    def open(cls, folder: Path) -> Self:
        stored = read_json(folder / CARD)
        check_format("model", stored, folder / CARD)
        return cls.from_json(stored)


def seal_package(root: Path) -> None:
    """Record the checksums of a packaged model's card, weights and code. MLflow's own files are its to change."""
    files = [path for part in ("data", "code") for path in (root / part).rglob("*") if path.is_file()]
    record_checksums(root, (path for path in files if "__pycache__" not in path.parts))


def verify_package(root: Path) -> None:
    """Raise `Damaged` unless a packaged model is as it was sealed. Those of the first release have no checksums."""
    if (root / CHECKSUMS).exists():
        verify_recorded(root)
