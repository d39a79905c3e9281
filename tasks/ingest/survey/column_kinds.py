"""Whether a column holds dates, tags or free text, by a sample of its values."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.tasks.ingest.columns import looks_numeric
from halograph.tasks.ingest.dates import is_date, read_dates
from halograph.tasks.ingest.labels.guess import are_too_many
from halograph.tasks.ingest.survey.samples import Sample, share
from halograph.tasks.ingest.tags import tags_of
from halograph.tasks.ingest.text import as_text, terms_of
from halograph.tasks.ingest.values import NUMBER, Origin, fits, is_list, is_text, without_gaps

DATES, TAGS, TEXT, UNCLEAR_DATES = "dates", "tags", "text", "unclear dates"  # the first three are keys of a job
_ROWS = 2000
_DATE_NAME = re.compile(r"(?i:(.*[\W_])?(date|time|timestamp|ts|created|updated)|.*[\W_](at|on))|.*[a-z](At|Date|Time)")
_LIKE_A_DATE = r"\d{1,4}[-/.]\d\d?[-/.](\d\d|\d{4})([ T].*)?"
_NAME_WORDS = 3  # on average; values that repeat and are no longer than this are categories
_RECURRING_TERMS = 5


def kind_of(sample: Sample, name: str) -> str | None:
    """None for numbers, categories, and whatever is of no use."""
    values, origin = sample.values[name], sample.piece(name).origin
    if is_date(values.type):
        return DATES
    if is_list(values.type):
        return TAGS if _are_lists_of_tags(values) else None
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return None
    present = (without_gaps(values) if is_text(values.type) else values).drop_null()
    some = present.take(np.arange(0, len(present), len(present) // _ROWS + 1))
    if not len(some):
        return None
    are_words = is_text(some.type) and share(fits(some, NUMBER)) < 0.5
    if (are_words or _DATE_NAME.fullmatch(name)) and _are_dates(some, present, origin):
        return DATES
    if not are_words:
        return None
    if share(fits(some, _LIKE_A_DATE)) > 0.9:
        return UNCLEAR_DATES
    if _are_written_tags(some, origin):
        return TAGS
    return TEXT if not looks_numeric(some) and _is_free_text(some, present, origin) else None


def are_urls(text: pa.Array) -> bool:
    present = without_gaps(text.slice(0, _ROWS)).drop_null()
    return len(present) > 0 and share(pc.match_substring_regex(present, r"^(\w+://|www\.)\S+$")) > 0.5


def _are_dates(some: pa.Array, present: pa.Array, origin: Origin) -> bool:
    if is_text(some.type) and not pc.all(pc.match_substring_regex(some, r"\d{4}|infinity")).as_py():
        return False
    try:
        read_dates([(present, origin)], origin)
    except InputError:
        return False
    return True


def _are_lists_of_tags(lists: pa.Array) -> bool:
    """Words, or whole numbers in lists of several lengths. Those of one length are a vector."""
    item = lists.type.value_type
    if is_text(item) or pa.types.is_dictionary(item):
        return not looks_numeric(lists.flatten().cast(pa.large_string())) or _differ_in_length(lists)
    return bool(pa.types.is_integer(item)) and _differ_in_length(lists)


def _differ_in_length(lists: pa.Array) -> bool:
    return len(set(pc.list_value_length(lists).unique().to_pylist()) - {0, None}) > 1


def _are_written_tags(text: pa.Array, origin: Origin) -> bool:
    """Short items that recur. Commas alone prove little, as in `Paris, France`, so the lists must differ in length."""
    if looks_numeric(text):
        counts = pc.count_substring_regex(text, r"[^\s,;|\[\]{}()]+").unique().to_pylist()
        if len(set(counts) - {0}) < 2 or pc.any(pc.match_substring(text, ".")).as_py():
            return False
        if pc.all(fits(text, rf"{NUMBER}|[^,;|\[{{]*")).as_py():  # as `1,200` and `1 200` are
            return False
    is_bracketed = share(fits(text, r"\[.*\]|\{[^:]*\}")) > 0.9
    if not is_bracketed and share(pc.match_substring_regex(text, "[,;|]")) < 0.1:
        return False
    tags = tags_of(text, origin)
    items = tags.flatten()
    if not len(items) or _mean_words(items) > _NAME_WORDS or are_too_many(len(items.unique()), len(items)):
        return False
    if is_bracketed or pc.any(pc.match_substring_regex(text, "[;|]")).as_py():
        return True
    lengths = Counter(pc.list_value_length(tags).to_pylist())
    return max(lengths.values()) < 0.8 * len(tags)


def _is_free_text(some: pa.Array, present: pa.Array, origin: Origin) -> bool:
    """Several words a row, of which enough recur for a model to learn from, unlike in `Member 17`."""
    repeats = not are_too_many(len(present.unique()), len(present))
    if repeats and _mean_words(some) <= _NAME_WORDS:
        return False
    terms = terms_of(as_text(some, origin)).to_pylist()
    has_unspaced_script = share(pc.match_substring_regex(some, r"[^\x00-\x{0dff}]{2}")) > 0.5
    if _mean_words(some) < 1.3 and not has_unspaced_script:  # codes, handles and addresses
        return False
    rows_with = Counter(term for row in terms for term in set(row))
    return sum(2 <= count < len(some) for count in rows_with.values()) >= _RECURRING_TERMS


def _mean_words(text: pa.Array) -> float:
    return float(pc.mean(pc.count_substring_regex(text, r"\S+")).as_py())
