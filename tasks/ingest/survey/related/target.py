"""What a job on related tables learns: a table of examples, a column of some type, or a type's links."""

import os
from dataclasses import dataclass

from halograph.storage.errors import InputError
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.tasks.ingest import names
from halograph.tasks.ingest.survey.node_settings import is_label_name
from halograph.tasks.ingest.survey.proposal import Choices
from halograph.tasks.ingest.survey.related.files import Found, open_table, short
from halograph.tasks.ingest.survey.related.keys import Reference, likeliest_references
from halograph.tasks.ingest.survey.related.tables import RelatedTables
from halograph.tasks.ingest.survey.roles import Opener
from halograph.trainer.objectives import example_unit


@dataclass(frozen=True)
class Target:
    type: str
    unit: Unit
    table: str | None = None  # of the examples, if they have their own
    keys: tuple[Reference, ...] = ()  # of that table: an id, or two ends


def locate_target(found: Found, given: str, opener: Opener) -> str:
    """The name of the table that `--target` means. A file that is not among the tables yet is added."""
    if given in found.tables and given not in found.aside:
        return given
    folders = ["", *dict.fromkeys(os.path.dirname(sample.path) for sample in found.tables.values())]
    paths = [given] if "://" in given else [os.path.join(folder, given) for folder in folders]
    path = next((path for path in paths if "://" in path or os.path.exists(path)), None)
    if path is None and given in found.tables:
        return given
    if path is None:
        raise InputError(
            f"--target is {given!r}, which is neither a file nor one of the tables: "
            f"{names.listing(list(found.tables))}."
        )
    for name, sample in found.tables.items():
        if os.path.realpath(sample.path) == os.path.realpath(path):
            return name
    found.aside.append(found.add(open_table(path, opener)))
    return found.aside[-1]


def possible_targets(related: RelatedTables, choices: Choices) -> list[str]:
    """The tables that could be meant, where `--target` names none."""
    unit = example_unit(choices.task) if choices.task else None
    inside = [name for name in related.samples if name not in related.aside and related.is_joined(name)]
    edges = [name for name in inside if related.holds_edges(name)]
    if unit == LINKS:
        edges = edges or [name for name in inside if related.may_be_edges(name)]
        return [name for name in edges if related.samples[name].named(names.SPLITS)] or edges
    of_labels = [name for name in related.samples if related.holds_labels(name, choices.label)]
    tables = [name for name in inside if related.may_be_edges(name)] if unit == EDGES else [*inside, *of_labels]
    tables = [name for name in dict.fromkeys(tables) if unit != NODES or name not in edges]
    if choices.label:
        found = [name for name in tables if names.matches(list(related.rest(name).values), choices.label)]
        if not found:
            raise InputError(
                f"--label names {choices.label!r}, which is no column of {names.listing(tables) or 'any table'}, or "
                "only a key. Correct it, or name the table of labels with --target."
            )
        return found
    found = [name for name in tables if name in of_labels]
    found = found or [name for name in tables if any(map(is_label_name, related.facts(name)))]
    return found or (
        edges if len(edges) == 1 and unit != NODES and related.samples[edges[0]].named(names.SPLITS) else []
    )


def target_in(related: RelatedTables, table: str, choices: Choices) -> Target:
    unit = example_unit(choices.task) if choices.task else None
    sample = related.samples[table]
    if table in related.aside or related.holds_labels(table, choices.label) or not related.is_joined(table):
        return _with_own_table(related, table, unit or NODES, choices)
    if unit is None and related.holds_edges(table):
        unit = EDGES if choices.label or any(map(is_label_name, related.facts(table))) else LINKS
    if unit in (EDGES, LINKS) and not related.may_be_edges(table):
        keys = names.listing([each.column.name for each in related.references(table)]) or "none"
        raise InputError(
            f"--task {choices.task} learns from a table with two keys, to which nothing refers. {short(sample.path)} "
            f"is none: its keys are {keys}. Name another with --target, or leave out --task."
        )
    return Target(table, unit or NODES)


def _with_own_table(related: RelatedTables, table: str, unit: Unit, choices: Choices) -> Target:
    """Its keys may be too few to prove themselves, but one of them must be what the examples are about."""
    sample = related.samples[table]
    ids = [each for name, each in related.keys.ids.items() if name != table and name not in related.aside]
    columns = [each for each in related.columns[table] if not names.matches([each.name], choices.label or "")]
    columns = [each for each in columns if not choices.id or names.matches([each.name], choices.id)] or columns
    keys = likeliest_references(columns, [each for each in ids if related.is_joined(each.table)])
    if not keys or (unit != NODES and len(keys) < 2):
        raise InputError(
            f"{short(sample.path)} has no {'column' if unit == NODES else 'two columns'} with the ids of another "
            f"table, so no job was written. It has {names.listing(sample.table.columns)}. Export it with the same ids."
        )
    if unit == NODES:
        return Target(keys[0].to, unit, table, (keys[0],))
    for name in (name for name in related.samples if name != table and name not in related.aside):
        for ends in (keys[:2], keys[1::-1]) if related.may_be_edges(name) else ():
            ends = (
                sorted(ends, key=lambda x: sample.table.columns.index(x.column.name))
                if ends[0].to == ends[1].to
                else ends
            )
            if [each.to for each in related.references(name)] == [each.to for each in ends]:
                return Target(name, unit, table, tuple(ends))
    raise InputError(f"{short(sample.path)} joins {keys[0].to} and {keys[1].to}, but no table of edges does. Add one.")
