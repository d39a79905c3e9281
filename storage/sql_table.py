"""Replaces the rows of a table in PostgreSQL or SQLite with a Parquet file of predictions.

The rows are deleted and inserted in one transaction. The table itself stays, and so do its views, grants and indexes.
"""

import importlib.util
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sql
from sqlalchemy.schema import CreateColumn

from halograph.storage.errors import InputError
from halograph.storage.exports import as_cell

BATCH_VALUES = 100_000
CONNECT_SECONDS = 15
LOCK_SECONDS = 120  # for another writer, or in SQLite a reader, to finish
SQLITE_CACHE_KB = 256_000  # until the new rows outgrow this, SQLite lets others go on reading the old ones
POSTGRES_NAME_BYTES = 63  # it cuts a longer name short without a word
# A table that lacks one of these keys, or the first of these values that the predictions have, holds something else.
TELLTALE_KEYS, TELLTALE_VALUES = ("id", "src", "dst", "rank"), ("prediction", "score", "embedding")
# Without one of these, the columns are also those of a user's ratings or vectors. Such a table gets an index as a mark.
SURE_SIGNS, MARK = ("prediction", "rank"), "halograph_"

_NUMBERS = (sql.Float, sql.Numeric)
_TIMES = (sql.DateTime, sql.Date)


class DatabaseError(Exception):
    """The database's or its driver's own words, without the statement and its values."""


def check_table(url: str, name: str, schema: pa.Schema) -> None:
    """Try all that `replace_rows` does, on no rows, and take it back."""
    address, trial_file = _address(url), None
    if (file := _sqlite_file(address)) and not file.exists():  # connecting would leave an empty database
        trial_file = file.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
        address = address.set(database=str(trial_file))
    try:
        with _transaction(address) as connection:
            table = _prepared_table(connection, name, schema)
            connection.execute(table.delete().where(sql.false()))
            nothing = sql.select(*(sql.null() for _ in table.columns)).where(sql.false())
            connection.execute(table.insert().from_select(list(table.columns), nothing))
    finally:
        if trial_file:
            trial_file.unlink(missing_ok=True)


def replace_rows(predictions: Path, url: str, name: str) -> None:
    with pq.ParquetFile(predictions) as file, _transaction(_address(url)) as connection:
        if connection.dialect.name == "postgresql":  # two runs at once would each miss the other's rows, and add theirs
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(sql.func.hashtext(name.rpartition(".")[2]))))
        table = _prepared_table(connection, name, file.schema_arrow)
        connection.execute(table.delete())
        width = sum(getattr(field.type, "list_size", 1) for field in file.schema_arrow)
        for batch in file.iter_batches(max(BATCH_VALUES // width, 1), use_threads=False):
            cells = pa.record_batch([_for_database(column) for column in batch.columns], names=table.columns.keys())
            connection.execute(table.insert(), cells.to_pylist())
        connection.commit()


def _address(url: str) -> sql.URL:
    try:
        address = sql.make_url(re.sub(r"^postgres(?=[+:])", "postgresql", url))
    except (sql.exc.ArgumentError, ValueError):
        raise InputError(
            "predict.path is not a database's URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:///FILE."
        ) from None
    if address.drivername == "postgresql":  # which driver is the default depends on SQLAlchemy's version
        driver = next((name for name in ("psycopg2", "psycopg") if importlib.util.find_spec(name)), None)
        if driver is None:
            raise InputError("predict.path is in PostgreSQL, whose driver is missing. Run: pip install psycopg2-binary")
        address = address.set(drivername=f"postgresql+{driver}")
    if address.get_backend_name() == "sqlite" and address.database in (None, "", ":memory:"):
        raise InputError("predict.path names no SQLite file. Write it as sqlite:///scores.db.")
    return address


def _sqlite_file(address: sql.URL) -> Path | None:
    return Path(address.database or "") if address.get_backend_name() == "sqlite" else None


@contextmanager
def _transaction(address: sql.URL) -> Iterator[sql.Connection]:
    """It is rolled back, unless the block commits it."""
    options: dict[str, Any] = {}
    try:
        if file := _sqlite_file(address):
            file.parent.mkdir(parents=True, exist_ok=True)
            # Left to itself, Python's driver would create and alter a table outside the transaction.
            options, opening = {"timeout": LOCK_SECONDS}, [f"PRAGMA cache_size = -{SQLITE_CACHE_KB}", "BEGIN IMMEDIATE"]
        else:
            if address.get_driver_name().startswith("psycopg") and "connect_timeout" not in address.query:
                options = {"connect_timeout": CONNECT_SECONDS}
            opening = [f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'"]
        with sql.create_engine(address, poolclass=sql.NullPool, connect_args=options).connect() as connection:
            for statement in opening:
                connection.exec_driver_sql(statement)
            yield connection
    except (sql.exc.SQLAlchemyError, ImportError, OSError, OverflowError, ValueError) as error:
        raise DatabaseError(" ".join(str(getattr(error, "orig", None) or error).split()).rstrip(".")) from None


def _prepared_table(connection: sql.Connection, full_name: str, schema: pa.Schema) -> sql.Table:
    """The table, made or widened so that it has a column for each of `schema`'s."""
    namespace, _, name = full_name.rpartition(".")
    sqlite = connection.dialect.name == "sqlite"
    _check_names([name], sqlite)
    _check_names(schema.names, sqlite)
    # A class's name may hold anything, and the keys become the statement's placeholders.
    columns = [sql.Column(field.name, _sql_type(field.type), key=f"c{at}") for at, field in enumerate(schema)]
    table = sql.Table(name, sql.MetaData(), *columns, schema=namespace or None)
    inspector = sql.inspect(connection)
    if not inspector.has_table(name, table.schema):
        table.create(connection)
        _claim(connection, table)
        return table
    if name in inspector.get_view_names(table.schema):
        raise InputError(f"predict.table: {full_name} is a view. Name a table.")

    def same(text: str) -> str:
        return text.lower() if sqlite else text

    existing = {same(column["name"]): column for column in inspector.get_columns(name, table.schema)}
    if lacking := [each for each in _telltale_columns(schema) if each not in existing]:
        raise InputError(
            f"predict.table: {full_name} has no column {lacking[0]!r}, so it seems to hold something other than "
            "predictions, and its rows would be lost. Name another table."
        )
    for column in columns:
        found = existing.pop(same(column.name), None)
        if found is None:
            quoted = connection.dialect.identifier_preparer.format_table(table)
            connection.exec_driver_sql(f"ALTER TABLE {quoted} ADD COLUMN {CreateColumn(column).compile(connection)}")
        elif not _holds(found["type"], column.type):
            raise InputError(
                f"predict.table: the column {column.name!r} of {full_name} is {found['type']}, and the predictions "
                f"have {column.type} there. Alter the column, or name another table."
            )
    for other in existing.values():
        filled = other["default"] is not None or other.get("identity") or other.get("computed")
        if not (other["nullable"] or filled or other.get("primary_key")):
            raise InputError(
                f"predict.table: the column {other['name']!r} of {full_name} is NOT NULL, and the predictions have "
                "nothing for it. Give it a default, or drop it."
            )
    _claim(connection, table)
    return table


def _claim(connection: sql.Connection, table: sql.Table) -> None:
    """Where its columns cannot tell that a table holds predictions, take it only if it is marked or empty."""
    if any(column.name in SURE_SIGNS for column in table.columns):
        return
    indexes = sql.inspect(connection).get_indexes(table.name, table.schema)
    if any((index["name"] or "").startswith(MARK) for index in indexes):
        return
    if connection.execute(sql.select(sql.literal(1)).select_from(table).limit(1)).first():
        raise InputError(
            f"predict.table: {table.fullname} has rows that Halograph did not write, and they would be lost. Name "
            "another table, or empty this one."
        )
    sql.Index(MARK + uuid.uuid4().hex[:12], table.columns[0]).create(connection)


def _telltale_columns(schema: pa.Schema) -> list[str]:
    keys, values = ([name for name in names if name in schema.names] for names in (TELLTALE_KEYS, TELLTALE_VALUES))
    return keys + values[:1]


def _check_names(names: list[str], sqlite: bool) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not sqlite and len(name.encode()) > POSTGRES_NAME_BYTES:
            raise InputError(
                f"predict.table: the name {name!r} is over PostgreSQL's {POSTGRES_NAME_BYTES} bytes. Shorten it, or if "
                "it is a class's, leave class_scores out of predict.columns."
            )
        if sqlite and seen.setdefault(name.lower(), name) != name:
            raise InputError(
                f"predict.table: SQLite takes {seen[name.lower()]!r} and {name!r} for one column. Rename a class, or "
                "leave class_scores out of predict.columns."
            )


def _sql_type(kind: pa.DataType) -> sql.types.TypeEngine[Any]:
    if pa.types.is_boolean(kind):
        return sql.Boolean()
    if pa.types.is_integer(kind):
        return sql.BigInteger()
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return sql.Double()
    if pa.types.is_timestamp(kind):
        return sql.DateTime(timezone=kind.tz is not None)
    return sql.Date() if pa.types.is_date(kind) else sql.Text()


def _holds(existing: sql.types.TypeEngine[Any], wanted: sql.types.TypeEngine[Any]) -> bool:
    """False where a database would change values to fit, as by rounding 0.7 or reading the id `007` as 7."""
    if isinstance(existing, sql.Integer):
        return isinstance(wanted, sql.Integer)
    if isinstance(existing, _NUMBERS):
        return isinstance(wanted, (sql.Integer, *_NUMBERS))
    if isinstance(existing, sql.Boolean):
        return isinstance(wanted, sql.Boolean)
    if isinstance(existing, _TIMES):
        return isinstance(wanted, (sql.Text, *_TIMES))
    return not isinstance(existing, sql.ARRAY)  # lists are written as JSON


def _for_database(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):  # SQLite keeps no time zone
        return column.cast(pa.timestamp("us", column.type.tz and "UTC"), safe=False)
    return as_cell(column)
