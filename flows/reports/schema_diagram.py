"""A typed graph's tables as a tree from the target, and how many hops each lies from it."""

from collections import deque
from collections.abc import Iterator

from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import NODES
from halograph.storage.schema import Schema


def hops_from_target(graph: StoredGraph) -> dict[int, int]:
    """By node type, for those that any path joins to the examples' nodes."""
    return {kind: hops for kind, (hops, _) in _search(_schema(graph), _roots(graph)).items()}


def diagram(graph: StoredGraph) -> list[str]:
    """Each edge type is one line. An arrow points the way of its key, or from `src` to `dst`; messages go both ways."""
    schema, roots = _schema(graph), _roots(graph)
    reached, drawn = _search(schema, roots), set[int]()
    notes = dict.fromkeys(
        roots, "the target" if graph.unit == NODES else f"an end of {schema.edges[schema.target].name}"
    )
    for kind in range(len(schema.nodes)):
        if kind not in reached:
            notes[kind] = "not joined to the target"
            reached |= _search(schema, [kind])
    leads_to = {edge: kind for kind, (_, edge) in reached.items()}

    def title(kind: int) -> str:
        return f"{schema.nodes[kind].name} ({schema.nodes[kind].count:,})"

    def branches(kind: int, indent: str) -> Iterator[str]:
        touching = [at for at, edge in enumerate(schema.edges) if kind in (edge.src_type, edge.dst_type)]
        # An edge type that closes a circle hangs under its source.
        mine = [at for at in touching if leads_to.get(at, kind) != kind or at not in leads_to]
        mine = [at for at in mine if at not in drawn and (at in leads_to or schema.edges[at].src_type == kind)]
        drawn.update(mine)
        for at in mine:
            edge, is_last = schema.edges[at], at == mine[-1]
            other = edge.dst_type if edge.src_type == kind else edge.src_type
            name = edge.name.partition(".")[2] if edge.is_reference else f"{edge.name} ({edge.count:,})"
            arrow = f"-- {name} -->" if edge.src_type == kind else f"<-- {name} --"
            yield f"{indent}+{arrow} {title(other) if at in leads_to else schema.nodes[other].name}"
            if at in leads_to:
                yield from branches(other, indent + ("    " if is_last else "|   "))

    return [line for kind, note in notes.items() for line in (f"{title(kind)}: {note}", *branches(kind, ""))]


def _roots(graph: StoredGraph) -> list[int]:
    schema = _schema(graph)
    if graph.unit == NODES:
        return [schema.target]
    return list(dict.fromkeys([schema.edges[schema.target].src_type, schema.edges[schema.target].dst_type]))


def _search(schema: Schema, roots: list[int]) -> dict[int, tuple[int, int | None]]:
    """Breadth first: each node type's hops, and the edge type by which it is first reached. Empty ones lead nowhere."""
    reached: dict[int, tuple[int, int | None]] = dict.fromkeys(roots, (0, None))
    waiting = deque(roots)
    while waiting:
        kind = waiting.popleft()
        for at, edge in enumerate(schema.edges):
            for near, far in ((edge.src_type, edge.dst_type), (edge.dst_type, edge.src_type)):
                if near == kind and far not in reached and edge.count:
                    reached[far] = reached[kind][0] + 1, at
                    waiting.append(far)
    return reached


def _schema(graph: StoredGraph) -> Schema:
    assert graph.schema is not None
    return graph.schema
