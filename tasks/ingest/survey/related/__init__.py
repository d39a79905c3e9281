"""A first look at a team's related tables: the types, keys and times of a typed job."""

import os
from collections.abc import Sequence
from dataclasses import replace

from halograph.storage.errors import InputError
from halograph.storage.pairs import LINKS, NODES
from halograph.tasks.ingest import names
from halograph.tasks.ingest.labels.guess import guess_labels
from halograph.tasks.ingest.readers.tables import TARGET
from halograph.tasks.ingest.survey.node_settings import may_have_gaps, task_for
from halograph.tasks.ingest.survey.proposal import GUESS, Choices, Proposal
from halograph.tasks.ingest.survey.related.entries import EDGE_TYPES, FEATURE_KEYS, NODE_TYPES, Entries
from halograph.tasks.ingest.survey.related.files import Found, find_tables, short
from halograph.tasks.ingest.survey.related.tables import RelatedTables, is_split_file
from halograph.tasks.ingest.survey.related.target import Target, locate_target, possible_targets, target_in
from halograph.tasks.ingest.survey.related.times import TableTimes, find_times
from halograph.tasks.ingest.survey.roles import Opener
from halograph.trainer.objectives import example_unit


def propose_related(proposal: Proposal, paths: Sequence[str], opener: Opener) -> bool:
    """False, with nothing proposed, where the files are those of a plain job."""
    choices = opener.choices
    if choices.target is None and len(paths) < 3 and not (len(paths) == 1 and os.path.isdir(paths[0])):
        return False
    try:
        found = find_tables(paths, opener)
    except InputError:
        if choices.target is not None:
            raise
        return False  # such as a file that holds a whole graph; a plain job says what is wrong with any other
    chosen = None if choices.target is None else locate_target(found, choices.target, opener)
    if chosen is None and len(found.tables) - len(found.aside) < 3 and not _has_tasks(found):
        return False
    related = RelatedTables.of(found, choices)
    if chosen is None and not related.need_types(example_unit(proposal.task) == NODES):
        return False

    candidates = [chosen] if chosen else possible_targets(related, choices)
    target = target_in(related, candidates[0], choices) if len(candidates) == 1 else None
    if target is None:
        _offer(proposal, related, candidates, choices)
    elif target.unit == LINKS and choices.label:
        raise InputError(f"--label names {choices.label!r}, but links have no labels. Leave it out, or change --task.")
    types = _types(related, target, proposal.notes, choices)
    proposal.notes += [f"Left out: {each}" for each in found.left_out]
    _propose_types(proposal, related, types, target, choices)
    _propose_policies(proposal, related, types, target)
    return True


def _has_tasks(found: Found) -> bool:
    return len(found.tables) - len(found.aside) == 2 and bool(found.aside)


def _types(related: RelatedTables, target: Target | None, notes: list[str], choices: Choices) -> list[str]:
    """The tables that make the graph. `notes` is told of the others."""
    types, others = [], dict[str, list[str]]()
    for name, sample in related.samples.items():
        if target and name == target.table:
            continue
        if name in related.aside:
            reason = "of a subfolder with several tables, only the target is read"
        elif related.holds_labels(name, choices.label):
            reason = "labels, which as features would leak"
        elif is_split_file(name) and not related.is_referred_to(name) and not (target and target.type == name):
            reason = "named like one split; put all rows in one table, with a column `split`"
        elif not related.is_joined(name):
            reason = "no key was found that joins it to another table"
        else:
            types.append(name)
            continue
        folder = os.path.basename(os.path.dirname(sample.path)) + "/"
        others.setdefault(reason, []).append(folder if name in related.aside else short(sample.path))
    if not any(related.references(name) for name in types):
        shown = names.listing([short(sample.path) for sample in related.samples.values()])
        raise InputError(
            f"No column of {shown} holds the ids of another of these tables, so no job was written. Add the tables "
            "that their keys name, with the same ids."
        )
    notes += [f"Left out: {', '.join(dict.fromkeys(found))} ({reason})." for reason, found in others.items()]
    return types


def _propose_types(
    proposal: Proposal, related: RelatedTables, types: list[str], target: Target | None, choices: Choices
) -> None:
    learned = target.type if target and target.unit != NODES else None
    is_node_target = [target.type] if target and target.unit == NODES else []
    edges = [name for name in types if name == learned or (related.holds_edges(name) and name not in is_node_target)]
    rests = {name: related.rest(name) for name in types}
    if target and target.table:
        rests[target.table] = related.samples[target.table].without([each.column.name for each in target.keys])
    times = find_times({name: rest.without(_chosen_label(rest.table.columns, choices)) for name, rest in rests.items()})
    of_examples = times.pop(target.table) if target and target.table else TableTimes()
    entries = Entries(proposal, related, times, _timed(related, times, edges), target, choices)
    if target:
        if target.unit == LINKS and choices.task is None:
            proposal.set("task", "link_prediction", f"{GUESS}; {target.type} has pairs, and no label")
        proposal.set(f"{TARGET}.type", target.type)
    for name in types:
        (entries.add_edges if name in edges else entries.add_nodes)(name)
    if target and target.table:
        entries.add_examples(target, of_examples)


def _chosen_label(columns: Sequence[str], choices: Choices) -> list[str]:
    return [columns[at] for at in names.matches(columns, choices.label)] if choices.label else []


def _timed(related: RelatedTables, times: dict[str, TableTimes], edges: list[str]) -> frozenset[str]:
    """The types with a time of their own, and the node types that refer to one with a time."""
    timed = {name for name, found in times.items() if found.own}
    waiting = [name for name in times if name not in timed and name not in edges]
    while more := {x for x in waiting if x not in timed and any(each.to in timed for each in related.references(x))}:
        timed |= more
    return frozenset(timed)


def _propose_policies(proposal: Proposal, related: RelatedTables, types: list[str], target: Target | None) -> None:
    references = [*(each for name in types for each in related.references(name)), *(target.keys if target else ())]
    lost = {f"{each.column.table}.{each.column.name}": each.dangling for each in references if each.dangling}
    for name in (name for name in types if proposal.section(f"{EDGE_TYPES}.{name}")):  # an edge needs both its ends
        lost |= {
            f"{name}.{x.column.name}": x.column.gaps + x.dangling for x in related.references(name) if x.column.gaps
        }
    if lost:
        proposal.set(
            "data.dangling", "drop", f"{sum(lost.values()):,} keys name no row, in {names.listing(list(lost), 4)}"
        )
    sections = {
        name: proposal.section(f"{NODE_TYPES}.{name}") | proposal.section(f"{EDGE_TYPES}.{name}") for name in types
    }
    with_features = [name for name in types if any(sections[name].get(key) for key in FEATURE_KEYS)]
    if gappy := [name for name in with_features if may_have_gaps(related.rest(name))]:
        proposal.set("data.fill", "mean", f"for any missing feature values, as in {names.listing(gappy, 3)}")


def _offer(proposal: Proposal, related: RelatedTables, candidates: list[str], choices: Choices) -> None:
    """Where the target is unclear, the job is written without one, and lists those that it could have."""
    for name in candidates:
        target = target_in(related, name, replace(choices, label=None))
        settings = {"type": target.type}
        if target.table and related.holds_labels(name, choices.label):
            sample, label = related.samples[name], related.facts(name)[0]
            task = choices.task or task_for(guess_labels(sample.piece(label))[0].kind, NODES)
            settings |= {"path": sample.path} | ({} if task == proposal.task else {"task": task})
        proposal.targets.append(settings)
