"""Edge lists as networkx writes them by default: `a b {'weight': 2, 'kind': 'x'}`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile
from halograph.tasks.ingest.readers.lines import text_blocks, text_head
from halograph.tasks.ingest.values import first_where

_LINE = r"^(?P<src>\S+) (?P<dst>\S+) \{(?:(?:.*, )?'weight': (?:np\.\w+\()?(?P<weight>[^,)}]*))?.*\}$"


@dataclass(frozen=True, kw_only=True)
class AttributeEdgesPart(FilePart):
    """networkx's own reader holds the whole graph, and fails on the NumPy numbers that its writer prints."""

    typed: ClassVar[bool] = False

    encoding: str | None

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        for block in text_blocks(self.file, self.encoding, self.key):
            lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([block], pa.string()), "\n").flatten())
            lines = lines.filter(pc.not_equal(lines, ""))
            fields = pc.extract_regex(lines, _LINE)
            if fields.null_count:
                raise InputError(
                    f"{self.file.name} is an edge list of networkx, but {first_where(lines, fields.is_null())[:80]!r} "
                    "is not two ids without blanks and their attributes. Export it again, as CSV or GraphML."
                )
            src, dst, weight = fields.flatten()
            weight = pc.if_else(pc.equal(weight, ""), "1", weight)
            yield pa.table([src, dst, weight], list(self.columns)).select(positions)


def open_attribute_edges(file: InputFile, key: str, encoding: str | None) -> list[FilePart]:
    head, scale = text_head(file, encoding, key)
    rows, size, columns = int(head.count("\n") * scale), int(len(head) * scale), ("src", "dst", "weight")
    return [
        AttributeEdgesPart(file=file, key=key, columns=columns, rows=rows, size=size, decimal=".", encoding=encoding)
    ]
