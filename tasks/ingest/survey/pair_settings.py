"""The settings of a task on links or edges: the ends, the relation, the split, the label and the features."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.pairs import LINKS, Unit
from halograph.storage.settings.data import EdgeSettings
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import looks_numeric, one_column
from halograph.tasks.ingest.edge_hints import declared_direction
from halograph.tasks.ingest.ids import join_ids
from halograph.tasks.ingest.labels.guess import are_too_many
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey.column_kinds import DATES, kind_of
from halograph.tasks.ingest.survey.edge_settings import ENOUGH_PAIRS, propose_weight, sounds_mutual
from halograph.tasks.ingest.survey.giveaways import Series, gives_away
from halograph.tasks.ingest.survey.id_spaces import Collision, count_returned, find_collision
from halograph.tasks.ingest.survey.links import Link, find_link, mismatch, possible_ends
from halograph.tasks.ingest.survey.node_settings import as_ranges, choose_label, plain_columns, propose_features
from halograph.tasks.ingest.survey.pair_roles import PairFiles
from halograph.tasks.ingest.survey.proposal import GUESS, SCALING, Choices, Proposal
from halograph.tasks.ingest.survey.samples import Sample
from halograph.tasks.ingest.times import read_times
from halograph.tasks.ingest.values import is_text, without_gaps

_RELATIONS = ("relation", "predicate", "rel", "relationship", "relationtype", "edgetype", "reltype", "type", "kind")
_SURE_RELATIONS = _RELATIONS[:2]
_LABELS = tuple(name for name in names.LABELS if name not in names.TARGETS)  # a `target` is more often an end
_REPEATS_OF_EVENTS = 0.2  # of the rows
_TIME = re.compile(r"time|timestamp|ts|date|datetime")


@dataclass(frozen=True)
class _Ends:
    """Of the rows that have both, as places among the distinct ids."""

    src: NDArray[np.int32]
    dst: NDArray[np.int32]
    ids: pa.Array

    @classmethod
    def of(cls, edges: Sample, link: Link) -> Self:
        """Not by the sample: the first rows of a table that is sorted by source have few of their reverses."""
        src, dst = edges.all_ids(link.src)[0], edges.all_ids(link.dst)[0]
        encoded = pc.dictionary_encode(join_ids([src, dst]))
        first, second = np.split(encoded.indices.fill_null(-1).to_numpy(), [len(src)])
        kept = (first >= 0) & (second >= 0)
        return cls(first[kept], second[kept], encoded.dictionary)


def propose_pairs(proposal: Proposal, files: PairFiles, choices: Choices, unit: Unit) -> list[Sample]:
    """Returns the tables that the job reads."""
    edges, target = files.edges, files.target
    _check_inputs(files, choices, unit)
    chosen = [] if target else _named(edges, choices.label)
    nodes = _node_table(files.nodes)
    taken = [*chosen, *edges.named((*names.SPLITS, *_LABELS, *_RELATIONS))]
    link = find_link(possible_ends(edges, taken, by_values=nodes is None), nodes, choices.id)
    if {link.src, link.dst} & set(chosen):
        raise InputError(f"--label names {chosen[0]!r} of {edges.table.name}, which is an edge's end. Name another.")
    ends = _Ends.of(edges, link)
    collision = find_collision(ends.src, ends.dst, ends.ids, (link.src, link.dst))
    if nodes and link.checked and link.kept < 1:
        nodes = _with_some_ends(edges, nodes, link, collision)

    tables = {key: sample for key, sample in ((EDGES, edges), (NODES, nodes), (TARGET, target)) if sample}
    for key, sample in tables.items():
        proposal.set_table(key, sample)
    if len(files.nodes) > bool(nodes):
        proposal.remarks[f"{EDGES}.path"] = "a node table that holds only ids is not needed"
    _propose_ends(proposal, edges, link, collision)
    rest = edges.without([link.src, link.dst])
    if unit == LINKS:
        _propose_links(proposal, rest, link, ends, collision)
    else:
        _propose_labelled(proposal, rest, link, target, choices)
    if nodes and link.id:
        _propose_nodes(proposal, nodes, link, unit)
    if unit == LINKS:
        _propose_scored(proposal, files)
    return [*tables.values(), *files.negatives[:1]]


def _check_inputs(files: PairFiles, choices: Choices, unit: Unit) -> None:
    if not any(map(len, files.edges.values.values())):
        raise InputError(f"{files.edges.table.name} has no rows. Export it again.")
    if unit == LINKS and choices.label:
        raise InputError(
            f"--label names {choices.label!r}, but links have no labels: every row is a link that exists. Leave it "
            "out, or predict that column with --task edge_classification or --task edge_regression."
        )
    if choices.id and not files.nodes:
        raise InputError(f"--id names a column of a node table, and {files.edges.table.name} holds only edges.")


def _node_table(tables: list[Sample]) -> Sample | None:
    telling = [table for table in tables if len(table.free) > 1] if len(tables) > 1 else tables
    if len(telling) > 1:
        raise InputError(
            f"{names.listing([table.table.name for table in telling], 5)} each seem to hold nodes, and a job reads one "
            "such table. Put their rows in one, under ids that differ, such as 'u7' and 'i7'. Or name the edge table "
            "alone."
        )
    return telling[0] if telling else None


def _with_some_ends(edges: Sample, nodes: Sample, link: Link, collision: Collision | None) -> Sample | None:
    """The node table, if it is of use although it lacks some of the ends."""
    if collision and len(nodes.free) < 2:
        return None
    if collision:
        raise InputError(
            f"{link.src!r} and {link.dst!r} of {edges.table.name} seem to be different kinds of node, as "
            f"{collision.sign}, and {nodes.table.name} does not have them all, so no job was written. Put both kinds "
            f"in one node table and {collision.advice}. Or name the other kind's table too, for a typed job, or the "
            "edge table alone."
        )
    if link.kept < 0.5:
        raise mismatch(edges, nodes, link)
    return nodes


def _propose_ends(proposal: Proposal, edges: Sample, link: Link, collision: Collision | None) -> None:
    proposal.set(f"{EDGES}.src", edges.reference(link.src), None if names.plain(link.src) in names.SOURCES else GUESS)
    proposal.set(f"{EDGES}.dst", edges.reference(link.dst))
    if collision:
        shared = f"{collision.shared:,} ids are in src too"
        proposal.remarks[f"{EDGES}.dst"] = f"{shared}; if these are other things, {collision.advice}"


def _propose_nodes(proposal: Proposal, nodes: Sample, link: Link, unit: Unit) -> None:
    node_id = str(link.id)
    proposal.set(f"{NODES}.id", nodes.reference(node_id), None if names.plain(node_id) in names.IDS else GUESS)
    if unit == LINKS:  # whether degrees help to find links is left to `model.type: auto`
        propose_features(proposal, nodes, node_id, None, otherwise="each node gets a learned vector", degrees=False)
    else:
        propose_features(proposal, nodes, node_id, None)
    if link.checked and link.kept < 1:
        proposal.set("data.dangling", "drop", f"about {1 - link.kept:.1%} of edges name an unknown node, or none")


def _propose_scored(proposal: Proposal, files: PairFiles) -> None:
    if files.target:
        proposal.remarks[f"{TARGET}.path"] = f"{GUESS}; these pairs are scored, and not learned from"
    if files.negatives:
        others = names.listing([sample.table.name.rpartition("/")[2] for sample in files.negatives[1:]])
        remark = f"{GUESS}; held-out links are ranked against these pairs" + (f"; or take {others}" if others else "")
        proposal.set(f"{TARGET}.negatives", files.negatives[0].path, remark)


# Links


def _propose_links(proposal: Proposal, rest: Sample, link: Link, ends: _Ends, collision: Collision | None) -> None:
    relation, time = _find_relation(rest, link), _find_time(rest)
    is_strict = _are_events(ends) and _splits_follow(rest, time)
    if declared := declared_direction(rest.values):
        proposal.set(f"{EDGES}.undirected", declared.undirected, f"the column {declared.column!r} says so")
    elif relation or collision or not np.isin(ends.dst, ends.src, kind="table").any():
        proposal.set(f"{EDGES}.undirected", False, "each src is offered new values of dst")
    else:
        proposal.set(f"{EDGES}.undirected", *_are_links_mutual(rest, link, ends))
    if relation:
        guess = "" if names.plain(relation) in _SURE_RELATIONS else f"{GUESS}; "
        proposal.set(f"{EDGES}.relation", rest.reference(relation), f"{guess}each link's type")
    elif not is_strict:  # where examples have times, edges take no weights
        propose_weight(proposal, rest)
    _propose_time(proposal, rest, time, is_strict=is_strict)
    propose_pair_split(proposal, rest, time)
    if labels := rest.named(_LABELS):
        proposal.remarks[f"{EDGES}.path"] = f"every row counts as a link that exists, whatever its {labels[0]!r}"
    _offer_features(proposal, rest.without([relation, time, proposal.values.get(f"{EDGES}.weight")]))


def _are_links_mutual(rest: Sample, link: Link, ends: _Ends) -> tuple[bool, str]:
    differ = ends.src != ends.dst
    pairs, returned = count_returned(ends.src[differ], ends.dst[differ])
    same = "(a, b) and (b, a) are one link"
    if pairs and returned == pairs:
        return True, f"every link has its reverse, so {same}"
    written_once = not returned and pairs >= ENOUGH_PAIRS
    if (written_once or sounds_mutual(rest, link)) and not rest.table.directed:
        return True, f"{GUESS}; {same}"
    return False, f"{GUESS}; true if {same}"


def _find_relation(rest: Sample, link: Link) -> str | None:
    """By its name, or as the words between the ends of triples such as `ann likes bo`."""
    first, last = (rest.table.columns.index(name) for name in (link.src, link.dst))
    between = [name for name in rest.table.columns[first + 1 : last] if name in rest.values and last == first + 2]
    between = [name for name in between if names.plain(name) not in (*names.SPLITS, *_LABELS)]
    named = sorted(rest.named(_RELATIONS), key=lambda name: _RELATIONS.index(names.plain(name)))
    for name in (*named, *(name for name in between if not looks_numeric(rest.values[name]))):
        values = rest.values[name]
        if pa.types.is_nested(values.type) or _has_gaps(values) or declared_direction({name: values}):
            continue
        distinct = len(values.unique())
        if names.plain(name) in _SURE_RELATIONS and not rest.is_whole:  # it may be sorted by relation
            return name
        if distinct > 1 and not are_too_many(distinct, len(values)) and kind_of(rest, name) != DATES:
            return name
    return None


def _offer_features(proposal: Proposal, rest: Sample) -> None:
    """Where they would only travel with messages, they rule out the layers that usually do best."""
    if found := plain_columns(rest.without(rest.named((*names.SPLITS, *_LABELS))))[0]:
        proposal.set(f"{EDGES}.features", [], f"could be {names.listing(found, 5)}, which only attention layers use")


# Labelled edges


def _propose_labelled(proposal: Proposal, rest: Sample, link: Link, target: Sample | None, choices: Choices) -> None:
    if declared := declared_direction(rest.values):
        proposal.set(f"{EDGES}.undirected", declared.undirected, f"the column {declared.column!r} says so")
        rest = rest.without([declared.column])
    else:
        mutual = sounds_mutual(rest, link)
        proposal.set(f"{EDGES}.undirected", mutual, f"{GUESS}; true if it means nothing which end comes first")
    table = rest
    if target:
        proposal.remarks[f"{TARGET}.path"] = "the predictions have a row for each row of this table"
        pair = (
            link
            if {link.src, link.dst} <= set(target.values)
            else find_link(possible_ends(target, [], by_values=True), None, None)
        )
        proposal.set(f"{TARGET}.src", target.reference(pair.src))
        proposal.set(f"{TARGET}.dst", target.reference(pair.dst))
        table = target.without([pair.src, pair.dst])
    time = _find_time(table.without(_named(table, choices.label)))
    label, guess = choose_label(proposal, table.without([time]), None, choices)
    assert label is not None  # with a task, and no node table, it is found or asked for
    _propose_time(proposal, table, time, is_strict=target is None and _splits_follow(table, time))
    propose_pair_split(proposal, table, time)
    if target:
        _offer_features(proposal, rest)
    else:
        labels = Series.of(table.piece(label), as_classes=guess is None or guess.classes > 0)
        if labels and guess and (blanks := guess.settings.get("unlabelled")):
            is_blank = pc.is_in(table.values[label].cast(pa.string()), pa.array(map(str, blanks), pa.string()))
            labels = replace(labels, values=np.where(is_blank.to_numpy(zero_copy_only=False), np.nan, labels.values))
        propose_edge_features(proposal, rest.without([label, time, *rest.named(names.SPLITS)]), labels)


def _named(sample: Sample, given: str | None) -> list[str]:
    return [one_column(sample.table, given, "label", "Correct --label.")] if given else []


def propose_edge_features(proposal: Proposal, rest: Sample, labels: Series | None) -> None:
    key, (usable, categories) = rest.table.key, plain_columns(rest)
    series = {name: Series.of(rest.piece(name), as_classes=name in categories) for name in usable}
    leaks = [name for name, feature in series.items() if feature and labels and gives_away(feature, labels)]
    other_labels = [name for name in rest.named(names.LABELS) if name in usable and name not in leaks]
    features = [name for name in usable if name not in (*leaks, *other_labels)]
    reasons = {
        "for giving the label away": leaks,
        "for being named like a label": other_labels,
        "as neither numbers nor categories": [name for name in rest.free if name not in usable],
    }
    remarks = [f"left out {reason}: {names.listing(found)}" for reason, found in reasons.items() if found]
    if features or remarks:
        proposal.set(f"{key}.features", as_ranges(rest, features), "; ".join(remarks))
    if categories := [name for name in categories if name in features]:
        proposal.set(f"{key}.categories", [rest.reference(name) for name in categories], "codes, not amounts")
    if features:
        proposal.set("data.normalize", *SCALING)


# Splits


def _find_time(rest: Sample) -> str | None:
    """A column with gaps cannot decide the split."""
    whole = [name for name in rest.free if not _has_gaps(rest.values[name])]
    whole.sort(key=lambda name: not _TIME.fullmatch(names.plain(name)))
    for name in whole:
        values = rest.values[name]
        if pa.types.is_nested(values.type) or len(values.unique()) < 3:
            continue
        if kind_of(rest, name) == DATES or (_TIME.fullmatch(names.plain(name)) and looks_numeric(values)):
            return name
    return None


def _are_events(ends: _Ends) -> bool:
    """Whether pairs recur, as messages do. Otherwise the training period's links make a graph that leaks nothing."""
    pairs = count_returned(ends.src, ends.dst)[0]
    return len(ends.src) - pairs > _REPEATS_OF_EVENTS * len(ends.src)


def _splits_follow(sample: Sample, time: str | None) -> bool:
    """Whether training comes first. Someone who splits at random does not ask what could be known at the time."""
    splits = sample.named(names.SPLITS)
    if time is None or not splits or not is_text(sample.values[splits[0]].type):
        return time is not None
    origin, split = sample.piece(time).origin, pc.utf8_lower(sample.values[splits[0]])
    times = read_times([(sample.values[time], origin)], origin)
    training, held_out = (
        times[pc.match_substring_regex(split, form).fill_null(False).to_numpy(zero_copy_only=False)]
        for form in ("^train", "^(val|test)")
    )
    return bool(training.max(initial=-np.inf) <= held_out.min(initial=np.inf))


def _propose_time(proposal: Proposal, sample: Sample, time: str | None, *, is_strict: bool) -> None:
    if time is None:
        return
    key, splits = sample.table.key, sample.named(names.SPLITS)
    use = f"{splits[0]!r} decides the split, and not this" if splits else "the oldest rows train, and the newest test"
    setting = "time" if is_strict or key == TARGET else "split_time"
    if is_strict:
        use = "each row sees only earlier ones; `split_time` instead only splits, and trains faster"
    elif key != TARGET:
        use += "; `time` instead also shows each row only its past"
    guess = "" if names.plain(time) in names.TIMES else f"{GUESS}; "
    proposal.set(f"{key}.{setting}", sample.reference(time), guess + use)


def propose_pair_split(proposal: Proposal, sample: Sample, time: str | None) -> None:
    key, shares = sample.table.key, list(EdgeSettings.split_shares)
    if splits := sample.named(names.SPLITS):
        proposal.set(f"{key}.split", splits[0])
    else:
        rule = f"by {time!r}" if time else "by a hash of the pair"
        proposal.set(f"{key}.split_shares", shares, f"train, val and test, {rule}")


def _has_gaps(values: pa.Array) -> bool:
    if pa.types.is_floating(values.type):
        return bool(values.null_count or pc.any(pc.is_nan(values)).as_py())
    return bool((without_gaps(values) if is_text(values.type) else values).null_count)
