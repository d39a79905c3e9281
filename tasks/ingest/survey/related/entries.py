"""The settings of one node type or edge type, or of the table of examples."""

from dataclasses import dataclass, replace

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.pairs import EDGES, LINKS, NODES
from halograph.storage.settings.data import AUTO
from halograph.tasks.ingest import names
from halograph.tasks.ingest.columns import many_columns
from halograph.tasks.ingest.readers import tables as sections
from halograph.tasks.ingest.survey.column_kinds import are_urls
from halograph.tasks.ingest.survey.edge_settings import propose_weight
from halograph.tasks.ingest.survey.giveaways import Series, gives_away
from halograph.tasks.ingest.survey.node_settings import (
    choose_label,
    plain_columns,
    propose_features,
    propose_split,
    task_for,
)
from halograph.tasks.ingest.survey.pair_settings import propose_edge_features, propose_pair_split
from halograph.tasks.ingest.survey.proposal import GUESS, Choices, Proposal
from halograph.tasks.ingest.survey.related.keys import Reference
from halograph.tasks.ingest.survey.related.tables import RelatedTables
from halograph.tasks.ingest.survey.related.target import Target
from halograph.tasks.ingest.survey.related.times import TableTimes
from halograph.tasks.ingest.survey.samples import Sample, share
from halograph.tasks.ingest.values import NUMBER, fits, is_text, to_numbers, without_gaps

NODE_TYPES, EDGE_TYPES = "data.node_types", "data.edge_types"
FEATURE_KEYS = ("features", "categories", "text", "tags", "dates")
_UNTIMED = "no time: seen as it is now"


@dataclass(frozen=True)
class Entries:
    proposal: Proposal
    related: RelatedTables
    times: dict[str, TableTimes]  # of each type
    timed: frozenset[str]  # the types that have a time, or take one
    target: Target | None
    choices: Choices

    def add_nodes(self, name: str) -> None:
        key, own_id = f"{NODE_TYPES}.{name}", self.related.keys.ids.get(name)
        rest, references = _under(key, self.related.rest(name)), self.related.references(name)
        self.proposal.set_table(key, rest)
        if own_id is None:
            self.proposal.set(f"{key}.id", None, "no column tells the rows apart, and nothing refers to them")
        else:
            repeats = f"{own_id.repeats:,} rows repeat an id, and must be removed" if own_id.repeats else None
            self.proposal.set(f"{key}.id", rest.reference(own_id.name), repeats)
        if references:
            self.proposal.set(f"{key}.references", {each.column.name: each.to for each in references})
            self.proposal.remarks |= {f"{key}.references.{each.column.name}": _evidence(each) for each in references}
        self._set_time(key, name, rest)
        rest = rest.without([self.times[name].own])
        leaks = []
        if self.target and (self.target.type, self.target.table) == (name, None):
            label, labels = self._set_label(rest, own_id.name if own_id else "")
            self._set_split(rest, label, name in self.timed, labels)
            rest = rest.without([label])
            leaks = [x for x in rest.free if labels and (each := Series.of(rest.piece(x))) and gives_away(each, labels)]
        self._set_features(
            key, rest, own_id.name if own_id else references[0].column.name, self.times[name].later, leaks
        )

    def add_edges(self, name: str) -> None:
        key, (src, dst) = f"{EDGE_TYPES}.{name}", self.related.references(name)
        src, dst = (dst, src) if names.plain(src.column.name) in names.TARGETS else (src, dst)
        rest = _under(key, self.related.rest(name))
        self.proposal.set_table(key, rest)
        for end, reference in (("src", src), ("dst", dst)):
            self.proposal.set(f"{key}.{end}", rest.reference(reference.column.name))
            self.proposal.set(f"{key}.{end}_type", reference.to, _evidence(reference))
        times, unit = self.times[name], self.target.unit if self.target and self.target.type == name else None
        if times.own:
            self.proposal.set(f"{key}.time", rest.reference(times.own), times.evidence)
        elif self.timed:
            self.proposal.remarks[f"{key}.path"] = f"{_UNTIMED}, which leaks if edges came later than their ends"
        rest = rest.without([times.own])
        has_labels = unit == EDGES and self.target is not None and self.target.table is None
        label, labels = self._set_label(rest, None) if has_labels else (None, None)
        if unit == LINKS or has_labels:
            propose_pair_split(self.proposal, rest, times.own)
        rest = rest.without([label, *rest.named(names.SPLITS)])
        if has_labels:
            propose_edge_features(self.proposal, rest, labels)
            return
        if not self.timed:  # where examples have times, edges take no weights
            propose_weight(self.proposal, rest, key)
        if unused := rest.without([self.proposal.values.get(f"{key}.weight")]).free:
            usable = [column for column in plain_columns(rest)[0] if column in unused]
            advice = f"; the model could use {names.listing(usable, 5)}" if usable else ""
            self.proposal.set(f"{key}.features", [], f"left out: {names.listing(unused)}{advice}")

    def add_examples(self, target: Target, times: TableTimes) -> None:
        assert target.table is not None
        key, sample = sections.TARGET, _under(sections.TARGET, self.related.samples[target.table])
        self.proposal.set_table(key, sample)
        self.proposal.remarks[f"{key}.path"] = "the predictions have a row for each row of this table"
        for role, reference in zip(("id",) if target.unit == NODES else ("src", "dst"), target.keys, strict=True):
            self.proposal.set(f"{key}.{role}", sample.reference(reference.column.name), _evidence(reference))
        if times.own:
            sees = "each example sees only earlier rows" if self.timed else "no table has a time, so each sees all rows"
            self.proposal.set(f"{key}.time", sample.reference(times.own), f"{times.evidence}; {sees}")
        elif self.timed:
            self.proposal.remarks[f"{key}.path"] = "these have no time, so they see rows from after their labels too"
        if target.unit == LINKS:
            return
        rest = sample.without([times.own, *(each.column.name for each in target.keys)])
        label, labels = self._set_label(rest, target.keys[0].column.name if target.unit == NODES else None)
        self._set_split(rest, label, times.own is not None, labels)

    def _set_time(self, key: str, name: str, rest: Sample) -> None:
        times = self.times[name]
        sources = [each for each in self.related.references(name) if each.to in self.timed and each.to != name]
        dates = "".join(f"; {column!r} {reason}" for column, reason in times.not_times.items())
        if times.own:
            self.proposal.set(f"{key}.time", rest.reference(times.own), f"{GUESS}; {times.evidence}")
        elif len(sources) == 1:
            remark = f"{GUESS}; as its row of {sources[0].to}, which leaks if these rows came later{dates}"
            self.proposal.set(f"{key}.time", sources[0].column.name, remark)
        elif sources:
            among = " and ".join(dict.fromkeys(each.to for each in sources))
            remark = f"{GUESS}; the latest of its rows of {among}, which leaks if these rows came later{dates}"
            self.proposal.set(f"{key}.time", AUTO, remark)
        elif self.timed:
            self.proposal.remarks[f"{key}.path"] = f"{_UNTIMED}, so leave out columns that change{dates}"

    def _set_label(self, rest: Sample, own_id: str | None) -> tuple[str, Series | None]:
        label, guess = choose_label(self.proposal, rest, own_id, self.choices)
        assert label is not None  # outside a plain node table, it is found or asked for
        if own_id is None and self.choices.task is None:
            task = task_for(guess.kind if guess else "classes", EDGES)
            self.proposal.set("task", task, f"{GUESS}; {label!r} is a column of edges")
        return label, Series.of(rest.piece(label), as_classes=guess is None or guess.classes > 0)

    def _set_split(self, rest: Sample, label: str, by_time: bool, labels: Series | None) -> None:
        if by_time and not rest.named(names.SPLITS):
            self.proposal.set(f"{rest.table.key}.split_shares", [0.6, 0.2, 0.2], "train, val and test, oldest first")
        else:
            of_nodes = self.target is not None and self.target.unit == NODES
            propose_split(self.proposal, rest, label, has_classes=of_nodes and not (labels and labels.is_ordered))

    def _set_features(self, key: str, rest: Sample, a_key: str, later: list[str], leaks: list[str]) -> None:
        """As for a plain node table. Each column that gets no role is named, with the reason."""
        urls = [name for name in rest.free if is_text(rest.values[name].type) and are_urls(rest.values[name])]
        odd = [name for name in rest.free if _has_odd_numbers(rest, name)]
        codes = [name for name in odd if len(rest.values[name].unique()) <= min(200, len(rest.values[name]) // 2)]
        plain = Proposal()
        propose_features(plain, rest.without([*urls, *odd, *later, *leaks]), a_key, None, degrees=False)
        for setting, value in plain.section("data").items():
            self.proposal.set(f"data.{setting}", value, plain.remarks.get(f"data.{setting}"))
        chosen = plain.section(sections.NODES)
        chosen["categories"] = [*chosen.get("categories", ()), *map(rest.reference, codes)]
        used = {name for listed in chosen.values() for name in many_columns(rest.table, listed, "features")}
        for setting in (setting for setting in FEATURE_KEYS if chosen.get(setting)):
            self.proposal.set(f"{key}.{setting}", chosen[setting])
        unused = [name for name in rest.free if name not in used and names.plain(name) not in names.SPLITS]
        reasons = {
            "for giving the label away": leaks,
            "as later than the row, which leaks": later,
            "as keys to no table": [name for name in unused if names.is_identifier(name)],
            "as named like a label": [
                name for name in rest.named(names.LABELS) if name in unused and name not in leaks
            ],
        }
        reasons["as of no use to a model"] = [
            name for name in unused if not any(name in found for found in reasons.values())
        ]
        remarks = [f"left out {reason}: {names.listing(found)}" for reason, found in reasons.items() if found]
        self.proposal.set(f"{key}.features", chosen["features"], "; ".join(remarks))


def _under(key: str, sample: Sample) -> Sample:
    """The code for plain jobs writes a table's settings under the table's key."""
    moved = replace(sample, table=replace(sample.table, key=key))
    moved.values = sample.values
    return moved


def _evidence(reference: Reference) -> str:
    return reference.evidence if reference.is_sure else f"{GUESS}; {reference.evidence}"


def _has_odd_numbers(sample: Sample, name: str) -> bool:
    """Mostly numbers, but not all, as in `1`, `2`, `DNF`. As amounts, ingestion would refuse them."""
    values: pa.Array = sample.values[name]
    if not is_text(values.type) or share(fits(without_gaps(values).drop_null(), NUMBER)) <= 0.5:
        return False
    try:
        to_numbers(values, sample.piece(name).origin)
    except InputError:
        return True
    return False
