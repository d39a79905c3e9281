"""The columns that `predict.columns` adds to the predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, SPLITS, StoredGraph
from halograph.storage.model import Target
from halograph.storage.pairs import LINKS
from halograph.tasks.ingest.labels import user_labels


def check_columns(names: Sequence[str], graph: StoredGraph) -> None:
    if graph.unit == LINKS and (unfit := [name for name in names if name != "model_version"]):
        raise InputError(
            f"predict.columns has {unfit[0]}, but a predicted link has no label, split or class. "
            "Only model_version can be added."
        )


def link_constants(names: Sequence[str], version: int | None) -> dict[str, pa.Scalar]:
    """What these of `predict.columns` add to every predicted link."""
    return {name: pa.scalar(version, pa.int64()) for name in names if name == "model_version"}


class ExtraColumns:
    def __init__(self, names: Sequence[str], graph: StoredGraph, target: Target, version: int | None) -> None:
        """`target` and `version` are the model's. The labels and splits are today's."""
        self._names, self._classes, self._version = names, target.classes, version
        self._labels = user_labels(graph) if "label" in names and graph.num_labelled else None
        self._splits = graph.splits() if "split" in names else np.zeros(0, np.int8)

    def __call__(self, examples: NDArray[np.integer], predicted: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """For the rows of these examples, which the objective gave the columns `predicted`."""
        columns: dict[str, pa.Array] = {}
        for name in self._names:
            match name:
                case "label" if self._labels is None:  # of the type that they would have
                    columns[name] = pa.nulls(len(examples), predicted["prediction"].type)
                case "label" if self._labels is not None:
                    columns[name] = self._labels.take(examples)
                case "split":
                    words = {NO_SPLIT: None} | {split: word for word, split in SPLITS.items()}
                    columns[name] = pa.array([words[split] for split in sorted(words)]).take(self._splits[examples])
                case "class_scores":
                    for place, value in enumerate(self._classes):
                        columns[f"score_{_as_text(value)}"] = pc.list_element(predicted["probabilities"], place)
                case "model_version":
                    columns[name] = pa.repeat(pa.scalar(self._version, pa.int64()), len(examples))
        return columns


def _as_text(value: Any) -> str:
    """Classes that are floats are whole numbers, which became floats in a column with gaps."""
    return str(value).lower() if isinstance(value, bool) else str(int(value) if isinstance(value, float) else value)
