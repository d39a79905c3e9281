"""The steps of ingestion, in order."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.storage.graph import NODES_FILE, StoredGraph, write_columns
from halograph.storage.pairs import NODES, Unit
from halograph.storage.settings.data import AUTO, DataSettings, EdgeSettings, NodeSettings, TargetSettings
from halograph.storage.settings.fields import identifying
from halograph.storage.settings.graph_types import GraphTypes, naming
from halograph.storage.settings.job import Job
from halograph.storage.stages import Stage, StageStore
from halograph.tasks.ingest import limits
from halograph.tasks.ingest.columns import EdgeColumns, NodeColumns, edge_columns, node_columns, raw_width
from halograph.tasks.ingest.edges import named_ids, store_edges
from halograph.tasks.ingest.embedding import embedded_column, model_identity
from halograph.tasks.ingest.features import FeatureOwners, store_degree_features, store_features
from halograph.tasks.ingest.ids import IdIndex, in_user_type, sort_order
from halograph.tasks.ingest.manifest import column_report, manifest_of, report_of
from halograph.tasks.ingest.nodes import Nodes, gather_nodes, scan_nodes
from halograph.tasks.ingest.outdated import READERS_VERSION, is_read_right
from halograph.tasks.ingest.pairs import columns as pair_columns
from halograph.tasks.ingest.pairs.rows import RowReader
from halograph.tasks.ingest.pairs.store import PairTables, RowStore, StoredRows
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.sources import Sources
from halograph.tasks.ingest.target import TargetRows, with_target_ids
from halograph.tasks.ingest.typed.job_keys import AsOf, check_keys, types_as_read
from halograph.tasks.ingest.typed.stage import write_typed_graph
from halograph.tasks.ingest.typed.tables import Request
from halograph.tasks.ingest.values import is_text
from halograph.tasks.ingest.whole_columns import date_columns, degree_columns
from halograph.tasks.ingest.work import hiding_secrets, release_memory
from halograph.trainer.objectives import example_unit, label_kinds

ALGORITHM_VERSION = 3
TYPED_VERSION = 1  # of what only graphs with types or times go through


def ingest_job(job: Job, store: StageStore, pool: Executor) -> Stage:
    return ingest(job.data, store, pool, job.task, job.target, as_of=job.predict.as_of)


@hiding_secrets()
def ingest(
    data: DataSettings,
    store: StageStore,
    pool: Executor,
    task: str = Job.task,
    target: TargetSettings | None = None,
    passed_over: tuple[str, ...] = (),
    as_of: AsOf = None,
) -> Stage:
    """Store the job's graph, or find it stored. The pool's workers must reach the files and the workspace.

    `passed_over` names the edge columns that had a role in training, and are not to be taken for ends in scoring.
    `as_of` is `predict.as_of`.
    """
    unit, kinds = example_unit(task), label_kinds(task)  # all that ingestion knows of a task
    check_keys(unit, data, target, as_of)
    sources = replace(Sources.find(data, store, target, for_pairs=unit != NODES), passed_over=passed_over)
    states = sources.states(pool)

    def write(folder: Path) -> dict[str, Any]:
        try:
            if data.has_schema:
                types = types_as_read(unit, data, target)
                entries = write_typed_graph(Request(sources, types, unit, tuple(kinds), as_of, folder, store, pool))
            else:
                as_read = pair_columns.settings_for(unit, data, target)
                entries = _write_graph(sources, as_read, unit, kinds, folder, store, pool)
        except InputError:
            sources.check_unchanged(states, store, pool)  # a file that is still being written explains most faults
            raise
        sources.check_unchanged(states, store, pool)
        return entries | {"readers_version": READERS_VERSION}

    inputs = {"version": ALGORITHM_VERSION, "content": sources.content(states), "dangling": data.dangling}
    inputs |= _typed_inputs(data, as_of) if data.has_schema else _plain_inputs(sources)
    # Only where they are not the defaults, so that the stages of the first release keep their names.
    inputs |= {"labels": kinds} if kinds != label_kinds(Job.task) else {}
    inputs |= {"unit": unit} if unit != NODES else {}
    inputs |= {"target": _without_paths(target)} if target else {}
    inputs |= {"passed_over": passed_over} if passed_over else {}
    stage = store.build("ingest", inputs, write, lambda folder: is_read_right(folder, sources))
    _make_arrays(StoredGraph.open(stage.folder))
    release_memory()
    return stage


def _plain_inputs(sources: Sources) -> dict[str, Any]:
    inputs: dict[str, Any] = {"edges": identifying(sources.data.edge_table) | {"path": None}}
    inputs["nodes"] = _node_inputs(sources.node_settings)
    inputs |= {"degrees": True} if sources.data.degrees else {}
    return inputs | ({"finds_dates": True} if _finds_dates(sources) else {})


def _typed_inputs(data: DataSettings, as_of: AsOf) -> dict[str, Any]:
    types, nodes = GraphTypes.of(data), {}
    for name, each in types.nodes.items():
        with naming(types.node_key(name)):
            nodes[name] = _node_inputs(replace(each, embedding=None))
    edges = {name: identifying(each) | {"path": None} for name, each in types.edges.items()}
    return {"types": [TYPED_VERSION, nodes, edges], "as_of": as_of, "finds_dates": data.ranks_numbers}


def _node_inputs(nodes: NodeSettings) -> dict[str, Any]:
    if nodes.text_model:
        nodes = replace(nodes, text_model=model_identity(nodes.text_model))
    return identifying(nodes) | {"path": None}


def _without_paths(target: TargetSettings) -> dict[str, Any]:
    return {key: value for key, value in identifying(target).items() if key != "negatives"} | {"path": None}


def _make_arrays(graph: StoredGraph) -> None:
    """Once here, rather than by every worker that next needs them."""
    graph.topology()
    if graph.holds_out_edges:
        graph.topology(all_edges=True)
    if not graph.examples_are_nodes:
        graph.pairs()
    for table in [each.table for each in graph.schema.edges] if graph.schema else [graph.edge_table()]:
        if table:
            table.rows()


def _finds_dates(sources: Sources) -> bool:
    """`features: auto` has always passed over dates, so it takes them only in a job with one of the newer scalings."""
    return sources.data.ranks_numbers and sources.node_settings.features == AUTO


def _write_graph(
    sources: Sources,
    settings: EdgeSettings,
    unit: Unit,
    kinds: Sequence[str],
    folder: Path,
    store: StageStore,
    pool: Executor,
) -> dict[str, Any]:
    data, target, scratch = sources.data, sources.target, folder / "scratch"
    scratch.mkdir()
    edge_table, node_table = sources.open(scratch, pool)
    tables = None
    if pair_columns.goes_by_rows(settings, unit):
        tables = _pair_tables(sources, edge_table, settings, unit, scratch, pool)
    ends = tables.edges[1] if tables else edge_columns(edge_table, settings)
    roles = _node_roles(sources, node_table) if node_table else None
    _check_size(edge_table, ends, node_table, roles, data, folder)

    targets = None
    if target and unit == NODES:
        targets = TargetRows.read(sources.open_target(target, scratch, pool), target, kinds, scratch, pool)
    if node_table and roles:
        chunks = scan_nodes(node_table, roles, scratch, pool)
        nodes, order = gather_nodes(node_table, roles, sources.node_settings, chunks, kinds)
    else:
        nodes = _named_nodes(edge_table, ends, targets, tables, kinds, scratch, pool)
    IdIndex.write(scratch, nodes.ids, nodes.keys)
    if targets:
        nodes = targets.label(nodes, IdIndex.open(scratch), data.dangling, folder)
    release_memory()

    if tables:
        reader = RowReader(nodes.ids, data.dangling, scratch, pool)
        stored = RowStore(settings, target, kinds, nodes.keys, reader, folder).store(unit, tables)
    else:
        stored = StoredRows(store_edges(edge_table, ends, data, nodes.ids, scratch, folder, pool))
    if node_table and roles and roles.features:
        whole = date_columns(node_table, roles.dates, chunks, order, scratch)
        if model := sources.node_settings.text_model:
            whole += [embedded_column(name, model, chunks, order, store, pool) for name in roles.embedded]
        whole += degree_columns(stored.edges, scratch) if data.degrees else []
        features = store_features(roles.spilled, chunks, whole, order, FeatureOwners.of(nodes), scratch, folder, pool)
    else:
        features = store_degree_features(stored.edges.in_degrees, stored.edges.out_degrees, nodes, folder)
    _write_nodes(nodes, stored, unit, folder)
    shutil.rmtree(scratch)

    report = report_of(nodes, stored, features)
    for section, entries in column_report(edge_table, ends, node_table, roles).items():
        report[section] |= entries
    manifest = manifest_of(nodes, stored, features, unit, settings)
    return manifest | {"report": report}


def _pair_tables(
    sources: Sources, edges: Table, settings: EdgeSettings, unit: Unit, scratch: Path, pool: Executor
) -> PairTables:
    rows = edges, pair_columns.edge_row_columns(edges, settings, sources.passed_over)
    return PairTables(rows, *pair_columns.open_target_tables(sources, rows, unit, scratch, pool))


def _node_roles(sources: Sources, table: Table) -> NodeColumns:
    roles = node_columns(table, sources.node_settings, finds_dates=_finds_dates(sources))
    # In a pair task the nodes' labels and splits are not read. They are no features either.
    return replace(roles, label=None, split=None, masks=(), time=None) if sources.for_pairs else roles


def _named_nodes(
    edges: Table,
    ends: EdgeColumns,
    targets: TargetRows | None,
    tables: PairTables | None,
    kinds: Sequence[str],
    scratch: Path,
    pool: Executor,
) -> Nodes:
    """Without a node table, the nodes are those that the edges and the target table name."""
    ids, id_types = named_ids(edges, ends, scratch, pool)
    if not len(ids):
        raise InputError(f"{edges.name} has no edges, and there is no node table. Export it again.")
    if targets:
        ids = with_target_ids(ids, targets.by_id.ids, targets.name, "target.id")
        id_types |= targets.by_id.id_types
    elif tables and tables.target:
        more, more_types = named_ids(*tables.target, scratch, pool)
        ids = with_target_ids(ids, more, tables.target[0].name, "target.src and target.dst")
        id_types |= more_types
    limits.check_size(edges.name, scratch, nodes=len(ids))
    return Nodes.unlabelled(ids.take(sort_order(ids)), id_types, kinds)


def _write_nodes(nodes: Nodes, stored: StoredRows, unit: Unit, folder: Path) -> None:
    columns = {"id": in_user_type(nodes.ids, nodes.id_types), "key": nodes.keys}
    if stored.examples:
        columns["split"] = stored.examples.node_splits(len(nodes.ids), unit)
    else:
        columns |= {"label": nodes.labels.as_column(), "split": nodes.splits}
    write_columns(folder / NODES_FILE, columns | ({} if stored.sides is None else {"side": stored.sides}))


def _check_size(
    edges: Table, ends: EdgeColumns, nodes: Table | None, roles: NodeColumns | None, data: DataSettings, folder: Path
) -> None:
    count = width = id_bytes = 0
    if nodes and roles:
        count, width = nodes.rows, raw_width(nodes, roles.features)
        ids = nodes.sample([roles.id], rows=100)[roles.id]
        id_bytes = int(pc.mean(pc.binary_length(ids)).as_py() or 0) if is_text(ids.type) else 0
    name = edges.name if nodes is None or nodes.name == edges.name else f"{nodes.name} with {edges.name}"
    rows = edges.rows * (2 if data.edge_table.undirected else 1)
    limits.check_size(name, folder, nodes=count, id_bytes=id_bytes, width=width, edges=rows, weights=bool(ends.weight))
