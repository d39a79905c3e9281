"""Whether edges have a direction, and a weight."""

import re

import numpy as np
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.edge_hints import declared_direction
from halograph.tasks.ingest.ids import join_ids
from halograph.tasks.ingest.readers.tables import EDGES
from halograph.tasks.ingest.survey.links import Link
from halograph.tasks.ingest.survey.proposal import GUESS, Proposal
from halograph.tasks.ingest.survey.samples import Sample
from halograph.tasks.ingest.values import to_numbers

_ENOUGH_PAIRS = 20  # among fewer, the lack of a reverse says nothing
_MUTUAL = re.compile(r"friend|coauthor|neighbou?r|partner")


def propose_edges(proposal: Proposal, edges: Sample, link: Link) -> None:
    flow = "messages flow from src to dst"
    known = names.plain(link.src) in names.SOURCES
    proposal.set(f"{EDGES}.src", edges.reference(link.src), flow if known else f"{GUESS}; {flow}")
    proposal.set(f"{EDGES}.dst", edges.reference(link.dst))
    proposal.set(f"{EDGES}.undirected", *_undirected(edges, link))
    for name in edges.named(names.WEIGHTS):
        try:
            weights = to_numbers(edges.values[name], edges.piece(name).origin)
        except InputError:
            continue
        if (weights >= 0).all() and (weights != 1).any():
            proposal.set(f"{EDGES}.weight", name)


def _undirected(edges: Sample, link: Link) -> tuple[bool, str]:
    if declared := declared_direction(edges.values):
        return declared.undirected, f"the column {declared.column!r} says so"
    pairs, returned = _count_pairs(edges, link)
    ends = f"{link.src} {link.dst}".casefold()
    mutual = _MUTUAL.search(f"{ends} {edges.table.name.rpartition('/')[2].casefold()}")
    if returned < pairs / 2 and not edges.table.directed and (mutual or pairs >= _ENOUGH_PAIRS):
        return True, f"{GUESS}; most edges lack a reverse, without which only one end learns from the other"
    if returned < pairs and edges.is_whole:
        return False, "some edges have no reverse; true adds them, which often helps accuracy"
    return False, "true adds each missing reverse"


def _count_pairs(edges: Sample, link: Link) -> tuple[int, int]:
    """The distinct edges between two different nodes, and how many of them have their reverse."""
    src, dst = edges.ids(link.src), edges.ids(link.dst)
    if src is None or dst is None:
        return 0, 0
    codes = pc.dictionary_encode(join_ids([src, dst])).indices.fill_null(-1).to_numpy().astype(np.int64)
    first, second = codes[: len(src)], codes[len(src) :]
    kept = (first != second) & (first >= 0) & (second >= 0)
    forward, backward = np.unique(first[kept] << 32 | second[kept]), np.unique(second[kept] << 32 | first[kept])
    return len(forward), len(np.intersect1d(forward, backward, assume_unique=True))
