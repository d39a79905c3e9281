"""Parquet files, split by row groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.tasks.ingest.readers.file_part import BATCH_VALUES, FilePart, RangeIndex
from halograph.tasks.ingest.readers.files import InputFile, open_bytes, open_seekable, reading
from halograph.tasks.ingest.values import is_text

_PART_VALUES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class ParquetPart(FilePart):
    row_groups: tuple[int, ...] = ()
    repetitive: frozenset[str] = frozenset()  # text columns that are read as dictionaries, to bound their size

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        wanted = [self.columns[position] for position in positions]
        # A very wide table takes longer batches, as each column of a batch has a fixed cost.
        batch_rows = max(BATCH_VALUES * self.rows // max(self.size // 8, 1), min(len(wanted), 256), 1)
        with _open(self.file, sorted(self.repetitive)) as file:
            for group in self.row_groups:
                for batch in file.iter_batches(batch_rows, [group], wanted, use_threads=False):
                    batch.validate(full=True)  # damaged text is not UTF-8, which the reader does not check
                    yield pa.Table.from_batches([batch]).select(wanted)


@contextmanager
def _open(file: InputFile, dictionaries: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
    with reading(file.name), open_seekable(file) as stream:
        yield pq.ParquetFile(
            stream,
            read_dictionary=list(dictionaries),
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Spark's timestamps, which wrap around after 2262 as nanoseconds
        )


def has_range_index(file: InputFile) -> bool:
    with open_bytes(file) as (stream, raw):
        if stream is not raw:
            return True  # or it may have: unpacking it to see would cost as much as reading it again
    with _open(file) as parquet:
        return RangeIndex.of(parquet.schema_arrow) is not None


def open_parquet(file: InputFile, key: str, expected: frozenset[str] = frozenset()) -> list[FilePart]:
    with _open(file) as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow
    index = RangeIndex.holding_ids(schema, metadata.num_rows, key, expected)
    texts = {field.name for field in schema if is_text(field.type)}
    empty = ParquetPart(file=file, key=key, columns=tuple(schema.names), rows=0, size=0, index=index)
    parts: list[FilePart] = []
    part = empty
    for number in range(metadata.num_row_groups):
        part = _with_group(part, number, metadata.row_group(number), texts)
        if part.size >= 8 * _PART_VALUES or number == metadata.num_row_groups - 1:
            parts.append(part)
            following = part.index and replace(part.index, values=part.index.values[part.rows :])
            part = replace(empty, index=following)
    return parts or [empty]


def _with_group(part: ParquetPart, number: int, group: pq.RowGroupMetaData, texts: set[str]) -> ParquetPart:
    chunks = [group.column(at) for at in range(group.num_columns)]
    size = sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
    repetitive = {chunk.path_in_schema for chunk in chunks if _is_repetitive(chunk)} & texts
    return replace(
        part,
        row_groups=(*part.row_groups, number),
        rows=part.rows + group.num_rows,
        size=part.size + size,
        repetitive=part.repetitive | repetitive,
    )


def _is_repetitive(chunk: pq.ColumnChunkMetaData) -> bool:
    """Written out, a text takes four bytes for its length alone."""
    return bool(chunk.has_dictionary_page and chunk.total_uncompressed_size < 4 * chunk.num_values)
