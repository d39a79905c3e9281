"""Reading a table of pairs: workers map the ids and spill chunks, and one process gathers all but the features."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN
from halograph.storage.pairs import Pairs
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.columns import raw_width
from halograph.tasks.ingest.dangling import Dropped, dropped_in_all
from halograph.tasks.ingest.edges import Weights, check_weights, read_weights
from halograph.tasks.ingest.feature_columns import read_column
from halograph.tasks.ingest.ids import IdIndex, IdsByIndex, as_integers, clean_ids, read_arrow, type_name, write_arrow
from halograph.tasks.ingest.labels.column import Piece
from halograph.tasks.ingest.names import listing
from halograph.tasks.ingest.nodes import Chunk
from halograph.tasks.ingest.pairs.columns import RowColumns
from halograph.tasks.ingest.readers.file_part import FilePart
from halograph.tasks.ingest.readers.tables import EDGES, Table
from halograph.tasks.ingest.splits import read_splits
from halograph.tasks.ingest.target import times_as_written
from halograph.tasks.ingest.times import Times, read_dates_or_numbers
from halograph.tasks.ingest.values import Origin, first_where, to_text
from halograph.tasks.ingest.work import run_all


@dataclass(frozen=True)
class RowChunk(Chunk):
    relations: tuple[str, ...]  # which its column of relations holds indices into
    relation_types: set[str]


@dataclass(frozen=True)
class Rows:
    """The rows whose nodes are known, in the table's order."""

    table: Table
    columns: RowColumns
    chunks: list[RowChunk]
    node_ids: IdsByIndex
    pairs: Pairs
    relations: tuple[Any, ...]  # the user's values, sorted
    weights: Weights
    splits: NDArray[np.int8] | None  # as the table has them
    times: Times | None
    report: dict[str, Any]
    are_dates: bool = False  # the times

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """Of the chunks' blocks."""
        return self.columns.features + (
            (RELATION_COLUMN,) if self.columns.relation and self.columns.relation_is_feature else ()
        )

    def name_of(self, row: int) -> tuple[Any, Any]:
        return self.node_ids[self.pairs.src[row]].as_py(), self.node_ids[self.pairs.dst[row]].as_py()

    def column(self, name: str) -> NDArray[Any]:
        return _joined(self.chunks, name)

    def label_pieces(self) -> list[Piece]:
        return [Piece(_spilled(chunk)["label"], *chunk.label_source) for chunk in self.chunks if chunk.label_source]

    def written_times(self) -> pa.ChunkedArray | None:
        return times_as_written(self.table, self.columns.time, self.chunks) if self.columns.time else None

    def require_times(self, needed: NDArray[np.bool_]) -> Times:
        assert self.times is not None
        undated = np.flatnonzero(needed & np.isnan(self.times))
        if len(undated):
            src, dst = self.name_of(int(undated[0]))
            raise InputError(
                f"{self.table.name}, column {self.columns.time!r}, has no time for {len(undated):,} examples, such as "
                f"that from {src!r} to {dst!r}. Give them one, or split them another way."
            )
        return self.times


@dataclass(frozen=True)
class End:
    """The nodes that one end of the pairs may name."""

    folder: Path  # holds their `IdIndex`
    start: int  # the index of the first
    ids: pa.Array


@dataclass(frozen=True)
class RowReader:
    node_ids: IdsByIndex
    dangling: str  # the rule
    scratch: Path  # holds the `IdIndex` of the nodes
    pool: Executor
    ends: tuple[End, End] | None = None  # in a typed graph, where each type has its own index

    def read(self, table: Table, columns: RowColumns, name: str, relations: tuple[Any, ...] | None = None) -> Rows:
        """`name` is that of the table's scratch files. Its relations must be among `relations`, if given."""
        limits.check_rows(table.name, self.scratch, table.rows, raw_width(table, columns.features))
        ends = self.ends or (End(self.scratch, 0, self.node_ids),) * 2
        indices = [(end.folder, end.start) for end in ends]
        calls = [(share, columns, indices, self.scratch / f"{name}-{at}") for at, share in enumerate(table.shares())]
        scans = run_all(self.pool, _scan, calls)
        noun = "edges" if table.key == EDGES else "rows" if columns.src == columns.dst else "pairs"
        report = dropped_in_all([dropped for _, dropped in scans], self.dangling, ends[0].ids, noun)
        chunks = [chunk for some, _ in scans for chunk in some]
        if not chunks:
            raise InputError(f"{table.name} has no rows. Export it again.")
        relations = _distinct_relations(table, columns, chunks) if relations is None else relations
        pairs = Pairs(_joined(chunks, "src"), _joined(chunks, "dst"), _relation_places(chunks, relations))
        weights = _joined(chunks, "weight") if columns.weight else None
        splits = _joined(chunks, "split") if columns.split else None
        times, are_dates = None, False
        if columns.time:
            written = [(_spilled(chunk)["written_time"], chunk.time_origin) for chunk in chunks if chunk.time_origin]
            times, are_dates = read_dates_or_numbers(written, Origin(table.name, columns.time, table.key))
        return Rows(table, columns, chunks, self.node_ids, pairs, relations, weights, splits, times, report, are_dates)


def _spilled(chunk: Chunk) -> dict[str, pa.Array]:
    return read_arrow(chunk.path.with_suffix(".arrow"), mapped=True)


def _joined(chunks: Sequence[Chunk], name: str) -> NDArray[Any]:
    return np.concatenate([_spilled(chunk)[name].to_numpy() for chunk in chunks])


def _scan(
    parts: list[FilePart], columns: RowColumns, ends: list[tuple[Path, int]], stem: Path
) -> tuple[list[RowChunk], Dropped]:
    indices, dropped = [(IdIndex.open(folder), start) for folder, start in ends * 2], Dropped()  # again for link_ends
    chunks: list[RowChunk] = []
    for part in parts:
        for batch in part.batches(columns.used):
            ids = [clean_ids(batch[name], part.origin(name)) for name in (columns.src, columns.dst, *columns.link_ends)]
            nodes = [index.find(each) for each, (index, _) in zip(ids, indices, strict=False)]
            kept = dropped.kept(ids, nodes, part.file.name)
            if not kept.all():
                batch = {name: values.filter(kept) for name, values in batch.items()}
                ids, nodes = [each.filter(kept) for each in ids], [each[kept] for each in nodes]
            if kept.any():
                nodes = [each + start for each, (_, start) in zip(nodes, indices, strict=False)]
                small = dict(zip(("src", "dst", "link_src", "link_dst"), nodes, strict=False))
                chunks.append(_spill(batch, small, ids, part, columns, Path(f"{stem}-{len(chunks)}.chunk")))
    return chunks, dropped


def _spill(
    batch: dict[str, pa.Array],
    small: dict[str, Any],
    ids: list[pa.Array],
    part: FilePart,
    columns: RowColumns,
    path: Path,
) -> RowChunk:
    """Write the `small` columns with the others that one process gathers, and beside them the features."""
    if columns.weight:
        small["weight"] = read_weights(batch[columns.weight], part, columns.weight)
        check_weights(small["weight"], part, columns, ids)
    if columns.label:
        small["label"] = batch[columns.label]
    if columns.split:
        origin = part.origin(columns.split)
        otherwise = f"set {origin.key}.split to null to split by time or by a hash of the pair"
        advice = f"Correct it, or {'remove the column' if columns.of_negatives else otherwise}."
        small["split"] = read_splits(batch[columns.split], origin, advice)
    if columns.time:
        small["written_time"] = batch[columns.time]
    read = [read_column(batch[x], part.origin(x), ids[0], x in columns.categories) for x in columns.features]
    relations, relation_types = [], set()
    if columns.relation:
        text = _relation_text(batch[columns.relation], part.origin(columns.relation), ids[0])
        encoded = text.dictionary_encode()
        small["relation"], relations = encoded.indices, encoded.dictionary.to_pylist()
        relation_types = type_name(batch[columns.relation], part.is_typed(columns.relation))
        if columns.relation_is_feature:
            read.append(read_column(text, part.origin(columns.relation), ids[0], categorical=True))
    write_arrow(path.with_suffix(".arrow"), pa.table(small))
    if read:
        np.hstack([block for block, _ in read]).tofile(path.with_suffix(".values"))
    return RowChunk(
        path=path,
        file=part.file.name,
        rows=len(ids[0]),
        id_types=set(),
        label_source=(part.origin(columns.label), part.is_typed(columns.label)) if columns.label else None,
        time_origin=part.origin(columns.time) if columns.time else None,
        layouts=tuple(layout for _, layout in read),
        date_origins=(),
        relations=tuple(relations),
        relation_types=relation_types,
    )


def _relation_text(values: pa.Array, origin: Origin, sources: pa.Array) -> pa.Array:
    """As with ids, the text decides: the integer 7 and the text `7` are one relation."""
    if pa.types.is_nested(values.type):
        raise InputError(f"{origin} holds {values.type} values, not relations. Correct {origin.key}.relation.")
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    text = to_text(values, origin)
    if (source := first_where(sources, pc.equal(text.fill_null(""), ""))) is not None:
        raise InputError(f"{origin} has no relation in a row from {source!r}. Give each row one, or remove it.")
    if len(text) > limits.MAX_RELATIONS:
        _check_few(origin, pc.count_distinct(text).as_py())
    return text


def _check_few(origin: Origin, count: int) -> None:
    if count > limits.MAX_RELATIONS:
        raise InputError(
            f"{origin} has at least {count:,} different relations, and the limit is {limits.MAX_RELATIONS:,}. "
            f"Name a column of edge types in {origin.key}.relation."
        )


def _distinct_relations(table: Table, columns: RowColumns, chunks: list[RowChunk]) -> tuple[Any, ...]:
    texts = sorted({text for chunk in chunks for text in chunk.relations})
    _check_few(Origin(table.name, str(columns.relation), table.key), len(texts))
    is_declared_text = any("string" in chunk.relation_types for chunk in chunks)
    integers = None if is_declared_text else as_integers(pa.array(texts, pa.string()))
    return tuple(texts if integers is None else sorted(integers.to_pylist()))


def _relation_places(chunks: list[RowChunk], relations: tuple[Any, ...]) -> NDArray[np.int32]:
    if not chunks[0].relations:
        return np.zeros(sum(chunk.rows for chunk in chunks), np.int32)
    place_of = {str(value): place for place, value in enumerate(relations)}
    places = []
    for chunk in chunks:
        if unknown := sorted(set(chunk.relations) - place_of.keys()):
            raise InputError(
                f"{chunk.file} has the relation {listing(unknown, 3)}, which no edge has; the edges have "
                f"{listing(relations, 3)}. Correct it, or remove those rows."
            )
        places.append(np.array([place_of[text] for text in chunk.relations], np.int32)[_joined([chunk], "relation")])
    return np.concatenate(places)
