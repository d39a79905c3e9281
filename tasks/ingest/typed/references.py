"""Foreign keys: the node that each row refers to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.tasks.ingest.ids import GAPS, TEXT, IdIndex, as_whole_numbers, read_arrow
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes
from halograph.tasks.ingest.typed.tables import Reference

NULL, DANGLING = -1, -2
_EXAMPLES = 5


@dataclass(frozen=True)
class Referred:
    holder: TypeNodes
    reference: Reference
    nodes: NDArray[np.int32]  # for each of the holder's nodes: an index within the other type, NULL or DANGLING
    report: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.holder.name}.{self.reference.name}"

    @property
    def key(self) -> str:
        return f"{self.holder.key}.references.{self.reference.name}"


def follow_references(numbering: Numbering, dangling: str) -> list[Referred]:
    return [
        _follow(holder, reference, numbering.types[reference.to], dangling)
        for holder in numbering.types.values()
        for reference in (holder.source.references if holder.source else ())
    ]


def _follow(holder: TypeNodes, reference: Reference, other: TypeNodes, rule: str) -> Referred:
    index, by_chunk, unknown = IdIndex.open(other.scratch), [], set()
    for chunk in holder.chunks:
        ids = read_arrow(chunk.path.with_suffix(".references"), mapped=True)[reference.column]
        by_chunk.append(_find(ids, index))
        unknown |= set(ids.filter(by_chunk[-1] == DANGLING).unique().cast(TEXT).sort()[:_EXAMPLES].to_pylist())
    nodes = np.concatenate(by_chunk)[holder.order]
    null, dangling = (int(np.count_nonzero(nodes == mark)) for mark in (NULL, DANGLING))
    rows, examples = len(nodes) - null, sorted(unknown)[:_EXAMPLES]
    report = {"rows": rows, "null": null, "dangling": dangling, "dangling_examples": examples, "without_id": 0}
    referred = Referred(holder, reference, nodes, report)
    if dangling and (rule == "error" or dangling == rows):
        assert holder.source is not None
        advice = "Correct the data, or set data.dangling to drop."
        if dangling == rows:
            advice = f"Its ids look like {listing(other.nodes.ids[:3].to_pylist())}. Check {referred.key}."
        raise InputError(
            f"{holder.source.table.name}, column {reference.column!r}: {dangling:,} of {rows:,} references name no "
            f"{other.name}, such as {listing(examples)}. {advice}"
        )
    return referred


def _find(ids: pa.Array, index: IdIndex) -> NDArray[np.int32]:
    nodes = index.find(ids)
    lost = np.flatnonzero((nodes < 0) & ids.is_valid().to_numpy(zero_copy_only=False))
    nodes[lost] = DANGLING
    if len(lost) and ids.type == TEXT:  # a column with nulls is often written with `7.0` for 7, and words for null
        text = ids.take(lost)
        again = index.find(as_whole_numbers(text))
        is_gap = pc.is_in(text, pa.array(GAPS, TEXT)).to_numpy(zero_copy_only=False)
        nodes[lost] = np.where((again >= 0) | is_gap, again, DANGLING)
    return nodes
