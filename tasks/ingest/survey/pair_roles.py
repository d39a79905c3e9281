"""In a task on links or edges: which file holds the edges, the nodes, the pairs of `target` and the negatives."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from halograph.storage.errors import InputError
from halograph.storage.pairs import LINKS, Unit
from halograph.storage.secrets import without_secrets
from halograph.tasks.ingest import names
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey.roles import Opener, data_entries, like_edges, separate_tables
from halograph.tasks.ingest.survey.samples import Sample

_NEGATIVES = re.compile(r"(?i)(^|[\W_])neg(atives?)?([\W_]|$)")


@dataclass(frozen=True)
class PairFiles:
    edges: Sample
    nodes: list[Sample]  # a job takes one, but users and items often come apart
    target: Sample | None
    negatives: list[Sample]  # those that serve every link first


def assign_pair_roles(paths: Sequence[str], opener: Opener, unit: Unit) -> PairFiles:
    paths = _tables_in(paths[0], opener, unit) if len(paths) == 1 else paths
    against = _negatives_among(paths, unit)
    opened = [opener.open(path, EDGES) for path in paths if path not in against]
    opened.sort(key=lambda tables: (*like_edges(tables[EDGES])[:2], tables[EDGES].table.rows), reverse=True)
    edges, *others = (tables[EDGES] for tables in opened)
    pairs = [other.path for other in others if _holds_pairs(other, edges)]
    if len(pairs) > 1:
        raise InputError(
            f"{names.listing([_file_name(path) for path in (edges.path, *pairs)], 5)} all hold pairs of nodes. A job "
            "reads one table of edges, and one of other pairs at most. For a table in several files, give its folder, "
            "or a pattern in quotes. To say which rows train and which test, give them a column `split`."
        )
    nodes = [opener.open(other.path, NODES)[NODES] for other in others if other.path not in pairs]
    if not nodes and NODES in opened[0]:
        nodes = [opened[0][NODES]]
    negatives = [opener.open(path, TARGET)[TARGET] for path in against]
    negatives.sort(key=lambda sample: bool(sample.named(("possrc",))))
    return PairFiles(edges, nodes, opener.open(pairs[0], TARGET)[TARGET] if pairs else None, negatives)


def _tables_in(path: str, opener: Opener, unit: Unit) -> list[str]:
    """Negatives have the columns of links, but are no part of their table."""
    entries = data_entries(path)
    return entries if _negatives_among(entries, unit) else separate_tables(path, opener)


def _negatives_among(paths: Sequence[str], unit: Unit) -> list[str]:
    found = [path for path in paths if _NEGATIVES.search(_file_name(path))]
    return found if unit == LINKS and len(found) < len(paths) else []


def _holds_pairs(sample: Sample, edges: Sample) -> bool:
    """By the names of its ends: the usual ones, or those of the edge table."""
    if sample.named(names.SOURCES) and sample.named(names.TARGETS):
        return True
    return edges.table.named and len(edges.free) > 1 and set(edges.free[:2]) <= set(sample.table.columns)


def _file_name(path: str) -> str:
    return posixpath.basename(without_secrets(path).rstrip("/"))
