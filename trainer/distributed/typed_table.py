"""The features of a typed graph: a table for each node type, whose rows of unlike widths travel in one exchange."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer.device import upload
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowRequest, RowTable
from halograph.trainer.distributed.type_index import TypeIndex
from halograph.trainer.features.formats import InputRows


@dataclass(frozen=True, eq=False)
class RowsByType:
    """The features of some nodes, on the device. Every node type has an entry, even without nodes or columns."""

    rows: tuple[InputRows, ...]  # [nodes of the type, its width]
    places: tuple[Tensor, ...]  # int64, ascending: where those nodes stand among all

    def __len__(self) -> int:
        return sum(len(places) for places in self.places)


class Packing:
    """Where rows of several widths lie in a flat message: rank after rank, and for each rank type after type.

    Sender and receiver both know every node's type, so the layout itself never travels.
    """

    def __init__(self, types: NDArray[np.int16], counts: Sequence[int], widths: Sequence[int]) -> None:
        """`types` has those of the rows, of which `counts[r]` in turn are rank r's."""
        cells = np.repeat(np.arange(len(counts)) * len(widths), counts) + types
        self._rows = np.bincount(cells, minlength=len(counts) * len(widths)).reshape(len(counts), len(widths))
        self._widths, self._sizes = widths, self._rows * widths
        self.elements: list[int] = self._sizes.sum(axis=1).tolist()  # by rank

    def by_rank(self, by_type: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """For each rank, flat views of its share of each type's rows."""
        pieces = (rows.view(-1).split(sizes) for rows, sizes in zip(by_type, self._sizes.T.tolist(), strict=True))
        return list(zip(*pieces, strict=True))

    def pack(self, by_type: Sequence[Tensor]) -> Tensor:
        return torch.cat([piece for pieces in self.by_rank(by_type) for piece in pieces])

    def unpack(self, message: Tensor) -> list[Tensor]:
        pieces, count = message.split(self._sizes.ravel().tolist()), len(self._widths)
        shapes = zip(self._rows.sum(axis=0).tolist(), self._widths, strict=True)
        return [torch.cat(pieces[kind::count]).view(shape) for kind, shape in enumerate(shapes)]


def rows_in(flat: Tensor, by_type: Sequence[NDArray[np.intp]], widths: Sequence[int]) -> list[Tensor]:
    """Views of rows that lie type after type. Each type has as many as it has entries in `by_type`."""
    shapes = [(len(places), width) for places, width in zip(by_type, widths, strict=True)]
    pieces = flat.split([rows * width for rows, width in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def select_owned(owned: Sequence[Tensor], index: TypeIndex, rank: int, nodes: NDArray[np.integer]) -> list[Tensor]:
    """By type, the rows of `nodes`, which `rank` owns."""
    offsets = (
        index.numbers[nodes[places]] - first
        for places, first in zip(index.split(nodes), index.bounds[:, rank], strict=True)
    )
    return [
        table.index_select(0, upload(torch.from_numpy(rows), table.device))
        for table, rows in zip(owned, offsets, strict=True)
    ]


class TypedTable:
    """What a `RowTable` is for a plain graph. Each of `tables` goes by its own type's numbers."""

    def __init__(self, part: Part, index: TypeIndex, tables: Sequence[RowTable]) -> None:
        self._part, self.index, self._tables = part, index, tables
        self.widths = [table.width for table in tables]
        self.row_bytes = max(table.row_bytes for table in tables)
        self._copies = part.owned[:0]

    def hold(self, copies: NDArray[np.int32]) -> None:
        """Fetch these remote nodes' rows into the room that the tables have after the owned ones. A collective."""
        self._copies = copies
        by_type, arrived = self._pull(copies)
        for table, places, (order, rows) in zip(self._tables, by_type, arrived, strict=True):
            table.hold(self.index.numbers[copies[places]], order, rows)

    def fetch(self, nodes: NDArray[np.int32]) -> RowsByType:
        """The rows of `nodes`. A collective."""
        part, index = self._part, self.index
        with part.meter.phase("fetch"):
            by_type = index.split(nodes)
            slots = [
                table.exact_slots(index.numbers[nodes[at]]) for table, at in zip(self._tables, by_type, strict=True)
            ]
            absent = [np.flatnonzero(each < 0) for each in slots]
            _, arrived = self._pull(np.concatenate([nodes[at[x]] for at, x in zip(by_type, absent, strict=True)]))
            rows = [
                table.assemble(of_type, lacking[order], received)
                for table, of_type, lacking, (order, received) in zip(self._tables, slots, absent, arrived, strict=True)
            ]
            return self._placed(rows, by_type)

    def owned_rows(self, span: slice) -> RowsByType:
        start, stop, _ = span.indices(len(self._part.owned))
        rows, places = [], []
        for table, offsets in zip(self._tables, self._owned_offsets, strict=True):
            within = slice(*np.searchsorted(offsets, [start, stop]).tolist())
            rows.append(table.owned_rows(within))
            places.append(offsets[within] - start)
        return self._placed(rows, places)

    def in_place(self) -> None:
        """No one tensor has them all."""

    def held(self) -> RowsByType:
        nodes = np.concatenate([self._part.owned, self._copies])
        return self._placed([table.held() for table in self._tables], self.index.split(nodes))

    def tally(self) -> dict[str, NDArray[np.int64]]:
        tallies = [table.tally() for table in self._tables]
        return {name: np.sum([tally[name] for tally in tallies], axis=0) for name in tallies[0]}

    @cached_property
    def _owned_offsets(self) -> list[NDArray[np.intp]]:
        return self.index.split(self._part.owned)

    def _placed(self, rows: Sequence[InputRows], places: Sequence[NDArray[np.intp]]) -> RowsByType:
        uploaded = self._part.tensor(np.concatenate(places))
        return RowsByType(tuple(rows), uploaded.split([len(each) for each in places]))

    def _pull(self, nodes: NDArray[np.int32]) -> tuple[list[NDArray[np.intp]], list[tuple[NDArray[np.intp], Tensor]]]:
        """Remote rows, in as many exchanges as those of one width take. No id is sent for a type without columns.

        For each type: its places among `nodes`; and the rows that came, with their places among those.
        """
        part, index, transport = self._part, self.index, self._part.transport
        by_type = index.split(nodes)
        orders = [np.argsort(nodes[at]) if width else at[:0] for at, width in zip(by_type, self.widths, strict=True)]
        wanted = np.sort(nodes[np.array(self.widths)[index.types[nodes]] > 0])
        request = RowRequest.send_for(part, wanted)
        asked = request.send_rows.numpy() + part.start
        leaving = Packing(index.types[asked], request.send, self.widths)
        arriving = Packing(index.types[wanted], request.receive, self.widths)
        with part.meter.phase("fetch"):
            sent = leaving.pack(select_owned([table.owned for table in self._tables], index, transport.rank, asked))
            received = transport.exchange(sent.to(transport.wire), leaving.elements, arriving.elements)
            return by_type, list(zip(orders, arriving.unpack(received.to(part.device)), strict=True))
