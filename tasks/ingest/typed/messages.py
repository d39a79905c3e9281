"""From the rows of every edge type to the stored edges, each node's in the order of (type, moment, source's key).

Each direction of an edge type is sorted by itself and spilled. A stored piece is then one slice of every such run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import add_counts, edge_file, write_columns
from halograph.storage.schema import ALWAYS, MOST_MESSAGE_TYPES, MessageType, Moments
from halograph.tasks.ingest import edges as merging
from halograph.tasks.ingest.edges import StoredEdges, add_repeats, encode
from halograph.tasks.ingest.ids import run_starts
from halograph.tasks.ingest.pairs.keys import joined
from halograph.tasks.ingest.typed.edges import Mask, TypeEdges
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes

Columns = dict[str, NDArray[Any]]  # of some edges: src, dst, relation, and perhaps moment, weight and id
Order = NDArray[np.int64]
_ROW_BITS = 32


def message_types(edge_types: Sequence[TypeEdges]) -> tuple[MessageType, ...]:
    """Those of one direction of one edge type are consecutive, in the order of its relations."""
    found = tuple(
        MessageType(name + " (reverse)" * is_reverse, edges.number, is_reverse)
        for edges in edge_types
        for is_reverse in (False, True)[: 1 + edges.has_reverse]
        for name in [f"{edges.name}: {relation}" for relation in edges.relations] or [edges.name]
    )
    if len(found) > MOST_MESSAGE_TYPES:
        most = max(edge_types, key=lambda edges: len(edges.relations))
        raise InputError(
            f"The edge types, their relations and their reverses make {len(found):,} kinds of message, and the limit "
            f"is {MOST_MESSAGE_TYPES:,}. Name a column with fewer values in {most.key}.relation."
        )
    return found


def first_rows(edge_types: Sequence[TypeEdges]) -> list[int]:
    """Of each, among the rows of all types that have features."""
    return np.cumsum([0, *(len(each.pairs) if each.table else 0 for each in edge_types)])[:-1].tolist()


@dataclass(frozen=True)
class MessageWriter:
    numbering: Numbering
    edge_types: Sequence[TypeEdges]
    node_moments: Mapping[str, Moments] | None  # None unless the examples have times

    def write(self, chosen: Mapping[str, Mask], scratch: Path, folder: Path) -> StoredEdges:
        """The edges of the `chosen` rows. A type that is not named there has all its rows."""
        runs: list[Path] = []
        first_type, offsets = 0, np.zeros(len(self.numbering) + 1, np.int64)
        for edges, first_row in zip(self.edge_types, first_rows(self.edge_types), strict=True):
            for source, columns in _directions(edges, _rows(edges, chosen.get(edges.name), first_row)):
                runs.append(scratch / str(len(runs)))
                self._spill(columns, source, first_type, runs[-1])
                add_counts(offsets[1:], np.load(runs[-1] / "dst.npy", mmap_mode="r"))
                first_type += max(len(edges.relations), 1)
        np.cumsum(offsets, out=offsets)
        cuts = np.searchsorted(offsets, np.arange(merging.RUN_EDGES, offsets[-1], merging.RUN_EDGES))
        bounds = sorted({0, *cuts.tolist(), len(self.numbering)})
        del offsets
        folder.mkdir(exist_ok=True)
        for piece, nodes in enumerate(pairwise(bounds)):
            write_columns(edge_file(folder, piece), self._merged(runs, nodes))
        return StoredEdges.read(folder, range(len(bounds) - 1), len(self.numbering))

    @property
    def _defaults(self) -> dict[str, Any]:
        """The stored columns, each with the value of an edge whose type has none."""
        defaults: dict[str, Any] = {"src": np.int32(0), "dst": np.int32(0), "type": np.int16(0)}
        defaults |= {"weight": np.float32(1)} if any(each.weights is not None for each in self.edge_types) else {}
        defaults |= {"id": np.int64(-1)} if any(each.table for each in self.edge_types) else {}
        return defaults | ({} if self.node_moments is None else {"moment": np.float64(ALWAYS)})

    def _spill(self, columns: Columns, source: TypeNodes, first_type: int, run: Path) -> None:
        if self.node_moments is None:
            columns.pop("moment", None)
        elif source.name in self.node_moments:
            of_sources = self.node_moments[source.name][columns["src"] - source.start]
            columns["moment"] = np.maximum(of_sources, columns.get("moment", ALWAYS), out=of_sources)
        order: Order | slice = slice(None)
        if not (columns["dst"][1:] > columns["dst"][:-1]).all():  # as they are where rows hear what they refer to
            by_key = _ranks(self.numbering.keys[source.span])[columns["src"] - source.start]
            by_moment = [_ranks(columns["moment"])] if "moment" in columns else []
            order = _sorted_by(columns["dst"], columns["relation"], *by_moment, by_key)
        columns["type"] = (columns.pop("relation") + first_type).astype(np.int16)
        run.mkdir()
        for name, values in columns.items():
            np.save(run / f"{name}.npy", values[order])

    def _merged(self, runs: Sequence[Path], nodes: tuple[int, int]) -> Columns:
        """The runs are in the order of their types, which a stable sort keeps."""
        parts: dict[str, list[NDArray[Any]]] = {name: [] for name in self._defaults}
        for run in runs:
            first, last = np.searchsorted(np.load(run / "dst.npy", mmap_mode="r"), np.array(nodes, np.int32))
            for name, default in self._defaults.items():
                path = run / f"{name}.npy"
                stored = first < last and path.exists()
                parts[name].append(
                    np.load(path, mmap_mode="r")[first:last] if stored else np.full(last - first, default)
                )
        order = _sorted_by(np.concatenate(parts["dst"]))
        return {name: np.concatenate(values)[order] for name, values in parts.items()}


def _rows(edges: TypeEdges, chosen: Mask | None, first_row: int) -> Columns:
    """The chosen rows in an order that does not depend on the table's, or merged."""
    columns: Columns = dict(vars(edges.pairs))
    columns |= {} if edges.moments is None else {"moment": edges.moments}
    columns |= {} if edges.weights is None else {"weight": edges.weights}
    columns |= {"id": 2 * (first_row + np.arange(len(edges.pairs)))} if edges.table else {}
    if edges.row_keys is not None:
        by_key = np.argsort(edges.row_keys)
        columns = _take(columns, by_key if chosen is None else by_key[chosen[by_key]])
    elif chosen is not None:
        columns = _take(columns, chosen)
    if not edges.merges or not len(columns["src"]):
        return columns
    if edges.undirected and edges.is_learned:  # (a, b) and (b, a) are one link
        ends = columns["src"], columns["dst"]
        columns["src"], columns["dst"] = np.minimum(*ends), np.maximum(*ends)
    columns = _take(columns, _sorted_by(columns["relation"], columns["dst"], columns["src"]))
    starts = run_starts(columns["src"]) | run_starts(columns["dst"]) | run_starts(columns["relation"])
    weights = {"weight": add_repeats(columns["weight"], starts)} if "weight" in columns else {}
    return _take(columns, starts) | weights


def _directions(edges: TypeEdges, forwards: Columns) -> Iterator[tuple[TypeNodes, Columns]]:
    """The edges of each direction that has message types of its own, with the type of their sources."""
    backwards = forwards | {"src": forwards["dst"], "dst": forwards["src"]}
    backwards |= {"id": forwards["id"] + 1} if "id" in forwards else {}
    if edges.undirected:
        # A table may hold both ways already. Only a row of the same moment counts, as a later one must change nothing.
        added = forwards["src"] != forwards["dst"]
        added &= True if edges.is_learned else ~np.isin(_hashes(backwards), _hashes(forwards))
        forwards = {name: np.append(values, backwards[name][added]) for name, values in forwards.items()}
    yield edges.src, forwards
    if edges.has_reverse:
        yield edges.dst, backwards


def _hashes(columns: Columns) -> NDArray[np.int64]:
    hashes = joined(encode(columns["src"], columns["dst"]), columns["relation"])
    return joined(hashes, columns["moment"]) if "moment" in columns else hashes


def _take(columns: Columns, rows: NDArray[Any]) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _ranks(values: NDArray[Any]) -> NDArray[np.int32]:
    """Small numbers that sort as the values do."""
    order = np.argsort(values)
    ranks = np.empty(len(values), np.int32)
    ranks[order] = np.cumsum(run_starts(values[order]), dtype=np.int32)
    return ranks


def _sorted_by(*keys: NDArray[np.int32]) -> Order:
    """The stable order by the first key, then the second, and so on.

    Each pass packs a key and a place into one integer, as a plain sort is several times quicker than `np.lexsort`.
    """
    order = np.arange(len(keys[0]))
    for key in reversed(keys):
        if key.any():
            packed = key[order].astype(np.int64)
            packed <<= _ROW_BITS
            packed |= np.arange(len(order))
            packed.sort()
            packed &= 2**_ROW_BITS - 1
            order = order[packed]
    return order
