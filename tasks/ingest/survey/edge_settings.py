"""Whether edges have a direction, and a weight."""

import re

import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest import names
from halograph.tasks.ingest.edge_hints import declared_direction
from halograph.tasks.ingest.ids import join_ids
from halograph.tasks.ingest.readers.tables import EDGES
from halograph.tasks.ingest.survey.id_spaces import count_returned
from halograph.tasks.ingest.survey.links import Link
from halograph.tasks.ingest.survey.proposal import GUESS, Proposal
from halograph.tasks.ingest.survey.samples import Sample
from halograph.tasks.ingest.values import to_numbers

ENOUGH_PAIRS = 20  # among fewer, the lack of a reverse says nothing
_MUTUAL = re.compile(r"friend|coauthor|neighbou?r|partner")


def propose_edges(proposal: Proposal, edges: Sample, link: Link) -> None:
    flow = "messages flow from src to dst"
    known = names.plain(link.src) in names.SOURCES
    proposal.set(f"{EDGES}.src", edges.reference(link.src), flow if known else f"{GUESS}; {flow}")
    proposal.set(f"{EDGES}.dst", edges.reference(link.dst))
    proposal.set(f"{EDGES}.undirected", *_undirected(edges, link))
    propose_weight(proposal, edges)


def propose_weight(proposal: Proposal, edges: Sample, key: str = EDGES) -> None:
    for name in edges.named(names.WEIGHTS):
        try:
            weights = to_numbers(edges.values[name], edges.piece(name).origin)
        except InputError:
            continue
        if (weights >= 0).all() and (weights != 1).any():
            proposal.set(f"{key}.weight", name)


def sounds_mutual(edges: Sample, link: Link) -> bool:
    """By the names of the ends and of the file."""
    return _MUTUAL.search(f"{link.src} {link.dst} {edges.table.name.rpartition('/')[2]}".casefold()) is not None


def _undirected(edges: Sample, link: Link) -> tuple[bool, str]:
    if declared := declared_direction(edges.values):
        return declared.undirected, f"the column {declared.column!r} says so"
    pairs, returned = _count_pairs(edges, link)
    if returned < pairs / 2 and not edges.table.directed and (sounds_mutual(edges, link) or pairs >= ENOUGH_PAIRS):
        return True, f"{GUESS}; most edges lack a reverse, without which only one end learns from the other"
    if returned < pairs and edges.is_whole:
        return False, "some edges have no reverse; true adds them, which often helps accuracy"
    return False, "true adds each missing reverse"


def _count_pairs(edges: Sample, link: Link) -> tuple[int, int]:
    """The distinct edges between two different nodes, and how many of them have their reverse."""
    src, dst = edges.ids(link.src), edges.ids(link.dst)
    if src is None or dst is None:
        return 0, 0
    codes = pc.dictionary_encode(join_ids([src, dst])).indices.fill_null(-1).to_numpy()
    first, second = codes[: len(src)], codes[len(src) :]
    kept = (first != second) & (first >= 0) & (second >= 0)
    return count_returned(first[kept], second[kept])
