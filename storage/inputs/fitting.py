"""Chooses each column's code from the training nodes' values."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.feature_rows import FeatureRows
from halograph.storage.inputs.column import CATEGORIES, HOLDS, TEXT, Code, InputColumn
from halograph.storage.inputs.dates import DateCode
from halograph.storage.inputs.numbers import NumberCode, NumberCodes
from halograph.storage.inputs.passes import Nodes, Observed, fitting_nodes, observe, rows_of, with_spans
from halograph.storage.inputs.terms import HASH_BITS, OWN_PLACES, TermCode, terms_in
from halograph.storage.settings.data import DataSettings

_SHORT_LIST = 32  # up to this length, a list is taken as several columns of a table
_MOST_BINS = 8
_BINS_IN_ALL = 1024  # so a table of very many numbers gets fewer bins for each
_SPARSE = 0.5  # the least share of zeros in a list of counts
_TERM_KINDS = ("text", "tags", "hashed category")


def fit_columns(graph: FeatureRows, data: DataSettings) -> tuple[InputColumn, ...]:
    circles = fitting_nodes(graph)
    fitted = _fit_categories(graph, circles) | _fit_terms(graph, circles, data) | _fit_numbers(graph, circles, data)
    return tuple(fitted.get(column["name"]) or _as_stored(column) for column in graph.columns)


def with_new_values(old: InputColumn, today: InputColumn, data: DataSettings) -> InputColumn:
    """With places at its end for the categories, tags or terms that are new today."""
    if old.categories is not None and today.categories is not None:
        categories = tuple(dict.fromkeys((*old.categories, *today.categories)))
        return replace(old, width=len(categories), categories=categories)
    if isinstance(old.code, TermCode) and isinstance(today.code, TermCode):
        code = old.code.with_terms_of(today.code, data.text_width if old.holds == TEXT else OWN_PLACES)
        return replace(old, width=code.width, code=code)
    return old


def _as_stored(column: dict[str, Any]) -> InputColumn:
    return InputColumn(column["name"], column["width"], holds=HOLDS[column["kind"]], text_model=column.get("model"))


def _coded(column: dict[str, Any], code: Code) -> InputColumn:
    return replace(_as_stored(column), width=code.width, code=code)


def _fit_categories(graph: FeatureRows, circles: tuple[Nodes, ...]) -> dict[str, InputColumn]:
    columns = {span.start: column for span, column in with_spans(graph) if column["kind"] == "category"}
    seen = {place: np.zeros(len(column["categories"]), bool) for place, column in columns.items()}
    for nodes in circles:
        unseen = {place: marks for place, marks in seen.items() if not marks.any()}
        for raw in rows_of(graph, nodes, graph.raw_width) if unseen else ():
            for place, marks in unseen.items():
                codes = raw[:, place]
                marks[codes[~np.isnan(codes)].astype(np.int64)] = True
    fitted = {}
    for place, column in columns.items():
        kept = tuple(column["categories"][code] for code in np.flatnonzero(seen[place]))
        fitted[column["name"]] = InputColumn(column["name"], len(kept), kept, CATEGORIES)
    return fitted


def _fit_terms(graph: FeatureRows, circles: tuple[Nodes, ...], data: DataSettings) -> dict[str, InputColumn]:
    fitted = {}
    for span, column in with_spans(graph):
        if column["kind"] not in _TERM_KINDS:
            continue
        for nodes in circles:
            nodes_with = _count_terms(graph, nodes, span)
            if nodes_with.any():
                break
        if column["kind"] == "text":
            code = TermCode.for_text(nodes_with, int(nodes.sum()), data.text_width)
        else:
            code = TermCode.for_tags(nodes_with)
        # A column without a single term still takes a place, as a layer cannot have no inputs.
        fitted[column["name"]] = _coded(column, code if code.width else _unmatched(code))
    return fitted


def _unmatched(code: TermCode) -> TermCode:
    return replace(code, hashes=(0,), weights=None if code.weights is None else (1.0,))  # no term hashes to 0


def _count_terms(graph: FeatureRows, nodes: Nodes, span: slice) -> NDArray[np.int32]:
    """For each hash, how many of the nodes have it."""
    nodes_with = np.zeros((1 << HASH_BITS) + 1, np.int32)
    for raw in rows_of(graph, nodes, span.stop - span.start):
        hashes, counts = np.unique(terms_in(raw[:, span])[1], return_counts=True)
        nodes_with[hashes] += counts
    return nodes_with


def _fit_numbers(graph: FeatureRows, circles: tuple[Nodes, ...], data: DataSettings) -> dict[str, InputColumn]:
    kinds = ("date", "number", "list", "embedding") if data.ranks_numbers else ("date",)
    columns = [(span, column) for span, column in with_spans(graph) if column["kind"] in kinds]
    if not columns:
        return {}
    sampled = [place for span, column in columns if _is_short(column) for place in range(span.start, span.stop)]
    observed = cache(lambda circle: observe(graph, circles[circle], sampled))
    seen = [_first_telling(observed, span) for span, _ in columns]
    pairs = list(zip(columns, seen, strict=True))
    amounts = sum(int((~_are_flags(found, span)).sum()) for (span, column), found in pairs if _is_short(column))
    bins = min(_MOST_BINS, _BINS_IN_ALL // max(amounts, 1)) if data.normalize == "piecewise" else 0
    return {column["name"]: _number_column(column, span, found, bins) for (span, column), found in pairs}


def _is_short(column: dict[str, Any]) -> bool:
    return bool(column["kind"] != "embedding" and column["width"] <= _SHORT_LIST)


def _first_telling(observed: Callable[[int], Observed], span: slice) -> Observed:
    """The training nodes, unless the column is constant there. Held-out nodes count only if no other has a value."""
    if (observed(0).low[span] < observed(0).high[span]).any():
        return observed(0)
    return observed(1) if observed(1).present[span].any() else observed(2)


def _are_flags(seen: Observed, span: slice) -> NDArray[np.bool_]:
    flags: NDArray[np.bool_] = seen.zeros[span] + seen.ones[span] == seen.present[span]
    return flags


def _number_column(column: dict[str, Any], span: slice, seen: Observed, bins: int) -> InputColumn:
    flags, gaps = _are_flags(seen, span), seen.present[span] < seen.nodes
    if not _is_short(column):
        # Standardising would make a rare word huge, also where a few of the list's places hold amounts of either sign.
        is_sparse = seen.zeros[span].sum() >= _SPARSE * seen.present[span].sum()
        scale = None if flags.all() else "log" if is_sparse else "standard"
        return replace(_as_stored(column), scale=scale)
    samples = [seen.samples[place] for place in range(span.start, span.stop)]
    if column["kind"] == "date":  # its two places have the same gaps, and so the same nodes in their samples
        return _coded(column, DateCode.fit(np.column_stack(samples), bins, flags_gaps=bool(gaps.any())))
    # A constant's code is 0 whatever value turns up later, where a flag would let a huge one through.
    flags &= seen.low[span] < seen.high[span]
    if flags.all() and not gaps.any():
        return _as_stored(column)
    codes = (
        NumberCode.fit(sample, bins, flags_gaps=bool(has_gaps), is_flag=bool(is_flag))
        for sample, has_gaps, is_flag in zip(samples, gaps, flags, strict=True)
    )
    return _coded(column, NumberCodes(tuple(codes)))
