"""Some tables and the keys between them: which hold labels, which edges, and whether they need types at all."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from halograph.tasks.ingest import names
from halograph.tasks.ingest.labels.guess import guess_labels
from halograph.tasks.ingest.survey.column_kinds import DATES, kind_of
from halograph.tasks.ingest.survey.node_settings import is_label_name
from halograph.tasks.ingest.survey.proposal import Choices
from halograph.tasks.ingest.survey.related.files import Found
from halograph.tasks.ingest.survey.related.key_columns import ENDS, KeyColumn, key_columns
from halograph.tasks.ingest.survey.related.keys import Keys, Reference, find_keys, is_amount_name, likeliest_references
from halograph.tasks.ingest.survey.samples import Sample

_OF_LABELS = re.compile(r"(?i).*(label|target|task|churn|fraud|outcome).*")
_OF_A_SPLIT = re.compile(
    r"(?i)(.*_)?((train(ing)?|val(id(ation)?)?|test|splits?)(_(idx|ids|set|nodes|edges|links|pairs|labels|\d+))?"
    r"|neg(atives?)?(_.*)?)"
)


@dataclass(frozen=True)
class RelatedTables:
    samples: dict[str, Sample]  # by name
    columns: dict[str, list[KeyColumn]]
    keys: Keys
    aside: Sequence[str]  # no part of the graph, whatever they hold

    @classmethod
    def of(cls, found: Found, choices: Choices) -> Self:
        columns = {name: key_columns(name, sample, choices.id) for name, sample in found.tables.items()}
        may_be_named = [name for name in found.tables if name not in found.aside]
        return cls(found.tables, columns, find_keys(found.tables, columns, may_be_named), found.aside)

    def references(self, table: str) -> list[Reference]:
        return self.keys.references[table]

    def rest(self, table: str) -> Sample:
        """Without its id and its keys."""
        own = [self.keys.ids[table].name] if table in self.keys.ids else []
        return self.samples[table].without([*own, *(each.column.name for each in self.references(table))])

    def facts(self, table: str) -> list[str]:
        """The columns that say more than which rows a row joins, when, and in which split."""
        rest = self.rest(table)
        roles = (*names.SPLITS, *names.TIMES, *names.WEIGHTS)
        return [name for name in rest.free if names.plain(name) not in roles and kind_of(rest, name) != DATES]

    def is_joined(self, table: str) -> bool:
        return bool(self.references(table)) or self.is_referred_to(table)

    def is_referred_to(self, table: str) -> bool:
        return any(x.to == table for name in self.samples if name not in self.aside for x in self.references(name))

    def may_be_edges(self, table: str) -> bool:
        return len(self.references(table)) == 2 and not self.is_referred_to(table)

    def holds_edges(self, table: str) -> bool:
        """Pairs with columns of their own are better as nodes, whose features every kind of model reads."""
        has_ends = all(names.plain(each.column.name) in ENDS for each in self.references(table))
        return self.may_be_edges(table) and (has_ends or not (table in self.keys.ids or self.facts(table)))

    def holds_labels(self, table: str, chosen_label: str | None) -> bool:
        """A key and a label, perhaps with a time and a split. A log has that shape too, so a name must say so."""
        facts, sample = self.facts(table), self.samples[table]
        if len(self.references(table)) != 1 or len(facts) != 1 or self.is_referred_to(table):
            return False
        is_chosen = bool(chosen_label and names.matches(facts, chosen_label))
        is_named = is_label_name(facts[0]) or _OF_LABELS.fullmatch(table) or sample.named(names.SPLITS)
        return bool(is_chosen or is_named or table in self.aside) and bool(guess_labels(sample.piece(facts[0])))

    def need_types(self, of_nodes: bool) -> bool:
        """False for what a plain job reads: a table of nodes, their edges, and labels or held-out pairs."""
        tables = [name for name in self.samples if name not in self.aside]
        references = [each for name in tables for each in self.references(name)]
        kinds = {each.to for each in references if each.column.repeats}
        if len(kinds) != 1:
            return len(kinds) > 1 or (len(tables) > 3 and bool(references) and not self._has_split_files())
        if self._has_split_files():
            return False
        pairs = [name for name in tables if len(self.references(name)) > 1]
        if len(tables) > 3 or (len(pairs) > 1 and of_nodes):
            return True
        return any(self._is_log(name) for name in tables)

    def _is_log(self, table: str) -> bool:
        """Many rows for a node of another table, which are neither its labels nor edges with one end unclear."""
        references, sample = self.references(table), self.samples[table]
        if len(references) != 1 or not references[0].column.repeats or references[0].to == table:
            return False
        first_two = [each for each in self.columns[table] if each.name in sample.free[:2] and each.repeats]
        ends = likeliest_references([x for x in first_two if not is_amount_name(x.name)], [references[0].ids])
        return len(ends) < 2 and len(sample.named(ENDS)) < 2 and not self.holds_labels(table, None)

    def _has_split_files(self) -> bool:
        return any(is_split_file(name) for name in self.samples if name not in self.aside)


def is_split_file(table: str) -> bool:
    return _OF_A_SPLIT.fullmatch(table) is not None
