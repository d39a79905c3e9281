"""Rows that name a node that is unknown, or none."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names

_EXAMPLES = 5


@dataclass
class Dropped:
    """What one worker has read of a table of pairs, and left out."""

    rows: int = 0
    dangling: int = 0
    without_id: int = 0
    examples: list[str] = field(default_factory=list)  # unknown ids
    files: list[str] = field(default_factory=list)

    def kept(self, ids: Sequence[pa.Array], nodes: Sequence[NDArray[np.int32]], file: str) -> NDArray[np.bool_]:
        """Count a batch, given its columns of ids and their nodes, and mark the rows whose nodes are all known."""
        kept: NDArray[np.bool_] = np.logical_and.reduce([column >= 0 for column in nodes])
        self.rows += len(kept)
        if kept.all():
            return kept
        nulls = np.logical_or.reduce([column.is_null().to_numpy(zero_copy_only=False) for column in ids])
        self.without_id += int(nulls.sum())
        self.dangling += int((~kept & ~nulls).sum())
        for written, found in zip(ids, nodes, strict=True):
            unknown = written.filter((found < 0) & ~nulls).unique().cast(pa.large_string()).sort()[:_EXAMPLES]
            self.examples = sorted({*self.examples, *unknown.to_pylist()})[:_EXAMPLES]
        if file not in self.files:
            self.files.append(file)
        return kept


def dropped_in_all(shares: Sequence[Dropped], rule: str, ids: pa.Array, noun: str = "edges") -> dict[str, Any]:
    """Entries for the report, unless `rule`, which is `data.dangling`, forbids dropping rows or none is left."""
    rows, dangling, without_id = (sum(getattr(s, key) for s in shares) for key in ("rows", "dangling", "without_id"))
    examples = sorted({example for share in shares for example in share.examples})[:_EXAMPLES]
    if not (dangling or without_id) or (rule == "drop" and dangling + without_id < rows):
        return {"rows": rows, "dangling": dangling, "dangling_examples": examples, "without_id": without_id}
    files = list(dict.fromkeys(name for share in shares for name in share.files))
    where = files[0] + (f" and {len(files) - 1:,} more files" if len(files) > 1 else "")
    faults = []
    if dangling:
        faults.append(f"{dangling:,} with an id that is not among the nodes, such as {names.listing(examples)}")
    if without_id:
        faults.append(f"{without_id:,} with a null or empty id")
    if dangling + without_id == rows:
        advice = f"That leaves none. Node ids look like {names.listing(ids[:3].to_pylist())}; check the id columns."
    else:
        advice = "Correct the data, or set data.dangling to drop."
    raise InputError(f"{where}: of {rows:,} {noun}, there are {' and '.join(faults)}. {advice}")
