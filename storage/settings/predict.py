"""The `predict` section of a job file."""

from dataclasses import dataclass
from typing import Literal

from halograph.storage.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class PredictSettings:
    embeddings: bool = setting(False, doc="Add an `embedding` column: each node's input to the last layer.")
    path: str | None = setting(
        None,
        doc="Also publish the predictions to this file or URL: Parquet, unless it ends in `.csv`, `.tsv`, `.jsonl` or "
        "`.feather`.",
        path=True,
    )
    threshold: Literal["f1", "balanced_accuracy"] | float | None = setting(
        None,
        doc="For two classes: the probability from which the rarer one is predicted, or the validation score by which "
        "to choose it. It is stored with the model. Default: the likelier class is predicted.",
        added=True,
    )
