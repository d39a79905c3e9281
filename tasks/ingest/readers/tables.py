"""From files to a table, whatever their format. The content says which format it is; the name never does."""

import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.settings.data import TableSettings
from halograph.storage.stages import StageStore
from halograph.storage.text import detect_encoding
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers import arrays, dgl_graphs, ogb
from halograph.tasks.ingest.readers.delimited import DelimitedPart, open_delimited
from halograph.tasks.ingest.readers.dialect import Dialect
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile, list_files, open_bytes, plain_copy
from halograph.tasks.ingest.readers.json_lines import open_json_lines
from halograph.tasks.ingest.readers.parquet import open_parquet
from halograph.tasks.ingest.work import run_all

EDGES, NODES, TARGET = "data.edges", "data.nodes", "target"
_SHARE_BYTES = 64 << 20
_MAGIC = {b"PAR1": "parquet", b"PK\x03\x04": "npz", b"\x93NUMPY": "npy", dgl_graphs.MAGIC: "dgl"}
_UNREAD = {
    rb"\x80[\x02-\x05]": "a pickle, which could run code when loaded",
    rb"ARROW1|FEA1": "an Arrow or Feather file",
    rb"Obj\x01": "an Avro file",
    rb"SQLite format": "a SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"(?s).{257}ustar": "a tar archive",
    rb"(?i)\s*<(\?xml|!doctype|html|graphml|gexf)": "XML or HTML",
    rb"version https://git-lfs": "a Git LFS pointer, not the data",
}
# Formats that hold a whole graph. Each is first rewritten as Parquet tables.
_UNPACKERS = {
    "npz": arrays.unpack_npz,
    "npy": arrays.unpack_npy,
    "mtx": arrays.unpack_matrix_market,
    "dgl": dgl_graphs.unpack_file,
}


@dataclass(frozen=True)
class Table:
    name: str
    key: str
    columns: tuple[str, ...]
    named: bool  # false for text without a header
    parts: tuple[FilePart, ...]
    directed: bool = False  # true where the format itself says which way each edge goes

    @property
    def rows(self) -> int:
        """An estimate, for text."""
        return sum(part.rows for part in self.parts)

    @property
    def titles(self) -> list[str]:
        return sorted({line for part in self.parts if isinstance(part, DelimitedPart) for line in part.dialect.titles})

    def shares(self) -> Iterator[list[FilePart]]:
        """The parts in groups of about equal work, so that a thousand small files are not a thousand tasks."""
        share: list[FilePart] = []
        for part in self.parts:
            share.append(part)
            if sum(member.size for member in share) >= _SHARE_BYTES or len(share) == 100:
                yield share
                share = []
        if share:
            yield share

    def sample(self, columns: Sequence[str], rows: int = 2000) -> dict[str, pa.Array]:
        """The first rows of the largest part."""
        batch = next(max(self.parts, key=lambda part: part.rows).batches(columns), None)
        return {name: batch[name].slice(0, rows) if batch else pa.nulls(0) for name in columns}


def find_files(path: str, key: str, store: StageStore) -> list[InputFile]:
    if path.startswith(dgl_graphs.SCHEME):
        return dgl_graphs.data_set_files(path, key, store)
    return list_files(path, key)


def open_tables(
    files: list[InputFile], key: str, settings: TableSettings, expected: frozenset[str], scratch: Path, pool: Executor
) -> dict[str, Table]:
    """The table under `key`, and the node table too where an edge file holds one. `expected` names its columns."""
    kind = "ogb" if files[0].ogb_name else _format_of(files[0], settings.encoding)
    if kind != "ogb" and kind not in _UNPACKERS:
        return {key: _open_table(files, key, settings, expected, scratch, pool)}
    if kind != "ogb" and len(files) > 1:
        raise InputError(f"{settings.path} has {len(files)} files, but {files[0].name} is a whole graph. Name one.")
    folder = scratch / uuid.uuid4().hex
    folder.mkdir()
    if kind == "ogb":
        run_all(pool, ogb.unpack, [(files, folder)])
    else:
        run_all(pool, _UNPACKERS[kind], [(files[0], folder, key == NODES)])
    tables = {}
    for role, path in ((EDGES, folder / arrays.EDGES_FILE), (NODES, folder / arrays.NODES_FILE)):
        if path.exists():
            parts = open_parquet(InputFile(str(path), settings.path, path.stat().st_size), role)
            tables[role] = Table(settings.path, role, parts[0].columns, True, tuple(parts))
    if key not in tables:
        raise InputError(f"{settings.path} holds no {key.removeprefix('data.')}. Correct {key}.path.")
    return tables


def _open_table(
    files: list[InputFile], key: str, settings: TableSettings, expected: frozenset[str], scratch: Path, pool: Executor
) -> Table:
    parts: list[FilePart] = []
    waiting = list(files)
    while waiting and not parts:
        parts = _open_file(waiting.pop(0), key, settings, expected, scratch, None)
    if not parts:
        advice = f"Lower {key}.skip_rows." if settings.skip_rows else "Export it again."
        raise InputError(f"{settings.path} has no rows and no header. {advice}")
    first = parts[0].dialect if isinstance(parts[0], DelimitedPart) else None
    for more in run_all(pool, _open_file, [(file, key, settings, expected, scratch, first) for file in waiting]):
        parts += more
    filled = [part for part in parts if part.rows] or parts[:1]
    columns = list(filled[0].all_columns)
    for part in filled:
        if part.all_columns != filled[0].all_columns:
            columns += [name for name in part.all_columns if not names.matches(columns, name)]
    return Table(settings.path, key, tuple(columns), first is None or first.named, tuple(filled))


def _open_file(
    file: InputFile, key: str, settings: TableSettings, expected: frozenset[str], scratch: Path, first: Dialect | None
) -> list[FilePart]:
    kind = _format_of(file, settings.encoding)
    if kind == "parquet":
        with open_bytes(file) as (stream, raw):
            compressed = stream is not raw
        if compressed:
            file = replace(file, path=str(plain_copy(file, scratch / uuid.uuid4().hex)))
        return open_parquet(file, key)
    if kind == "json":
        return open_json_lines(file, key, settings.encoding)
    if kind == "text":
        return open_delimited(file, key, settings, expected, first)
    raise InputError(f"{file.name} is a whole graph among the files of a table. Narrow {key}.path with a pattern.")


def _format_of(file: InputFile, encoding: str | None) -> str:
    with open_bytes(file) as (stream, _):
        head = stream.read(4096)
    for magic, kind in _MAGIC.items():
        if head.startswith(magic) and not re.match(rb"PAR1[ -~\t]*[\r\n]", head):  # PAR1 is also a gene
            return kind
    for form, what in _UNREAD.items():
        if re.match(form, head):
            raise InputError(f"{file.name} is {what}. Halograph does not read that; export it as CSV or Parquet.")
    text = head.decode(encoding or detect_encoding(head), errors="ignore").lstrip("\ufeff \t\r\n")
    if text.casefold().startswith("%%matrixmarket"):
        return "mtx"
    return "json" if re.match(r'\{\s*["}]|\[\s*[\[{]', text) else "text"
