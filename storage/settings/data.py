"""The `data` and `target` sections of a job file."""

import codecs
import math
from dataclasses import dataclass, fields
from typing import Literal

from halograph.storage.errors import InputError
from halograph.storage.settings.fields import require, setting

AUTO = "auto"
TEXT_WIDTH = 2048
_LABEL_SEPARATOR = "Read each label as a list of classes, split at this text, as `;` does for `drama;comedy`."
_UNLABELLED = "Other labels that mean unlabelled, such as `[-1, unknown]`."
_PATH = "A file, folder, pattern or URL, or `dgl://NAME` for a `dgl.data` set."
_STRATIFY = "In a split by hash, move the few nodes that it takes for small classes to reach every split."


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """Where a table is, and what to assume where its text could be read in two ways."""

    path: str | None = setting(None, doc=_PATH, path=True)
    header: bool | None = setting(None, doc="Text: whether a row of column names comes first. Default: detected.")
    separator: str | None = setting(
        None, doc="Text: one character, `tab`, or `space` for any run of blanks. Default: detected."
    )
    decimal: Literal[".", ","] | None = setting(None, doc="Text: the decimal mark. Default: detected.")
    encoding: str | None = setting(None, doc="Text: a codec such as `cp1251`. Default: Unicode or Windows-1252.")
    skip_rows: int | None = setting(None, doc="Text: lines to pass over before the table. Default: detected.")
    comment: str | None = setting(
        None, doc='Text: what starts a comment line, or `""` for nothing. Default: `#` and `%`, detected.'
    )

    def check_text_settings(self, key: str) -> None:
        named = self.separator in (None, "tab", "space")
        single = len(str(self.separator).encode()) == 1 and str(self.separator) not in '"\r\n'
        require(named or single, f"{key}.separator", self.separator, "one ASCII character, tab or space")
        require((self.skip_rows or 0) >= 0, f"{key}.skip_rows", self.skip_rows, "at least 0")
        try:
            known = codecs.decode(b"", self.encoding or "utf-8") == ""
        except (LookupError, TypeError, ValueError):
            known = False
        require(known, f"{key}.encoding", self.encoding, "a text encoding such as utf-8 or cp1252")

    def keys_set(self) -> list[str]:
        """Those that ask for something: they are neither at their default nor null."""
        return [each.name for each in fields(self) if getattr(self, each.name) not in (each.default, None)]


@dataclass(frozen=True, kw_only=True)
class EdgeSettings(TableSettings):
    path: str = setting(doc=_PATH, path=True)
    src: str | int = setting(
        AUTO, doc="Column of source ids, by name or by position from 0. Messages flow from source to destination."
    )
    dst: str | int = setting(AUTO, doc="Column of destination ids. `auto` knows the common names.")
    weight: str | int | None = setting(None, doc="Column of edge weights. Repeated edges merge, and their weights add.")
    undirected: bool = setting(
        False, doc="Add each edge's reverse where it is missing. For links: (a, b) and (b, a) are the same link."
    )
    label: str | int | None = setting(
        AUTO, doc="Edge tasks: column of classes, lists of classes, or numbers. A null means unlabelled.", added=True
    )
    label_separator: str | None = setting(None, doc=_LABEL_SEPARATOR, added=True)
    unlabelled: tuple[str | int, ...] = setting((), doc=_UNLABELLED, added=True)
    split: str | int | None = setting(
        AUTO,
        doc="Edges and links: column of `train`, `val`, `test` or null. Without one, `time` or `split_time` decides, "
        "or else a hash of the pair.",
        added=True,
    )
    time: str | int | None = setting(
        None,
        doc="Column of dates or numbers: [when each edge happened](../guides/time.md). Only later examples see it.",
        added=True,
    )
    split_time: str | int | None = setting(
        None,
        doc="Edges and links: a column of dates or numbers that only splits. The oldest train, and the newest test.",
        added=True,
    )
    split_shares: tuple[float, float, float] = setting(
        (0.8, 0.1, 0.1), doc="Shares for training, validation and test, in a split by hash or time.", added=True
    )
    features: tuple[str | int, ...] = setting(
        (),
        doc="Feature columns of numbers, lists or categories: names, positions, ranges or patterns. Rows with "
        "features never merge.",
        added=True,
    )
    categories: tuple[str | int, ...] = setting(
        (), doc="Feature columns to read as categories even where they look like numbers.", added=True
    )
    relation: str | int | None = setting(
        None, doc="Column that names each edge's type, as in a knowledge graph.", added=True
    )

    def __post_init__(self) -> None:
        self.check_text_settings("data.edges")
        _check_labels(self, "data.edges")
        require(self.time != AUTO, "data.edges.time", self.time, "a column, as an edge's time is never guessed")
        _check_one_time(self, "data.edges")


@dataclass(frozen=True, kw_only=True)
class NodeSettings(TableSettings):
    path: str | None = setting(None, doc=f"{_PATH} Only `embedding` can be set without it.", path=True)
    id: str | int = setting(AUTO, doc="Column of node ids, by name or by position from 0.")
    features: tuple[str | int, ...] | str = setting(
        AUTO,
        doc="Feature columns: names, positions, ranges (`1..20`) or patterns (`word_*`). `auto` takes a column named "
        "`features`, or else every numeric column without another role. With none, degrees are the features.",
    )
    categories: tuple[str | int, ...] = setting(
        (), doc="Feature columns to read as categories even where they look like numbers, such as postcodes."
    )
    text: tuple[str | int, ...] = setting((), doc="Feature columns of free text, in any script.", added=True)
    text_model: str | None = setting(
        None,
        doc="Embed `text` with this sentence-transformers model instead of counting its terms: a name on the Hugging "
        "Face Hub, or a folder. Needs `halograph[text]`.",
        path=True,
        or_name=True,
        added=True,
    )
    dates: tuple[str | int, ...] = setting(
        (),
        doc="Feature columns of dates, as text or Unix times. Parquet's dates and timestamps need no mention here.",
        added=True,
    )
    tags: tuple[str | int, ...] = setting(
        (), doc="Feature columns with any number of values a node: lists, or text such as `red;sale`.", added=True
    )
    embedding: int | None = setting(
        None,
        doc="Learn a vector of this width for each node, beside its features; 0 for none. Default: as wide as the "
        "model, where links are predicted between nodes without features.",
        added=True,
    )
    time: str | int | None = setting(
        None, doc="Column of dates or numbers: [when each node came to exist](../guides/time.md).", added=True
    )
    label: str | int | None = setting(
        AUTO,
        doc="Column of labels, or null for none: classes, lists of classes, or numbers to regress. "
        "A null value means unlabelled.",
    )
    label_separator: str | None = setting(None, doc=_LABEL_SEPARATOR, added=True)
    unlabelled: tuple[str | int, ...] = setting((), doc=_UNLABELLED)
    split: str | int | None = setting(
        AUTO, doc="Column of `train`, `val`, `test` or null. Without one, a hash of the id decides."
    )
    split_time: str | int | None = setting(
        None, doc="Split by this column of dates or numbers instead: the oldest nodes train and the newest test."
    )
    split_shares: tuple[float, float, float] = setting(
        (0.6, 0.2, 0.2), doc="Shares of labelled nodes for training, validation and test, in a split by hash or time."
    )
    stratify: bool = setting(False, doc=_STRATIFY, added=True)

    def __post_init__(self) -> None:
        self.check_text_settings("data.nodes")
        if self.path is None and set(self.keys_set()) - {"embedding"}:
            raise InputError("data.nodes.path is missing.")
        require((self.embedding or 0) >= 0, "data.nodes.embedding", self.embedding, "a width such as 64, or 0")
        _check_labels(self, "data.nodes")
        _check_one_time(self, "data.nodes")
        one_rule = self.split_time is None or self.split in (AUTO, None)
        require(one_rule, "data.nodes.split", self.split, "left out, as data.nodes.split_time is set")
        has_use = self.text_model is None or bool(self.text_model and self.text)
        require(has_use, "data.nodes.text_model", self.text_model, "a model for the columns in data.nodes.text")


@dataclass(frozen=True, kw_only=True)
class NodeTypeSettings(NodeSettings):
    id: str | int | None = setting(  # type: ignore[assignment]
        AUTO, doc="Column of ids, or null for rows that have none and that nothing refers to."
    )
    references: dict[str, str] | None = setting(
        None, doc="Foreign keys, as `{COLUMN: NODE TYPE}`. Each makes an edge type, and is no feature.", added=True
    )
    time: str | int | None = setting(
        AUTO,
        doc="Column of dates or numbers, or one of `references` whose row's time it takes. `auto` takes the latest "
        "time among the rows that it refers to, if they have any.",
        added=True,
    )


@dataclass(frozen=True, kw_only=True)
class EdgeTypeSettings(EdgeSettings):
    src_type: str = setting(doc="The node type of the sources.")
    dst_type: str = setting(doc="The node type of the destinations.")


@dataclass(frozen=True, kw_only=True)
class TargetSettings(TableSettings):
    type: str | None = setting(
        None,
        doc="In a typed graph: the node or edge type that is learned. Default: [the only one that "
        "fits](data.md#typed-graphs).",
        added=True,
    )
    path: str | None = setting(
        None,
        doc="Examples in a table of their own, or for links the pairs to score: a file, folder, pattern or URL. The "
        "predictions have one row for each of its rows.",
        path=True,
    )
    id: str | int = setting(AUTO, doc="Column of node ids, by name or by position from 0.")
    src: str | int = setting(AUTO, doc="Edges and links: column of source ids.", added=True)
    dst: str | int = setting(AUTO, doc="Edges and links: column of destination ids.", added=True)
    relation: str | int | None = setting(
        AUTO, doc="Column of relations, where the edges have them. Default: named as in the edge table.", added=True
    )
    negatives: str | None = setting(
        None,
        doc="Links: [a table of pairs](data.md#given-negatives) to rank held-out links against, instead of all nodes.",
        path=True,
        added=True,
    )
    label: str | int | None = setting(AUTO, doc="Column of labels. A row with a null label is only scored.")
    label_separator: str | None = setting(None, doc=_LABEL_SEPARATOR)
    unlabelled: tuple[str | int, ...] = setting((), doc=_UNLABELLED)
    split: str | int | None = setting(
        AUTO, doc="Column of `train`, `val`, `test` or null. Without one, `time` decides, or else a hash of the id."
    )
    time: str | int | None = setting(
        AUTO, doc="Column of dates or numbers, which the predictions repeat. Where rows have times, each sees its past."
    )
    split_shares: tuple[float, float, float] = setting(
        (0.6, 0.2, 0.2), doc="Shares of labelled rows for training, validation and test, in a split by hash or time."
    )
    val_from: str | int | float | None = setting(
        None, doc="Where tables have times: examples from this date on validate, and earlier ones train.", added=True
    )
    test_from: str | int | float | None = setting(None, doc="Examples from this date on are the test.", added=True)
    stratify: bool = setting(False, doc=_STRATIFY, added=True)

    def __post_init__(self) -> None:
        self.check_text_settings("target")
        _check_labels(self, "target")
        # The keys that say how text is read hold for the negatives too.
        of_negatives = {"negatives", "relation", *(each.name for each in fields(TableSettings))}
        given = set(self.keys_set()) - {"type", "val_from", "test_from"}
        if self.path is None and (given - of_negatives if self.negatives else given or not self.keys_set()):
            advice = " A column of a table of the graph is named beside that table's path instead."
            raise InputError("target.path is missing." + advice * bool(given & {"label", "split", "time"}))


def _check_one_time(table: EdgeSettings | NodeSettings, key: str) -> None:
    if table.time not in (None, AUTO) and table.split_time is not None:
        raise InputError(
            f"{key}.time and {key}.split_time are both set. Keep `time`, which splits too and shows each example "
            "only its past, or `split_time`, which only splits."
        )


def _check_labels(table: EdgeSettings | NodeSettings | TargetSettings, key: str) -> None:
    shares = list(table.split_shares)
    whole = min(shares) >= 0 and shares[0] > 0 and math.isclose(sum(shares), 1, abs_tol=1e-6)
    require(whole, f"{key}.split_shares", shares, "three shares that add up to 1, the first above 0")
    require(table.label_separator != "", f"{key}.label_separator", "", "some text, such as `;`")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    edges: EdgeSettings | None = setting(None, doc="Where the edges are. A typed graph has the two `_types` instead.")
    nodes: NodeSettings | None = setting(
        None, doc="Where the nodes are. Default: those that the edge file holds or names."
    )
    node_types: dict[str, NodeTypeSettings] | None = setting(
        None,
        doc="A [typed graph](../guides/tables.md)'s tables of nodes, by name. Each has its own ids, and takes the keys "
        "of `data.nodes`.",
        added=True,
    )
    edge_types: dict[str, EdgeTypeSettings] | None = setting(
        None,
        doc="A typed graph's tables of edges, by name. Each gets its reverse, and takes the keys of `data.edges`.",
        added=True,
    )
    normalize: Literal["none", "row", "standard", "quantile", "piecewise"] = setting(
        "none",
        doc="`row` divides each row by the sum of its absolute values. `standard` gives each numeric column mean 0 "
        "and deviation 1 over the training rows. `quantile` replaces each number by the normal score of its rank, "
        "and `piecewise` adds [codes for up to 8 bins](data.md#scaling).",
    )
    degrees: bool = setting(
        False, doc="Add the logarithms of each node's in-degree and out-degree to its features.", added=True
    )
    text_width: int = setting(
        TEXT_WIDTH, doc="The most inputs for each column of `data.nodes.text`: one for each frequent term.", added=True
    )
    fill: Literal["error", "zero", "mean"] = setting(
        "error", doc="What replaces a missing or infinite feature value. `mean` is taken over the training nodes."
    )
    dangling: Literal["error", "drop"] = setting(
        "error", doc="What to do with an edge that names an unknown node, or lacks an id."
    )
    max_shrink: float | None = setting(
        None,
        doc="Stop if nodes, edges or labelled examples fell by more than this share (0.2) since the last good run.",
    )

    def __post_init__(self) -> None:
        share = self.max_shrink is None or 0 <= self.max_shrink < 1
        require(share, "data.max_shrink", self.max_shrink, "at least 0 and below 1, such as 0.2")
        require(self.text_width >= 1, "data.text_width", self.text_width, "at least 1")
        if not self.is_typed and self.edges is None:
            raise InputError("data.edges is missing.")
        if self.is_typed and (self.nodes or self.edges):
            plain, typed = "nodes" if self.nodes else "edges", "node_types" if self.node_types else "edge_types"
            raise InputError(
                f"data.{plain} is for a plain graph and data.{typed} for a typed one. Move data.{plain} under "
                f"data.{plain[:-1]}_types, with a name."
            )
        guessed = self.nodes is not None and self.nodes.time == AUTO
        require(not guessed, "data.nodes.time", AUTO, "a column, as there are no references to take a time from")

    @property
    def is_typed(self) -> bool:
        return bool(self.node_types or self.edge_types)

    @property
    def node_entries(self) -> list[NodeSettings]:
        """`nodes`, or each of `node_types`."""
        return [*filter(None, [self.nodes]), *(self.node_types or {}).values()]

    @property
    def edge_entries(self) -> list[EdgeSettings]:
        return [*filter(None, [self.edges]), *(self.edge_types or {}).values()]

    @property
    def has_times(self) -> bool:
        times = [each.time for each in self.node_entries] + [each.time for each in self.edge_entries]
        return any(time not in (None, AUTO) for time in times)

    @property
    def has_schema(self) -> bool:
        """Whether the graph is stored by type. A plain one with times is, as one type of nodes and one of edges."""
        return self.is_typed or self.has_times

    @property
    def edge_table(self) -> EdgeSettings:
        """`edges`, for code that only plain graphs reach."""
        assert self.edges is not None
        return self.edges

    @property
    def node_table(self) -> NodeSettings | None:
        """`nodes`, unless it names no table."""
        return self.nodes if self.nodes and self.nodes.path is not None else None

    @property
    def ranks_numbers(self) -> bool:
        return self.normalize in ("quantile", "piecewise")
