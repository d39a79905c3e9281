"""`predict --ids` and `explain`. They publish nothing, and leave no record in Prefect or MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.flows.run.local_scoring import Scoring, open_scoring
from halograph.flows.run.request import Request
from halograph.storage.errors import InputError
from halograph.storage.files import replacing
from halograph.tasks.few_nodes.explanation import Explanation

# In a run's folder. The first is named apart from a flow's predictions, which have every node.
ROWS = "predictions-of-ids.parquet"
PICTURE = "explanation.png"
PICTURE_ENDINGS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Predicted:
    scoring: Scoring
    rows: pa.Table
    path: Path

    def to_json(self) -> dict[str, Any]:
        """What JSON has no type for, such as a time, is given as text."""
        rows = [{name: _plain(value) for name, value in row.items()} for row in self.rows.to_pylist()]
        return {"rows": rows, "classes": self.classes, "predictions": str(self.path), **self.scoring.to_json()}

    @property
    def classes(self) -> list[Any]:
        """In the order of the probabilities."""
        return list(self.scoring.card.target.classes)


@dataclass(frozen=True)
class Explained:
    scoring: Scoring
    explanation: Explanation
    picture: Path

    def to_json(self) -> dict[str, Any]:
        return {**self.explanation.to_json(), "picture": str(self.picture), **self.scoring.to_json()}


def predict_ids(request: Request, reference: str, ids: Sequence[str]) -> Predicted:
    with open_scoring(request, reference) as scoring:
        from halograph.tasks.few_nodes.predict import predict_rows  # now that torch is there

        rows = predict_rows(scoring.job, scoring.graph, scoring.folder, scoring.model.version, ids)
    path = scoring.workspace.new_run() / ROWS
    with replacing(path) as scratch:
        pq.write_table(rows, scratch)
    return Predicted(scoring, rows, path)


def explain_id(
    request: Request, reference: str, node_id: str, class_name: str | None, top: int, picture: Path | None
) -> Explained:
    if picture and (picture.suffix.lower() not in PICTURE_ENDINGS or picture.is_dir()):
        raise InputError(f"--output is {picture}, but must name a file that ends in {' or '.join(PICTURE_ENDINGS)}.")
    with open_scoring(request, reference) as scoring:
        from halograph.flows.reports.explanation_picture import save_picture
        from halograph.tasks.few_nodes.explain import explain

        has_as_of = scoring.job.predict.as_of is not None
        explanation = explain(scoring.graph, scoring.folder, node_id, class_name, top, has_as_of)
    path = picture.absolute() if picture else scoring.workspace.new_run() / PICTURE
    try:
        save_picture(explanation, path)
    except OSError as error:
        raise InputError(f"Cannot write the picture {path}: {error.strerror}. Give another --output.") from error
    return Explained(scoring, explanation, path)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | list):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
