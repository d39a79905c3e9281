"""`target.negatives`: the pairs that held-out links are ranked against."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import NO_SPLIT, SPLITS, TRAIN, VAL
from halograph.storage.pairs import Pairs
from halograph.tasks.ingest.pairs.examples import PairExamples
from halograph.tasks.ingest.pairs.links import pairs_and_links
from halograph.tasks.ingest.pairs.rows import Rows


def match_negatives(rows: Rows, links: PairExamples, *, undirected: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns to store, and entries for the report. A negative in NO_SPLIT is for both held-out splits."""
    held_out = np.flatnonzero(links.splits >= VAL)
    columns: dict[str, NDArray[Any]] = dict(vars(rows.pairs))
    if rows.columns.link_ends:
        named = Pairs(rows.column("link_src"), rows.column("link_dst"), rows.pairs.relation)
        places = _places(named, links.pairs[held_out], undirected=undirected)
        used = places >= 0
        columns["link"] = np.append(held_out, 0)[places]
        columns["split"] = links.splits[columns["link"]]
        _check_each_has_some(rows, links, held_out[np.bincount(places[used], minlength=len(held_out)) == 0])
    else:
        columns["split"] = np.zeros(len(rows), np.int8) if rows.splits is None else rows.splits
        used = columns["split"] != TRAIN
        for name, split in SPLITS.items():
            if split in links.splits[held_out] and not np.isin(columns["split"], (split, NO_SPLIT)).any():
                raise InputError(f"{rows.table.name} has no negatives for the {name} split. Add some.")
    known = _count_links(rows, used, links, undirected=undirected)
    report = rows.report | {"per_link": bool(rows.columns.link_ends), "unused": int(np.count_nonzero(~used))}
    report["known"] = known
    return {name: values[used] for name, values in columns.items()}, report


def _count_links(rows: Rows, used: NDArray[np.bool_], links: PairExamples, *, undirected: bool) -> int:
    """A few links among the negatives stay, as a published protocol has them. Nothing but links is the wrong table."""
    known = np.flatnonzero(used & (_places(rows.pairs, links.pairs, undirected=undirected) >= 0))
    if 0 < len(known) == used.sum():
        src, dst = rows.name_of(int(known[0]))
        raise InputError(
            f"Every pair in {rows.table.name} is a link in the edge table, such as that from {src!r} to {dst!r}. "
            "Name a table of pairs that are not linked in target.negatives."
        )
    return len(known)


def _places(wanted: Pairs, among: Pairs, *, undirected: bool) -> NDArray[np.int64]:
    """Where each wanted link stands among distinct links, or -1."""
    both = Pairs(*(np.append(getattr(among, name), getattr(wanted, name)) for name in ("src", "dst", "relation")))
    _, by_link = pairs_and_links(both, undirected=undirected)
    places = np.full(by_link.count, -1)
    places[by_link.of_row[: len(among)]] = np.arange(len(among))
    return places[by_link.of_row[len(among) :]]


def _check_each_has_some(rows: Rows, links: PairExamples, lacking: NDArray[np.int64]) -> None:
    if len(lacking):
        src, dst = (rows.node_ids[end[lacking[0]]].as_py() for end in (links.pairs.src, links.pairs.dst))
        raise InputError(
            f"{rows.table.name} has no negatives for {len(lacking):,} held-out links, such as that from {src!r} to "
            f"{dst!r}. Add rows that name them in pos_src and pos_dst, or fix the splits with data.edges.split."
        )
