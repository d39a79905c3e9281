"""A few rows of predictions on a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from halograph.flows.reports.explanation import value_text
from halograph.flows.reports.terminal import print_table
from halograph.storage.quoting import for_line

SHOWN = 4  # of a row's probabilities, and of its embedding's numbers. The file and the JSON have them all


def print_rows(rows: pa.Table, classes: Sequence[Any], model: str, path: Path) -> None:
    def cell(column: str, value: Any) -> str:
        if column not in ("probabilities", "embedding"):
            return value_text(value)
        if column == "probabilities":
            likeliest = sorted(zip(classes, value, strict=False), key=lambda pair: -pair[1])
            texts = [f"{name} {probability:.4f}" for name, probability in likeliest[:SHOWN]]
        else:
            texts = [f"{number:.3g}" for number in value[:SHOWN]]
        return ", ".join(texts + ["..."] * (len(value) > SHOWN))

    print_table(rows.column_names, [[cell(*item) for item in row.items()] for row in rows.to_pylist()])
    print(f"\n{'Model':<12} {for_line(model)}\n{'Predictions':<12} {for_line(str(path))}")
