"""The other columnar formats that pyarrow reads: Arrow's own, which is also called Feather, and ORC."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.tasks.ingest.readers.file_part import BATCH_VALUES, FilePart, RangeIndex
from halograph.tasks.ingest.readers.files import InputFile, open_seekable, reading


@dataclass(frozen=True, kw_only=True)
class ArrowPart(FilePart):
    kind: str

    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        step = max(BATCH_VALUES * self.rows // max(self.size // 8, 1), 1)
        with _open(self.file, self.kind) as (_, batches):
            for batch in batches:
                for start in range(0, len(batch), step):
                    rows = batch.select(positions).slice(start, step)
                    rows.validate(full=True)  # the reader trusts offsets and text
                    yield pa.Table.from_batches([rows])


@contextmanager
def _open(file: InputFile, kind: str) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with reading(file.name), open_seekable(file) as source:
        is_stream = source.read(4) == b"\xff\xff\xff\xff"
        source.seek(0)
        if kind == "feather 1":  # never compressed, so it takes no more memory than its size
            from pyarrow import feather

            with warnings.catch_warnings(action="ignore"):  # the format is deprecated
                table = feather.read_table(source)
            yield table.schema, iter(table.to_batches())
        elif is_stream:
            stream = pa.ipc.open_stream(source)
            yield stream.schema, iter(stream)
        else:
            reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def open_arrow(file: InputFile, key: str, kind: str, expected: frozenset[str]) -> list[FilePart]:
    """No footer gives the number of rows, so they are counted."""
    with _open(file, kind) as (schema, batches):
        sizes = [(len(batch), max(batch.nbytes, 8 * len(batch) * len(schema))) for batch in batches]
    rows, size = sum(rows for rows, _ in sizes), sum(size for _, size in sizes)
    columns, index = tuple(schema.names), RangeIndex.holding_ids(schema, rows, key, expected)
    return [ArrowPart(file=file, key=key, columns=columns, rows=rows, size=size, index=index, kind=kind)]


@dataclass(frozen=True, kw_only=True)
class OrcPart(FilePart):
    def read(self, positions: list[int]) -> Iterator[pa.Table]:
        step = max(BATCH_VALUES * self.rows // max(self.size // 8, 1), 1)
        with reading(self.file.name), open_seekable(self.file) as source:
            try:
                for batch in _orc_batches(source, [self.columns[at] for at in positions], step):
                    batch.validate(full=True)
                    yield pa.Table.from_batches([batch])
            except pa.ArrowInvalid as error:
                if "nanosecond" not in str(error):
                    raise
                raise InputError(
                    f"{self.file.name} has a timestamp such as 9999-12-31, and those in ORC can be read only from 1678 "
                    "to 2261. Export the column as dates or text, or in Parquet."
                ) from None


def _orc_batches(source: Any, columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Through a data set, as `ORCFile` reads no less than a stripe, which may unpack to gigabytes."""
    from pyarrow import dataset

    fragment = dataset.OrcFileFormat().make_fragment(source)
    yield from fragment.to_batches(columns=columns, batch_size=rows, batch_readahead=1, use_threads=False)


def open_orc(file: InputFile, key: str) -> list[FilePart]:
    from pyarrow import orc

    with reading(file.name), open_seekable(file) as source:
        reader = orc.ORCFile(source)
        columns, rows = tuple(reader.schema.names), reader.nrows
        varying = [field.name for field in reader.schema if not pa.types.is_primitive(field.type)]
        first = next(_orc_batches(source, varying, 64), None) if rows and varying else None
    row_bytes = 8 * len(columns) + (first.nbytes // len(first) if first else 0)
    return [OrcPart(file=file, key=key, columns=columns, rows=rows, size=rows * row_bytes)]
