"""A job's input: its files, what identifies their content, and the tables in them."""

from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from halograph.storage.errors import InputError
from halograph.storage.settings.data import DataSettings, NodeSettings, TableSettings, TargetSettings
from halograph.storage.settings.graph_types import GraphTypes, naming
from halograph.storage.stages import StageStore
from halograph.tasks.ingest.columns import expected_names
from halograph.tasks.ingest.readers.dgl_graphs import SCHEME
from halograph.tasks.ingest.readers.files import InputFile, file_hashes, version_of
from halograph.tasks.ingest.readers.tables import EDGES, NEGATIVES, NODES, TARGET, Table, find_files, open_tables
from halograph.tasks.ingest.work import run_all

_FILES_A_CALL = 16
_NEGATIVES_COLUMNS = frozenset({"possrc", "posdst", "relation"})
Names = frozenset[str]  # of columns, as `names.plain` gives them
_NO_NAMES: Names = frozenset()


@dataclass(frozen=True)
class State:
    """Of a file. Two are equal unless it has changed."""

    version: str
    checksum: str
    digest: str = field(compare=False)  # of its content, for the stage's name


@dataclass(frozen=True)
class Sources:
    data: DataSettings
    target: TargetSettings | None
    files: dict[str, list[InputFile]]  # under EDGES and perhaps NODES, or types' keys; and TARGET and NEGATIVES
    for_pairs: bool = False  # whether the examples are edges or links
    passed_over: tuple[str, ...] = ()  # columns that the edge table may have, and that play no part

    @classmethod
    def find(
        cls, data: DataSettings, store: StageStore, target: TargetSettings | None = None, *, for_pairs: bool = False
    ) -> Self:
        paths = {} if data.is_typed else {EDGES: data.edge_table.path}
        if paths and (data.node_table or data.edge_table.path.startswith(SCHEME)):
            paths[NODES] = str((data.node_table or data.edge_table).path)
        if target:
            given = {TARGET: target.path, NEGATIVES: target.negatives}
            paths |= {key: path for key, path in given.items() if path is not None}
        files = _files_of_types(GraphTypes.of(data), store) if data.is_typed else {}
        return cls(data, target, files | {key: find_files(path, key, store) for key, path in paths.items()}, for_pairs)

    @property
    def node_settings(self) -> NodeSettings:
        """How the node table is read, in which learned vectors play no part."""
        nodes = replace(self.data.node_table or NodeSettings(path=self.data.edge_table.path), embedding=None)
        return replace(nodes, label=None) if self.target and not self.for_pairs else nodes

    def settings(self, key: str) -> TableSettings:
        if key in (TARGET, NEGATIVES) and self.target:
            return self.target
        return self.data.edge_table if key == EDGES else self.node_settings

    def states(self, pool: Executor, *, with_digest: bool = True) -> dict[InputFile, State]:
        files = list(dict.fromkeys(file for files in self.files.values() for file in files))
        step = min(len(files) // 8 + 1, _FILES_A_CALL)
        found = run_all(pool, _states, [(files[at : at + step], with_digest) for at in range(0, len(files), step)])
        return dict(zip(files, (state for states in found for state in states), strict=True))

    def content(self, states: dict[InputFile, State]) -> dict[str, Any]:
        """All that the files say, and nothing of where they are. Folder names can be data, as in `year=2024`."""
        return {
            key: [(states[file].digest, file.partition, file.ogb_name) for file in files]
            for key, files in self.files.items()
        }

    def check_unchanged(self, before: dict[InputFile, State], store: StageStore, pool: Executor) -> None:
        after = self.find(self.data, store, self.target).states(pool, with_digest=False)
        changed = sorted(file.name for file in before.keys() | after.keys() if before.get(file) != after.get(file))
        if changed:
            raise InputError(f"{changed[0]} changed while it was being read. Run again once the export has finished.")

    def open(self, scratch: Path, pool: Executor) -> tuple[Table, Table | None]:
        """The edge table, and the node table if there is one."""
        edges, nodes = self.data.edge_table, self.node_settings
        tables = open_tables(self.files[EDGES], EDGES, edges, expected_names(edges), scratch, pool)
        if NODES in self.files and not (NODES in tables and self.files[NODES] == self.files[EDGES]):
            tables[NODES] = open_tables(self.files[NODES], NODES, nodes, expected_names(nodes), scratch, pool)[NODES]
        return tables[EDGES], tables.get(NODES)

    def open_target(self, target: TargetSettings, scratch: Path, pool: Executor, of_edges: Names = _NO_NAMES) -> Table:
        """`of_edges` are names in the edge table, which in a first row show it to be a header."""
        expected = expected_names(target) | of_edges
        return open_tables(self.files[TARGET], TARGET, target, expected, scratch, pool)[TARGET]

    def open_negatives(self, target: TargetSettings, scratch: Path, pool: Executor, of_edges: Names) -> Table:
        """They are read as the `target` section says, and so messages name its keys."""
        settings, expected = replace(target, path=target.negatives), _NEGATIVES_COLUMNS | of_edges
        return open_tables(self.files[NEGATIVES], TARGET, settings, expected, scratch, pool)[TARGET]


def _files_of_types(types: GraphTypes, store: StageStore) -> dict[str, list[InputFile]]:
    tables = [(types.node_key(name), NODES, each.path) for name, each in types.nodes.items()]
    tables += [(types.edge_key(name), EDGES, each.path) for name, each in types.edges.items()]
    files = {}
    for key, role, path in tables:
        if path is not None:
            with naming(key):
                files[key] = find_files(path, role, store)
    return files


def _states(files: list[InputFile], with_digest: bool) -> list[State]:
    return [State(version_of(file), *file_hashes(file, with_digest=with_digest)) for file in files]
