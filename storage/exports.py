"""Copies a Parquet file of predictions in the format that a file's name promises, a batch of rows at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from halograph.storage.errors import InputError

Exporter = Callable[[Path, Path], object]  # from the Parquet file, to the copy

BATCH_ROWS = 8192
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
# Names that promise a format which is not written. Any other unknown name gets Parquet.
_NOT_WRITTEN = {"json", "txt", "xls", "xlsx", "orc", "avro", "npy", "npz", "pkl", "h5", "db", "sqlite", "zip", "xz"}


def exporter_for(name: str) -> Exporter:
    _, *endings = name.lower().split(".")
    compression = _COMPRESSIONS[endings.pop()] if endings and endings[-1] in _COMPRESSIONS else None
    match endings[-1] if endings else "":
        case "csv" | "tsv" as ending:
            return partial(_to_delimited, "," if ending == "csv" else "\t", compression)
        case "jsonl" | "ndjson":
            return partial(_to_json_lines, compression)
        case "feather" | "arrow" if not compression:
            return _to_feather
        case ending if ending in _NOT_WRITTEN or ending in ("feather", "arrow"):
            raise InputError(
                f"predict.path ends in {name}, a format that Halograph does not write. "
                "End it in .parquet, .csv, .csv.gz, .tsv, .jsonl or .feather. For SQLite, start it with sqlite:///."
            )
    return shutil.copyfile


def with_tag(name: str, tag: str) -> str:
    """Another file's name in the same format: `scores.csv.gz` becomes `scores.TAG.csv.gz`."""
    parts = name.split(".")
    endings = 2 if parts[-1].lower() in _COMPRESSIONS else 1
    parts.insert(max(len(parts) - endings, 1), tag)
    return ".".join(parts)


def _batches(source: Path) -> Iterator[pa.RecordBatch]:
    """At least one, so that a file without rows still gets its header."""
    with pq.ParquetFile(source) as file:
        if not file.metadata.num_rows:
            yield pa.RecordBatch.from_pylist([], file.schema_arrow)
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _to_delimited(separator: str, compression: str | None, source: Path, copy: Path) -> None:
    with pa.output_stream(str(copy), compression) as stream:
        for number, batch in enumerate(_batches(source)):
            flat = pa.record_batch([as_cell(column) for column in batch.columns], names=batch.schema.names)
            options = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=separator)
            pyarrow.csv.write_csv(flat, stream, options)


def as_cell(column: pa.Array) -> pa.Array:
    """A list becomes JSON text, so that the columns are the same in every format."""
    if not pa.types.is_nested(column.type):
        return column
    if pa.types.is_floating(column.type.value_type):  # the bulk of the file, so not through Python
        numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", numbers, "]", "")
    return pa.array([None if values is None else _json(values) for values in column.to_pylist()], pa.string())


def _to_json_lines(compression: str | None, source: Path, copy: Path) -> None:
    with pa.output_stream(str(copy), compression) as stream:
        for batch in _batches(source):
            stream.write("".join(f"{_json(row)}\n" for row in batch.to_pylist()).encode())


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # `str` for times


def _to_feather(source: Path, copy: Path) -> None:
    with pa.ipc.new_file(str(copy), pq.read_schema(source)) as writer:
        for batch in _batches(source):
            writer.write_batch(batch)
