"""From files to a table, whatever their format."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.data import TableSettings
from halograph.storage.stages import StageStore
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers import arrays, dgl_graphs, graph_files, json_documents, ogb, pajek
from halograph.tasks.ingest.readers.arrow_files import open_arrow, open_orc
from halograph.tasks.ingest.readers.attribute_edges import open_attribute_edges
from halograph.tasks.ingest.readers.delimited import DelimitedPart, open_delimited
from halograph.tasks.ingest.readers.dialect import Dialect
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.files import InputFile, list_files, open_bytes, plain_copy
from halograph.tasks.ingest.readers.formats import format_of
from halograph.tasks.ingest.readers.json_lines import open_json_lines
from halograph.tasks.ingest.readers.parquet import open_parquet
from halograph.tasks.ingest.work import run_all

EDGES, NODES, TARGET, NEGATIVES = "data.edges", "data.nodes", "target", "target.negatives"
_SHARE_BYTES = 64 << 20
# Formats that hold a whole graph. Each is first rewritten as Parquet tables.
_UNPACKERS: dict[str, Callable[[InputFile, Path, bool], None]] = {
    "npz": arrays.unpack_npz,
    "npy": arrays.unpack_npy,
    "mtx": arrays.unpack_matrix_market,
    "dgl": dgl_graphs.unpack_file,
    "pajek": pajek.unpack,
    "json graph": json_documents.unpack_graph,
    **{kind: partial(graph_files.unpack, kind) for kind in graph_files.READERS},
}
_STATE_DIRECTION = ("graphml", "gexf", "gml", "leda", "pajek", "json graph")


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
    kind = "ogb" if files[0].ogb_name else format_of(files[0], settings.encoding)
    name = without_secrets(str(settings.path))
    if kind != "ogb" and kind not in _UNPACKERS:
        return {key: _open_table(files, key, settings, expected, scratch, pool)}
    if kind != "ogb" and len(files) > 1:
        raise InputError(f"{name} has {len(files)} files, but {files[0].name} is a whole graph. Name one.")
    folder = scratch / uuid.uuid4().hex
    folder.mkdir()
    if kind == "ogb":
        run_all(pool, ogb.unpack, [(files, folder)])
    else:
        run_all(pool, _UNPACKERS[kind], [(files[0], folder, key == NODES)])
    tables = {}
    for role, path in ((EDGES, folder / arrays.EDGES_FILE), (NODES, folder / arrays.NODES_FILE)):
        if path.exists():
            parts = open_parquet(InputFile(str(path), name, path.stat().st_size), role)
            tables[role] = Table(name, role, parts[0].columns, True, tuple(parts), kind in _STATE_DIRECTION)
    if key not in tables:
        raise InputError(f"{name} holds no {key.removeprefix('data.')}. Correct {key}.path.")
    return tables


def _open_table(
    files: list[InputFile], key: str, settings: TableSettings, expected: frozenset[str], scratch: Path, pool: Executor
) -> Table:
    parts: list[FilePart] = []
    waiting, name = list(files), without_secrets(str(settings.path))
    while waiting and not parts:
        parts = _open_file(waiting.pop(0), key, settings, expected, scratch, None)
    if not parts:
        advice = f"Lower {key}.skip_rows." if settings.skip_rows else "Export it again."
        raise InputError(f"{name} has no rows and no header. {advice}")
    first = parts[0].dialect if isinstance(parts[0], DelimitedPart) else None
    for more in run_all(pool, _open_file, [(file, key, settings, expected, scratch, first) for file in waiting]):
        parts += more
    filled = [part for part in parts if part.rows] or parts[:1]
    columns = list(filled[0].all_columns)
    for part in filled:
        if part.all_columns != filled[0].all_columns:
            columns += [column for column in part.all_columns if not names.matches(columns, column)]
    return Table(name, key, tuple(columns), first is None or first.named, tuple(filled))


def _open_file(
    file: InputFile, key: str, settings: TableSettings, expected: frozenset[str], scratch: Path, first: Dialect | None
) -> list[FilePart]:
    kind, copy = format_of(file, settings.encoding), scratch / uuid.uuid4().hex
    match kind:
        case "text":
            return open_delimited(file, key, settings, expected, first)
        case "json lines":
            return open_json_lines(file, key, settings.encoding)
        case "edge list with attributes":
            return open_attribute_edges(file, key, settings.encoding)
        case "json table":
            return open_parquet(file.copied_to(json_documents.rewrite_table(file, copy)), key)
        case "parquet":
            return open_parquet(_uncompressed(file, copy), key, expected)
        case "orc":
            return open_orc(_uncompressed(file, copy), key)
        case "arrow" | "feather 1":
            return open_arrow(_uncompressed(file, copy), key, kind, expected)
    raise InputError(f"{file.name} is a whole graph among the files of a table. Narrow {key}.path with a pattern.")


def _uncompressed(file: InputFile, copy: Path) -> InputFile:
    with open_bytes(file) as (stream, raw):
        compressed = stream is not raw
    return file.copied_to(plain_copy(file, copy)) if compressed else file
