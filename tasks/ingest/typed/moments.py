"""When each node came to exist, and one scale for all of a job's times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.schema import ALWAYS, NEVER, Moments
from halograph.tasks.ingest.ids import read_arrow
from halograph.tasks.ingest.pairs.rows import Rows
from halograph.tasks.ingest.times import Times, read_dates_or_numbers
from halograph.tasks.ingest.typed.nodes import Numbering, TypeNodes
from halograph.tasks.ingest.typed.references import DANGLING, NULL, Referred
from halograph.tasks.ingest.values import Origin


class Clock:
    """Sees every time that the job compares. They are all dates, or all plain numbers."""

    def __init__(self) -> None:
        self.are_dates = False
        self.earliest, self.latest = NEVER, ALWAYS  # among the rows of the graph
        self._first: str | None = None  # where the kind was first seen

    @property
    def after_all_rows(self) -> float:
        if self.latest == ALWAYS:
            return 0.0
        return max(self.latest + self.are_dates, float(np.nextafter(self.latest, NEVER)))

    def of_rows(self, times: Times, are_dates: bool, where: str) -> Moments:
        """The moments of a table of the graph."""
        self.check(times, are_dates, where)
        finite = np.isfinite(times)
        self.earliest = float(times.min(where=finite, initial=self.earliest))
        self.latest = float(times.max(where=finite, initial=self.latest))
        return np.where(np.isnan(times), NEVER, times + 0.0)

    def of_setting(self, value: str | int | float, key: str) -> float:
        try:
            times, are_dates = read_dates_or_numbers(
                [(pa.array([str(value)]), Origin(key, "", key))], Origin("", "", "")
            )
        except InputError:
            times, are_dates = np.array([np.nan]), False
        if not np.isfinite(times[0]):
            raise InputError(f"{key} is {value!r}, but must be a date such as 2024-01-31, or a number.")
        self.check(times, are_dates, f"{key} ({value})")
        return float(times[0])

    def check(self, times: Times, are_dates: bool, where: str) -> None:
        if np.isnan(times).all():
            return
        if self._first is None:
            self._first, self.are_dates = where, are_dates
        elif are_dates != self.are_dates:
            dates, numbers = (where, self._first) if are_dates else (self._first, where)
            raise InputError(
                f"There are dates in {dates} but plain numbers in {numbers}, and the two cannot be compared. Write "
                "all times as dates, such as 2024-01-31T09:30:00, or all as numbers in one unit."
            )

    def as_column(self, moments: Moments) -> pa.ChunkedArray:
        """Times to publish, where the user wrote none."""
        known = np.isfinite(moments)
        values = np.where(known, moments, 0)
        if self.are_dates or ((values == np.floor(values)).all() and np.abs(values).max(initial=0) < 2**63):
            whole = pa.array(values.astype(np.int64), mask=~known)
            return pa.chunked_array([whole.cast(pa.timestamp("us")) if self.are_dates else whole])
        return pa.chunked_array([pa.array(values, mask=~known)])

    def describe(self, moments: Moments) -> dict[str, Any]:
        """For the report."""
        known = moments[np.isfinite(moments)]
        first, last = (self.text(known.min()), self.text(known.max())) if len(known) else (None, None)
        return {"first": first, "last": last, "undated": int(np.count_nonzero(moments == NEVER))}

    def text(self, moment: float) -> str:
        return (
            str(np.datetime_as_string(np.datetime64(int(moment), "us"), "auto")) if self.are_dates else f"{moment:.16g}"
        )


def column_of(rows: Rows) -> str:
    """Where their times are, for a message."""
    return f"the column {rows.columns.time!r} of {rows.table.name}"


def node_moments(numbering: Numbering, referred: Sequence[Referred], clock: Clock) -> dict[str, Moments]:
    """For each type that has times, its own or inherited."""
    moments = {
        name: _own(each, clock) for name, each in numbering.types.items() if each.source and each.source.own_time
    }
    sources = [each for each in referred if each.holder.source and each.reference in each.holder.source.time_from]
    while heirs := {x.holder.name for x in sources if x.reference.to in moments} - moments.keys():
        moments |= {name: np.full(len(numbering.types[name]), ALWAYS) for name in heirs}
    for each in sources:
        assert each.holder.source is not None
        if each.reference.to in moments:
            # The row that a dangling key names may be a later one that was left out, so it is not taken as timeless.
            undated = (each.nodes == DANGLING) | ((each.nodes == NULL) & each.holder.source.needs_time)
            moments[each.holder.name][undated] = NEVER
        elif each.holder.source.needs_time:
            raise InputError(
                f"{each.holder.key}.time is the reference {each.reference.name!r}, but {each.reference.to} has no "
                f"times. Set {numbering.types[each.reference.to].key}.time, or name a column of dates."
            )
    _inherit(moments, [each for each in sources if each.reference.to in moments])
    return moments


def _own(nodes: TypeNodes, clock: Clock) -> Moments:
    assert nodes.source is not None
    table, column = nodes.source.table, str(nodes.source.own_time)
    written = [
        (read_arrow(chunk.path.with_suffix(".arrow"), mapped=True)["written_time"], chunk.time_origin)
        for chunk in nodes.chunks
        if chunk.time_origin
    ]
    times, are_dates = read_dates_or_numbers(written, Origin(table.name, column, nodes.key))
    return clock.of_rows(times[nodes.order], are_dates, f"the column {column!r} of {table.name}")


def _inherit(moments: dict[str, Moments], sources: Sequence[Referred]) -> None:
    """Pass the latest time along the references until nothing changes. Moments only rise, so cycles end too."""
    # Within a type the step doubles each round, so that a chain of a million replies takes twenty rounds.
    far = {each.name: each.nodes for each in sources if each.reference.to == each.holder.name}
    changed = True
    while changed:
        changed = False
        for each in sources:
            mine, theirs = moments[each.holder.name], moments[each.reference.to]
            changed |= _raise_to(mine, theirs, each.nodes)
            if (step := far.get(each.name)) is not None:
                far[each.name] = np.where(step >= 0, step[np.maximum(step, 0)], step)
                changed |= _raise_to(mine, theirs, far[each.name])


def _raise_to(mine: Moments, theirs: Moments, nodes: NDArray[np.int32]) -> bool:
    referred = theirs[np.maximum(nodes, 0)]
    later = (referred > mine) & (nodes >= 0)
    mine[later] = referred[later]
    return bool(later.any())
