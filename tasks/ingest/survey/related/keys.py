"""Which column names the rows of which table.

Text or scattered numbers that are found among a table's ids prove a key. But where ids count up, every small number
is found among them, so there a key must also reach from the first id to the last. Names settle what is left.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from halograph.tasks.ingest import names
from halograph.tasks.ingest.survey.related.key_columns import KeyColumn, is_key_name
from halograph.tasks.ingest.survey.samples import Sample

# What the values are worth, and what a name adds. So a name outweighs only the weakest sign in the values.
_PROVEN, _COVERS, _SPANS, _NAMED = 4.0, 3.0, 2.0, 2.5
_PROOF_BITS = 20
_PROBES = 2000
_LEAST_FOUND, _NEARLY_ALL = 0.5, 0.95  # of a column's rows
_FEWEST_TO_COVER, _FEWEST_TO_SPAN = 10, 20  # different values; fewer fit some small table by chance
_END, _LOOSE_END = 0.05, 0.2  # how near to the first and the last id a key comes, as a share of the ids
_AMOUNT = re.compile(
    r"age|amount|cent|cost|count|day|duration|hour|length|level|minute|month|num|percent|point|position|price|qty"
    r"|quantity|rank|rating|score|second|size|star|stock|total|week|weight|year"
)
_OWN_KIND = re.compile(r"parent|manager|supervisor|boss|reportsto|referr|invite|reply")


@dataclass(frozen=True)
class Reference:
    column: KeyColumn
    ids: KeyColumn
    dangling: int  # rows read that name no id; 0 where not all ids were read
    ids_used: int
    worth: float  # of the values
    is_named: bool
    rival: str | None = None  # a table that fits as well

    @property
    def to(self) -> str:
        return self.ids.table

    @property
    def score(self) -> float:
        return self.worth + _NAMED * self.is_named

    @property
    def evidence(self) -> str:
        column, ids = self.column, self.ids
        signs = [f"names {self.ids_used:,} of the {len(ids.codes):,} ids"]
        if min(column.share_read, ids.share_read) < 1:
            signs[0] += " in the rows read"
        signs += [f"{self.dangling:,} rows name an unknown one"] if self.dangling else []
        signs += [f"{column.gaps:,} are empty"] if column.gaps else []
        signs += [f"{self.rival} fits as well"] if self.rival else []
        return "; ".join(signs)

    @property
    def is_sure(self) -> bool:
        return not self.rival and (self.is_named or self.worth == _PROVEN)


@dataclass(frozen=True)
class Keys:
    ids: dict[str, KeyColumn]  # by table, for those that have any
    references: dict[str, list[Reference]]  # by table, in the order of its columns

    def is_referred_to(self, table: str) -> bool:
        return any(each.to == table for found in self.references.values() for each in found)


def find_keys(tables: dict[str, Sample], columns: dict[str, list[KeyColumn]], may_be_named: list[str]) -> Keys:
    """`may_be_named` are the tables that a key may point at."""
    candidates = [column for table in may_be_named for column in columns[table] if column.may_be_id]
    every = [column for found in columns.values() for column in found]
    fits = [_fits(column, candidates, tables[column.table]) for column in every]
    # A table whose id is itself a key only adds columns to another, and keys mean that other.
    borrowed = {id(found[0].column) for found in fits if found and found[0].column.may_be_id}
    fits = [[each for each in found if id(each.ids) not in borrowed] for found in fits]
    votes = Counter((found[0].to, found[0].ids.name) for found in fits if found)
    ids = {}
    for table, found in columns.items():
        own = [column for column in found if column.may_be_id and id(column) not in borrowed]
        own = [column for column in own if votes[table, column.name] or _is_plainly_id(column, tables[table])]
        if own:
            ids[table] = max(own, key=lambda column: votes[column.table, column.name])
    best = [_best(kept) for found in fits if (kept := [each for each in found if ids.get(each.to) is each.ids])]
    references = {}
    for table, sample in tables.items():
        mine = _without_lookalikes([each for each in best if each.column.table == table])
        references[table] = sorted(mine, key=lambda each: sample.table.columns.index(each.column.name))
    return Keys(ids, references)


def likeliest_references(columns: list[KeyColumn], ids: list[KeyColumn]) -> list[Reference]:
    """For a table that is known to have a key: each column's best fit, however little shows it. The best is first."""
    fits = [[fit for each in ids if (fit := _compare(column, each))] for column in columns]
    found = [_best(sorted(some, key=_merit, reverse=True)) for some in fits if some]
    return sorted(found, key=lambda each: (each.score, is_key_name(each.column.name)), reverse=True)


def _fits(column: KeyColumn, candidates: list[KeyColumn], sample: Sample) -> list[Reference]:
    """The best is first."""
    found = []
    for ids in candidates:
        fit = None if ids is column else _compare(column, ids)
        if fit and ids.table == column.table and not fit.worth and _names_earlier_rows(sample, column, ids):
            fit = replace(fit, worth=_SPANS)
        if fit and fit.score and (not column.may_be_id or _extends(fit)):
            found.append(fit)
    fewest = min((each.dangling for each in found), default=0)
    found = [each for each in found if each.dangling <= fewest + 0.2 * column.rows]
    return sorted(found, key=_merit, reverse=True)


def _merit(fit: Reference) -> tuple[float, float]:
    return fit.score, fit.ids_used / len(fit.ids.codes) - fit.dangling / fit.column.rows


def _best(fits: list[Reference]) -> Reference:
    first, *others = fits
    rivals = [x.to for x in others if x.score == first.score and _merit(x)[1] > _merit(first)[1] - _END]
    return replace(first, rival=rivals[0] if rivals else None)


def _compare(column: KeyColumn, ids: KeyColumn) -> Reference | None:
    """None if most of the column's rows name none of these ids."""
    probes = column.codes[:: len(column.codes) // _PROBES + 1]
    if not _among(probes, ids.codes).any():
        return None
    known = _among(column.codes, ids.codes)
    found = int(column.counts[known].sum())
    if found < _LEAST_FOUND * column.rows * (1 if ids.share_read == 1 else ids.share_read / 2):
        return None
    dangling = column.rows - found if ids.share_read == 1 else 0
    if column.are_words:
        worth = _PROVEN if np.count_nonzero(known) > 1 else 0.0
    elif _bits_against_chance(probes, ids.codes) >= _PROOF_BITS:
        worth = _PROVEN
    else:
        worth = _worth_of_range(column, ids, known) if found >= _NEARLY_ALL * column.rows else 0
    return Reference(column, ids, dangling, int(np.count_nonzero(known)), worth, _is_named_for(column, ids))


def _among(values: NDArray[np.int64], rising: NDArray[np.int64]) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = rising.take(np.searchsorted(rising, values), mode="clip") == values
    return found


def _bits_against_chance(values: NDArray[np.int64], ids: NDArray[np.int64]) -> float:
    """How unlikely it is that so many values are ids, given how many of the numbers beside them are."""
    step = max(int(np.gcd.reduce(np.diff(values))), 1)  # round amounts meet round ids
    chance = max(float(np.mean([_among(values + step * shift, ids) for shift in (-2, -1, 1, 2)])), 0.02)
    seen = float(_among(values, ids).mean())
    if seen <= chance:
        return 0
    misses = (1 - seen) * math.log2((1 - seen) / (1 - chance)) if seen < 1 else 0
    return len(values) * (seen * math.log2(seen / chance) + misses)


def _worth_of_range(column: KeyColumn, ids: KeyColumn, known: NDArray[np.bool_]) -> float:
    """For ids that count up with few gaps or none."""
    like_a_key, used = is_key_name(column.name), column.codes[known]
    if is_amount_name(column.name):
        return 0
    lowest, highest, unknown = int(ids.codes[0]), int(ids.codes[-1]), column.codes[~known]
    gaps = highest - lowest + 1 - len(ids.codes)
    # An amount runs through the ids' gaps and on past their ends. A key's few strays lie anywhere.
    if gaps and np.count_nonzero((unknown > lowest) & (unknown < highest)) > gaps * len(used) / len(ids.codes) / 2:
        return 0
    if not like_a_key and len(used) < 100 and np.isin([lowest - 1, highest + 1], unknown).any():
        return 0
    if len(used) >= max(_NEARLY_ALL * len(ids.codes), 3 if like_a_key else _FEWEST_TO_COVER):
        return _COVERS
    first, middle, last = np.searchsorted(ids.codes, used[[0, len(used) // 2, -1]]) / len(ids.codes)
    end = _LOOSE_END if like_a_key else _END
    return _SPANS * bool(len(used) >= _FEWEST_TO_SPAN and first <= end and last >= 1 - end and 0.2 < middle < 0.8)


def _names_earlier_rows(sample: Sample, column: KeyColumn, ids: KeyColumn) -> bool:
    """As a reply names its post: always a lower id than the row's own, and yet far up among them."""
    values, own = sample.ids(column.name), sample.ids(ids.name)
    if values is None or own is None or column.are_words or len(column.codes) < _FEWEST_TO_SPAN:
        return False
    ours, theirs = (each.to_numpy(zero_copy_only=False) for each in (values, own))
    if ours.dtype.kind not in "if" or theirs.dtype.kind not in "if":
        return False
    return bool(not (ours >= theirs).any() and np.nanmax(ours) > np.median(theirs))


def _extends(fit: Reference) -> bool:
    """Whether a column that never repeats names another table's rows. Two tables' own ids overlap by chance."""
    column, ids = fit.column, fit.ids
    if ids.table == column.table or _is_named_after(column.name, column.table, last_word=True):
        return False
    if _is_named_after(column.name, ids.table):
        return True
    if fit.worth < _PROVEN:
        return False
    is_theirs = _is_named_after(ids.name, ids.table, last_word=True)
    return is_theirs or (len(ids.codes), column.table) > (len(column.codes), ids.table)


def _is_plainly_id(column: KeyColumn, sample: Sample) -> bool:
    """For a table that nothing refers to."""
    is_first = column.name == sample.table.columns[0]
    counts_up = int(column.codes[-1]) - int(column.codes[0]) < 2 * len(column.codes)
    is_so = names.is_identifier(column.name) or (is_first and (counts_up or column.are_words))
    return is_so and not column.repeats and not column.gaps


def _without_lookalikes(references: list[Reference]) -> list[Reference]:
    """Beside a column that is named for a table, one that only has the same range is more likely an amount."""
    named = {each.to for each in references if each.is_named}
    return [x for x in references if x.is_sure or x.is_named or is_key_name(x.column.name) or x.to not in named]


# Names


def _words(name: str) -> list[str]:
    """In lower case and the singular: `orderItems` has `order` and `item`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [re.sub(r"(?<=ss|us)es$|(?<![su])s$", "", re.sub(r"(?<=..)ies$", "y", word)) or word for word in words]


def is_amount_name(name: str) -> bool:
    return any(map(_AMOUNT.fullmatch, _words(name))) and not is_key_name(name)


def _is_named_after(column: str, table: str, *, last_word: bool = False) -> bool:
    """As `user`, `userid` and `buyer_user_id` are after `users` or `dim_users`, but `user_age` is not."""
    mine = [word for word in _words(column) if word not in ("id", "key", "no", "code", "ref", "fk", "uuid")]
    theirs = [word for word in _words(table) if word not in ("dim", "tbl", "table", "fact", "data", "dataset")]
    theirs = theirs[-1:] if last_word else theirs
    return bool(theirs) and (mine[-len(theirs) :] == theirs or mine == ["".join(theirs) + "id"])


def _is_named_for(column: KeyColumn, ids: KeyColumn) -> bool:
    plain = names.plain(column.name)
    if column.table == ids.table and _OWN_KIND.search(plain):
        return True
    if plain in names.SOURCES + names.TARGETS:  # as in a table `paper_author`
        words, theirs = _words(column.table), _words(ids.table)
        return theirs == (words[: len(theirs)] if plain in names.SOURCES else words[-len(theirs) :])
    is_specific = plain not in names.IDS and not plain.startswith("column") and len(plain) > 2
    return _is_named_after(column.name, ids.table) or (is_specific and plain == names.plain(ids.name))
