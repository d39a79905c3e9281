"""Parquet files, split by row groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile, open_raw, reading

_PART_VALUES = 8 << 20
_BATCH_VALUES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class ParquetPart(FilePart):
    row_groups: tuple[int, ...]

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        wanted = [self.columns[position] for position in positions]
        # A very wide table takes longer batches, as each column of a batch has a fixed cost.
        batch_rows = max(_BATCH_VALUES * self.rows // max(self.size // 8, 1), min(len(wanted), 256), 1)
        with _open(self.file) as file:
            for group in self.row_groups:
                for batch in file.iter_batches(batch_rows, [group], wanted, use_threads=False):
                    batch.validate(full=True)  # damaged text is not UTF-8, which the reader does not check
                    yield pa.Table.from_batches([batch]).select(wanted)


@contextmanager
def _open(file: InputFile) -> Iterator[pq.ParquetFile]:
    with reading(file.name), pa.OSFile(file.path) if file.is_local else open_raw(file) as stream:
        yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def open_parquet(file: InputFile, key: str) -> list[FilePart]:
    with _open(file) as parquet:
        metadata, columns = parquet.metadata, tuple(parquet.schema_arrow.names)
    parts: list[FilePart] = []
    groups: list[int] = []
    rows = values = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        groups.append(index)
        rows += group.num_rows
        values += sum(group.column(column).num_values for column in range(group.num_columns))
        if values >= _PART_VALUES or index == metadata.num_row_groups - 1:
            parts.append(
                ParquetPart(file=file, key=key, columns=columns, rows=rows, size=8 * values, row_groups=tuple(groups))
            )
            groups, rows, values = [], 0, 0
    return parts or [ParquetPart(file=file, key=key, columns=columns, rows=0, size=0, row_groups=())]
