"""Which of a type's keys a task has a use for. The others are refused."""

from dataclasses import replace

from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.storage.settings.data import DataSettings, TableSettings, TargetSettings
from halograph.storage.settings.fields import require
from halograph.storage.settings.graph_types import GraphTypes, check_type_names, naming
from halograph.tasks.ingest.pairs.columns import NODE_EXAMPLE_KEYS, check_target, refuse_keys, settings_for

AsOf = str | int | float | None
_EXAMPLE_KEYS = ("label", "split", *NODE_EXAMPLE_KEYS)
DATE_KEYS = ("val_from", "test_from")


def check_keys(unit: Unit, data: DataSettings, target: TargetSettings | None, as_of: AsOf) -> None:
    """Of any job, plain or typed."""
    if target and not data.is_typed:
        refuse_keys(target, "target", ("type",), "the job has no data.node_types or data.edge_types", "Leave it out.")
    if not data.has_times:
        untimed = "no table of the graph has a `time`"
        require(as_of is None, "predict.as_of", as_of, f"left out, as {untimed}")
        if target:
            refuse_keys(target, "target", DATE_KEYS, untimed, "Name one, or split by shares.")
    require(as_of is None or unit != EDGES, "predict.as_of", as_of, "left out, as each edge is scored at its own time")
    if data.has_schema:
        types_as_read(unit, data, target)
    else:
        settings_for(unit, data, target)


def types_as_read(unit: Unit, data: DataSettings, target: TargetSettings | None) -> GraphTypes:
    """The job's types, without the roles that this task does not read and without learned vectors."""
    if data.is_typed:
        check_type_names(data)
    if target:
        check_target(unit, target)
    types = GraphTypes.of(data)
    learned = types.learned(target, of_nodes=unit == NODES)
    has_own_table = bool(target and target.path) and unit != LINKS
    by_dates = [key for key in DATE_KEYS if target and getattr(target, key) is not None]
    elsewhere = "the examples come from target.path" if has_own_table else f"what is learned is {learned}"
    nodes, edges = {}, {}
    for name, node in types.nodes.items():
        if unit != NODES or name != learned or has_own_table:
            # In a plain job, these two keep a column out of the features.
            keys = NODE_EXAMPLE_KEYS if types.is_plain else _EXAMPLE_KEYS
            refuse_keys(node, types.node_key(name), keys, elsewhere, "Leave it out.")
        elif by_dates:
            _refuse_other_rules(node, types.node_key(name), by_dates[0])
        nodes[name] = replace(node, embedding=None)
    for name, edge in types.edges.items():
        if unit != NODES and name == learned:
            with naming(types.edge_key(name)):
                read = settings_for(unit, DataSettings(edges=edge), target)
            edge = replace(edge, label=read.label, split=read.split)
            if by_dates and not has_own_table:
                _refuse_other_rules(edge, types.edge_key(name), by_dates[0])
                edge = replace(edge, split=None)
        else:
            refuse_keys(edge, types.edge_key(name), _EXAMPLE_KEYS, elsewhere, "Leave it out.")
            edge = replace(edge, label=None, split=None)
        edges[name] = edge
    if target and by_dates and has_own_table:
        _refuse_other_rules(target, "target", by_dates[0])
    return replace(types, nodes=nodes, edges=edges)


def _refuse_other_rules(settings: TableSettings, key: str, date_key: str) -> None:
    rules = ("split", "split_time", "split_shares", "stratify")
    refuse_keys(settings, key, rules, f"target.{date_key} decides the split", "Keep one of them.")
