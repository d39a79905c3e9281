"""The `predict` section of a job file."""

import re
from dataclasses import dataclass
from typing import Literal

from halograph.storage.errors import InputError
from halograph.storage.settings.fields import require, setting

DEFAULT_TABLE = "predictions"
MOST_TOP_K = 10_000
_DATABASES = r"(sqlite|postgres(ql)?)(\+\w+)?://"
_OTHER_DATABASES = r"(mysql|mariadb|mssql|oracle|duckdb|snowflake|bigquery|redshift|clickhouse)(\+\w+)?://"


def is_database(path: str) -> bool:
    return re.match(_DATABASES, path) is not None


@dataclass(frozen=True, kw_only=True)
class PredictSettings:
    embeddings: bool = setting(False, doc="Add an `embedding` column: each node's input to the last layer.")
    path: str | None = setting(
        None,
        doc="Also publish the predictions to this file or URL: Parquet, unless it ends in `.csv`, `.tsv`, `.jsonl` or "
        "`.feather`. A `postgresql://` or `sqlite:///` URL names a [database](../guides/scores.md#a-sql-table).",
        path=True,
    )
    table: str | None = setting(
        None,
        doc=f"Where `predict.path` is a database: the table whose rows are replaced, as `NAME` or `SCHEMA.NAME`. "
        f"Default `{DEFAULT_TABLE}`.",
        added=True,
    )
    columns: tuple[Literal["label", "split", "class_scores", "model_version"], ...] = setting(
        (), doc="[More columns](../guides/scores.md#more-columns) for the predictions.", added=True
    )
    from_: Literal["run", "champion"] = setting(
        "run",
        doc="Whose predictions a run publishes: its own model's, or those of whichever model is the champion after it.",
        added=True,
    )
    threshold: Literal["f1", "balanced_accuracy"] | float | None = setting(
        None,
        doc="For two classes: the probability from which the rarer one is predicted, or the validation score by which "
        "to choose it. It is stored with the model. Default: the likelier class is predicted. For lists of classes: "
        "the probability above which each is predicted, by default 0.5.",
        added=True,
    )
    as_of: str | int | float | None = setting(
        None,
        doc="Where examples have times: score every node of the target type, or find new links, [as of this "
        'date](../guides/time.md#nightly-scores). A nightly job has `"{date}"`.',
        added=True,
    )
    top_k: int = setting(10, doc="Links: how many new ones each source gets, and the K of the metrics.", added=True)
    search: Literal["auto", "exact", "approximate"] = setting(
        "auto",
        doc="Links: how the best are found. `auto` is exact up to [a size](../guides/ranking.md#large-graphs), and "
        "beyond it uses an approximate index and reports its recall.",
        added=True,
    )

    def __post_init__(self) -> None:
        require(1 <= self.top_k <= MOST_TOP_K, "predict.top_k", self.top_k, f"between 1 and {MOST_TOP_K:,}")
        require(len(set(self.columns)) == len(self.columns), "predict.columns", list(self.columns), "without repeats")
        if self.table is not None:
            named = re.fullmatch(r"[^.]+(\.[^.]+)?", self.table) is not None
            require(named, "predict.table", self.table, "NAME or SCHEMA.NAME")
        if self.path:
            _check_path(self.path, self.table)


def _check_path(path: str, table: str | None) -> None:
    if other := re.match(_OTHER_DATABASES, path):
        raise InputError(f"predict.path is in {other[1]}, but tables are written only to PostgreSQL and SQLite.")
    fits = table is None or is_database(path)
    require(fits, "predict.table", table, "left out, as predict.path is no postgresql:// or sqlite:/// URL")
    # Nothing could tell where such a password ends, and so keep all of it out of messages and records.
    password = re.match(r"postgres[\w+]*://[^/:]*:(.*)@", path, re.DOTALL)
    if password and re.search(r'^:|[\s"/@?#]', password[1]):
        raise InputError(
            "predict.path has a password with characters that a URL cannot hold. Percent-encode them, as %40 for @, "
            "or leave the password out and set PGPASSWORD."
        )
