"""Which column plays which role."""

import fnmatch
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from halograph.storage.errors import InputError
from halograph.storage.settings.data import AUTO, EdgeSettings, NodeSettings, TargetSettings
from halograph.tasks.ingest import names
from halograph.tasks.ingest.dates import is_date
from halograph.tasks.ingest.readers.tables import Table
from halograph.tasks.ingest.values import AMOUNT, NUMBER, NUMBER_LIST, fits, is_list, is_numeric, is_text, without_gaps

ROW_NUMBERS = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+(\.\d+)*|index|\.\.\.1")
# Those of pandas, Dask and R, columns without a name, and Neo4j's and Gremlin's node types.
_BOOKKEEPING = re.compile(rf"{ROW_NUMBERS.pattern}|column_\d+|.*:IGNORE|:LABEL|~label")
NO_ID = ""  # for the id column of a typed graph's table that has none


@dataclass(frozen=True)
class EdgeColumns:
    src: str
    dst: str
    weight: str | None

    @property
    def used(self) -> list[str]:
        return [self.src, self.dst] + ([self.weight] if self.weight else [])


@dataclass(frozen=True)
class NodeColumns:
    id: str
    label: str | None
    split: str | None
    masks: tuple[str | None, ...]  # train, val and test, where there is no split column
    time: str | None
    features: tuple[str, ...]
    categories: frozenset[str]
    # Each of these is among the features too.
    text: frozenset[str] = frozenset()
    tags: frozenset[str] = frozenset()
    dates: tuple[str, ...] = ()
    embedded: tuple[str, ...] = ()  # text for a language model
    references: tuple[str, ...] = ()  # foreign keys, which are no features

    @property
    def spilled(self) -> tuple[str, ...]:
        """The features that are read batch by batch. The others need their whole column."""
        return tuple(name for name in self.features if name not in self.dates and name not in self.embedded)

    @property
    def used(self) -> list[str]:
        roles = (self.id or None, self.label, self.split, *self.masks, self.time, *self.features, *self.references)
        return list(dict.fromkeys(name for name in roles if name is not None))


def expected_names(settings: EdgeSettings | NodeSettings | TargetSettings) -> frozenset[str]:
    """The names that a job gives. Finding one in a file's first row shows that row to be a header."""
    if isinstance(settings, EdgeSettings):
        given: list[object] = [settings.src, settings.dst, settings.weight, settings.label, settings.split]
        given += [settings.time, settings.split_time, settings.relation, *settings.features, *settings.categories]
    elif isinstance(settings, TargetSettings):
        given = [settings.id, settings.src, settings.dst, settings.relation]
        given += [settings.label, settings.split, settings.time]
    else:
        given = [settings.id, settings.label, settings.split, settings.split_time, *_listed(settings.features)]
        given += [*settings.text, *settings.tags, *settings.dates, settings.time]
        given += list(getattr(settings, "references", None) or ())
    return header_names(given) - {AUTO}


def header_names(given: Sequence[object]) -> frozenset[str]:
    """Those with a letter, as a number in a first row may well be data."""
    return frozenset(names.plain(name) for name in given if isinstance(name, str) and re.search(r"[^\W\d]", name))


def edge_columns(table: Table, settings: EdgeSettings) -> EdgeColumns:
    weight = None if settings.weight is None else one_column(table, settings.weight, "weight")
    return EdgeColumns(*end_columns(table, settings, [weight]), weight)


def end_columns(table: Table, settings: EdgeSettings | TargetSettings, taken: Sequence[str | None]) -> tuple[str, str]:
    """The source and the destination. Where their names do not tell, they are the two columns that are not `taken`."""
    key = table.key
    src = _endpoint(table, settings.src, "src", names.SOURCES)
    dst = _endpoint(table, settings.dst, "dst", names.TARGETS)
    rest = [name for name in table.columns if name not in (src, dst, *taken)]
    if table.named:
        rest = [name for name in rest if not _BOOKKEEPING.fullmatch(name)]
    missing = [src, dst].count(None)
    if missing == 2 and is_square(table) and len(set(table.columns).difference(taken)) > 2:
        raise InputError(
            f"{table.name} has as many rows as columns, so it seems to be an adjacency matrix. Export one edge a row, "
            f"or a Matrix Market file. If its rows are edges, name their ends in {key}.src and {key}.dst."
        )
    if len(rest) < missing or (table.named and missing and len(rest) > missing):
        raise InputError(
            f"{table.name} has the columns {names.listing(table.columns)}, and it is unclear which hold an edge's "
            f"ends. Set {key}.src and {key}.dst"
            + (f", or {key}.separator if these are several columns." if len(table.columns) == 1 else ".")
        )
    src = src or rest.pop(0)
    dst = dst or rest.pop(0)
    if src == dst:
        raise InputError(f"{key}.src and {key}.dst are both the column {src!r} of {table.name}. Change one.")
    spaces = [re.search(r"_ID\((.+)\)", name) for name in (src, dst)]
    if spaces[0] and spaces[1] and spaces[0][1] != spaces[1][1] and AUTO in (settings.src, settings.dst):
        raise InputError(
            f"{table.name} joins two id spaces, {src!r} and {dst!r}, and a plain graph has one. "
            f"If no id occurs in both, or they are of two node types, name the two columns in {key}.src and {key}.dst."
        )
    return src, dst


def is_square(table: Table) -> bool:
    """With or without a column that names the rows."""
    return table.rows >= 5 and len(table.columns) - table.rows in (0, 1)


def node_columns(
    table: Table,
    settings: NodeSettings,
    *,
    finds_dates: bool = False,
    node_id: str | None = None,
    reserved: Sequence[str] = (),
) -> NodeColumns:
    """With `finds_dates`, `features: auto` takes the columns whose type is a date too.

    A typed graph has found its `node_id` already, and its `reserved` columns are features only if named outright.
    """
    if node_id is None:
        node_id = id_column(table) if settings.id == AUTO else one_column(table, settings.id, "id")
    chosen = None if settings.features == AUTO else many_columns(table, _listed(settings.features), "features")
    outright = [name for name in chosen or () if name in _listed(settings.features)]
    declared = _declared_kinds(table, settings)
    outright += [name for key in ("text", "tags", "dates") for name in declared[key] if name in getattr(settings, key)]
    free = [name for name in table.columns if name not in (node_id, *reserved) and name not in outright]

    label = optional_column(table, free, settings.label, "label", names.LABELS)
    time = optional_column(table, free, settings.split_time, "split_time", ())
    split = None if time else optional_column(table, free, settings.split, "split", names.SPLITS)
    all_masks = tuple(_known(free, known) for known in names.MASKS)
    masks = all_masks if settings.split == AUTO and not split and not time and all_masks[0] else ()
    if label == node_id:
        raise InputError(f"data.nodes.id and data.nodes.label are both the column {label!r} of {table.name}.")
    taken = {node_id, label, split, time, *all_masks, *reserved}
    if chosen is None:
        # A label or split that this job leaves out must not become a feature.
        taken |= {_known(free, names.LABELS), _known(free, names.SPLITS)}
        features = _auto_features(table, [name for name in table.columns if name not in taken], finds_dates)
    else:
        features = [name for name in chosen if name not in taken or name in outright]
    features += [name for name in declared["categories"] if name not in taken]
    for key in ("text", "tags", "dates"):
        declared[key] = [name for name in declared[key] if name not in taken or name in outright]
        if label in declared[key]:
            raise InputError(f"data.nodes.{key} names {label!r}, the label, and scores would be too good. Remove it.")
        features += declared[key]
    features = list(dict.fromkeys(features))
    undeclared = [name for name in features if not any(name in listed for listed in declared.values())]
    text = declared["text"]
    return NodeColumns(
        node_id,
        label,
        split,
        masks,
        time,
        tuple(features),
        frozenset(declared["categories"]),
        text=frozenset(() if settings.text_model else text),
        tags=frozenset(declared["tags"]),
        dates=(*declared["dates"], *_typed_dates(table, undeclared)),
        embedded=tuple(text if settings.text_model else ()),
    )


def _declared_kinds(table: Table, settings: NodeSettings) -> dict[str, list[str]]:
    """The columns under each key that says how to read them."""
    declared = {
        key: many_columns(table, getattr(settings, key), key) for key in ("categories", "text", "tags", "dates")
    }
    for first, second in itertools.combinations(declared, 2):
        if both := [name for name in declared[first] if name in declared[second]]:
            raise InputError(
                f"The column {both[0]!r} of {table.name} is under both data.nodes.{first} and data.nodes.{second}. "
                "Keep it under one."
            )
    return declared


def _typed_dates(table: Table, columns: list[str]) -> list[str]:
    if not columns or not any(part.typed for part in table.parts):
        return []
    return [name for name, values in table.sample(columns, rows=1).items() if is_date(values.type)]


def target_columns(table: Table, settings: TargetSettings) -> NodeColumns:
    node_id = id_column(table) if settings.id == AUTO else one_column(table, settings.id, "id")
    free = [name for name in table.columns if name != node_id and not is_bookkeeping(table, name)]
    label = optional_column(table, free, settings.label, "label", names.LABELS)
    split = optional_column(table, free, settings.split, "split", names.SPLITS)
    time = optional_column(table, free, settings.time, "time", names.TIMES)
    if settings.label == AUTO and label is None:
        others = [name for name in free if name not in (split, time)]
        if len(others) > 1:
            raise InputError(f"{table.name} has {names.listing(others)}, and each may be the label. Set target.label.")
        label = others[0] if others else None
    if label == node_id:
        raise InputError(f"target.id and target.label are both the column {label!r} of {table.name}.")
    return NodeColumns(node_id, label, split, (), time, (), frozenset())


def optional_column(
    table: Table, free: Sequence[str], given: str | int | None, key: str, known: Sequence[str]
) -> str | None:
    """The column that a key names, or for `auto` the free one with a known name."""
    if given == AUTO:
        return _known(free, known)
    return None if given is None else one_column(table, given, key)


def looks_numeric(values: pa.Array) -> bool:
    """Numbers or lists of them. Most is enough: the odd value is then reported, rather than the column left out."""
    if is_list(values.type):
        return is_numeric(values.type.value_type)
    if not is_text(values.type):
        return is_numeric(values.type)
    present = without_gaps(values).drop_null()
    return not len(present) or pc.mean(fits(present, f"(?i){NUMBER}|{AMOUNT}|{NUMBER_LIST}|true|false")).as_py() > 0.5


def raw_width(table: Table, features: Sequence[str]) -> int:
    """An estimate, from the first rows."""
    sample = table.sample(features, rows=100).values() if features else ()
    return sum((pc.max(pc.list_value_length(x)).as_py() or 1) if is_list(x.type) else 1 for x in sample)


def is_bookkeeping(table: Table, name: str) -> bool:
    return table.named and _BOOKKEEPING.fullmatch(name) is not None


def _auto_features(table: Table, free: list[str], finds_dates: bool) -> list[str]:
    if named := _known(free, names.FEATURES):
        return [named]
    sample = table.sample([name for name in free if not is_bookkeeping(table, name)])
    return [name for name, values in sample.items() if looks_numeric(values) or (finds_dates and is_date(values.type))]


def _listed(given: Sequence[str | int] | str) -> Sequence[str | int]:
    return [given] if isinstance(given, str) else given


def _known(columns: Sequence[str], known: Sequence[str]) -> str | None:
    """The column with the earliest of the known names. Neo4j's `:LABEL` and Gremlin's `~label` come last."""
    ranked = [
        (not name[:1].isalpha(), known.index(plain), name) for name in columns if (plain := names.plain(name)) in known
    ]
    return min(ranked)[2] if ranked else None


def id_column(table: Table) -> str:
    if marked := [name for name in table.columns if re.search(r":ID\b", name)]:
        return marked[0]
    if known := _known(table.columns, names.IDS):
        return known
    if index := table.parts[0].index:
        return index.name
    first = next((name for name in table.columns if not is_bookkeeping(table, name)), "")
    if first and (not table.named or len(table.columns) == 1 or re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", first)):
        return first
    raise InputError(
        f"{table.name} has the columns {names.listing(table.columns)}, and it is unclear which holds the node ids. "
        f"Set {table.key}.id."
    )


def _endpoint(table: Table, given: str | int, key: str, known: Sequence[str]) -> str | None:
    if given != AUTO:
        return one_column(table, given, key)
    found = [name for name in table.columns if names.plain(name) in known]
    found = [name for name in found if name == key or re.search(r":(START|END)_ID", name)] or found
    if len(found) > 1:
        raise InputError(f"{table.name} has {names.listing(found)}, and each could be meant. Set {table.key}.{key}.")
    return found[0] if found else None


def one_column(table: Table, given: str | int, key: str, advice: str = "") -> str:
    """The column with this name or position. `advice` is for a name that came from elsewhere than the job's `key`."""
    from_job, advice = not advice, advice or f"Correct {table.key}.{key}."
    if isinstance(given, str) and re.fullmatch(r"-?\d+", given) and given not in table.columns:
        given = int(given)
    if isinstance(given, str):
        if not table.named and from_job:
            advice = f"It seems to have no header: give {table.key}.{key} as a position, or set {table.key}.header."
        elif not table.named:
            advice = "It seems to have no header, so give the column's position, counted from 0."
        return table.columns[names.locate(table.columns, given, table.name, advice)]
    if not -len(table.columns) <= given < len(table.columns):
        raise InputError(
            f"{table.name} has no position {given}: its {len(table.columns)} columns count from 0. {advice}"
        )
    return table.columns[given]


def many_columns(table: Table, given: Sequence[str | int], key: str) -> list[str]:
    chosen: list[str] = []
    present = set(table.columns)
    for entry in given:
        if isinstance(entry, str) and entry in present:
            found = [entry]
        elif isinstance(entry, str) and ".." in entry:
            first, last = (table.columns.index(one_column(table, end.strip(), key)) for end in entry.split("..", 1))
            found = list(table.columns[first : last + 1])
        elif isinstance(entry, str) and re.search(r"[*?\[]", entry):
            found = [name for name in table.columns if fnmatch.fnmatchcase(name.casefold(), entry.casefold())]
        else:
            found = [one_column(table, entry, key)]
        if not found:
            raise InputError(
                f"{entry!r} matches no column of {table.name}, which has {names.listing(table.columns)}. "
                f"Correct {table.key}.{key}."
            )
        chosen += found
    return list(dict.fromkeys(chosen))
