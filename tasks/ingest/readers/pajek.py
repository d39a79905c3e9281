"""Pajek networks.

networkx's reader would lose edges: it reads one neighbour of each line of `*Arcslist`, takes `*Edges` after `*Arcs` for
more arcs, and merges vertices that share a label.
"""

import re
from pathlib import Path

from halograph.storage.errors import InputError
from halograph.storage.text import decode_text
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.readers.documents import GraphDocument, read_whole
from halograph.tasks.ingest.readers.files import InputFile

_FIELD = re.compile(r'"[^"]*"|\S+')
_SECTIONS = ("network", "vertices", "arcs", "edges", "arcslist", "edgeslist", "matrix")
_MEMORY_PER_NODE = 400


def unpack(file: InputFile, folder: Path, for_nodes: bool) -> None:
    """Nodes go by their labels, unless some lack one or share it. Then they go by their numbers, from 1."""
    network = _Network(file.name)
    for number, line in enumerate(decode_text(read_whole(file), file.name).split("\n"), 1):
        try:
            network.read([field.strip('"') for field in _FIELD.findall(line)])
        except InputError:
            raise
        except (ValueError, IndexError):
            raise InputError(
                f"{file.name} is a Pajek network, but line {number:,} cannot be read: {line[:80]!r}. "
                "Correct it, or export the graph as GraphML."
            ) from None
    vertices, labels = range(1, network.count + 1), network.labels
    ids = labels if len(set(labels.values())) == network.count else {vertex: str(vertex) for vertex in vertices}
    document = GraphDocument(edges=[(ids[src], ids[dst], attributes) for src, dst, attributes in network.graph.edges])
    for vertex in vertices:
        document.nodes.append((ids[vertex], {} if ids is labels or not labels else {"name": labels.get(vertex)}))
    document.write(folder)


class _Network:
    def __init__(self, name: str) -> None:
        self.name = name
        self.graph = GraphDocument()  # by vertex number
        self.labels: dict[int, str] = {}
        self.section = ""
        self.count = 0
        self.first_mode = 0  # in a network of two kinds of vertex, how many are of the first
        self.cells = 0  # of the matrix, so far

    def read(self, fields: list[str]) -> None:
        if not fields or fields[0].startswith("%"):
            return
        if fields[0].startswith("*"):
            self._start(fields[0][1:].casefold(), fields[1:])
        elif self.section == "vertices":
            self.labels[self._vertex(fields[0])] = fields[min(1, len(fields) - 1)]
        elif self.section == "matrix":
            self._read_cells(fields)
        elif self.section in ("arcs", "edges"):
            has_weight = len(fields) > 2 and not fields[2][:1].isalpha()  # a word starts the drawing's options
            self._add(fields[0], fields[1], {"weight": float(fields[2])} if has_weight else {})
        else:
            for neighbour in fields[1:]:
                self._add(fields[0], neighbour.lstrip("-"), {})

    def _start(self, section: str, arguments: list[str]) -> None:
        if section not in _SECTIONS or (section == "vertices" and self.count):
            raise InputError(f"{self.name} is a Pajek project, with more than one network's data. Save one network.")
        self.section, self.cells = section, 0
        if section == "vertices":
            self.count, self.first_mode = int(arguments[0]), int(arguments[1]) if arguments[1:] else 0
            limits.check_memory(self.name, f"{self.count:,} nodes", _MEMORY_PER_NODE * self.count)

    def _read_cells(self, fields: list[str]) -> None:
        for weight in map(float, fields):
            row, column = divmod(self.cells, max(self.count - self.first_mode, 1))
            self.cells += 1
            if weight:
                self._add(str(row + 1), str(self.first_mode + column + 1), {"weight": weight})

    def _add(self, src: str, dst: str, attributes: dict[str, float]) -> None:
        directed = not self.section.startswith("edges") and not (self.section == "matrix" and self.first_mode)
        self.graph.add_edge(self._vertex(src), self._vertex(dst), attributes, directed=directed)

    def _vertex(self, text: str) -> int:
        if not 1 <= int(text) <= self.count:
            raise ValueError(text)
        return int(text)
