"""The tables that a team would export each night: a small graph that grows, and whose features drift."""

from pathlib import Path

import numpy as np
import pandas as pd

CLASSES = np.array(["ant", "bee", "cat"])
FIRST_NODES, NEW_NODES, DEGREE, WIDTH = 2000, 10, 5, 8
UNSEEN_DAY = 10_000  # of a graph that no model trains on


def tables(day: int) -> dict[str, pd.DataFrame]:
    """A node keeps its class and split for good, so no champion has trained on a later night's validation nodes."""
    count = FIRST_NODES + NEW_NODES * (day % UNSEEN_DAY)
    random, node = np.random.default_rng(day), np.arange(count)
    label = node % len(CLASSES)
    src = random.integers(count, size=count * DEGREE)
    alike = random.integers(count // len(CLASSES), size=len(src)) * len(CLASSES) + label[src]
    dst = np.where(random.random(len(src)) < 0.5, alike, random.integers(count, size=len(src)))
    features = random.normal(size=(count, WIDTH)) + np.eye(WIDTH)[label]
    split = np.array(["train", "train", "train", "val", "test"])[node % 5]
    columns = {f"x{index}": values for index, values in enumerate(features.T)}
    return {
        "edges": pd.DataFrame({"src": src, "dst": dst}),
        "nodes": pd.DataFrame({"id": node, **columns, "label": CLASSES[label], "split": split}),
    }


def write(export: dict[str, pd.DataFrame], folder: Path) -> None:
    for name, table in export.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)
