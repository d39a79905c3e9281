"""Publishing to a table. Each test runs on SQLite, and as a slow one on a real PostgreSQL."""

import datetime
import json
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sql

from halograph.storage import sql_table
from halograph.storage.errors import InputError, RunError
from halograph.tasks.predict import check_destination, publish
from support.postgres import postgres
from support.servers import free_port

PASSWORD = "s3cret%40x"  # for s3cret@x


@pytest.fixture(scope="module")
def server():
    port = free_port()
    with postgres(port, "owner", "s3cret@x", "CREATE ROLE reader LOGIN PASSWORD 'r3ad';"):
        yield f"postgresql://owner:{PASSWORD}@127.0.0.1:{port}"


class Database:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.engine = sql.create_engine(
            url.replace("postgresql:", "postgresql+psycopg2:"), poolclass=sql.NullPool, isolation_level="AUTOCOMMIT"
        )

    def __call__(self, statement):
        with self.engine.connect() as connection:
            result = connection.execute(sql.text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    def check(self, table="scores", **columns):
        check_destination(self.url, table, pa.table(columns).schema)

    def publish(self, table="scores", **columns):
        pq.write_table(pa.table(columns), path := self.folder / f"{uuid.uuid4().hex}.parquet")
        publish(path, self.url, table)

    def tables(self):
        return sql.inspect(self.engine).get_table_names()


@pytest.fixture
def on_postgres(server, tmp_path):
    name = f"d{uuid.uuid4().hex}"
    Database(f"{server}/postgres", tmp_path)(f"CREATE DATABASE {name}")
    return Database(f"{server}/{name}", tmp_path)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path):
    if request.param == "sqlite":
        return Database(f"sqlite:///{tmp_path}/scores.db", tmp_path)
    return request.getfixturevalue("on_postgres")


def test_values_and_awkward_names_arrive_as_they_are(database):
    moment = datetime.datetime(2031, 5, 24, 12, tzinfo=datetime.UTC)
    first = {
        "id": ["007", "é'\"; --"],
        "time": pa.array([moment, None], pa.timestamp("ns", "Europe/Paris")),
        "prediction": [True, False],
        "probabilities": pa.array([[0.25, 0.75], [1, 0]], pa.list_(pa.float32(), 2)),
        "label": [["a"], None],
        "score_(5%) :a ?": pa.array([0.25, 1], pa.float32()),
    }
    later = first | {'score_"%s" %(b)s': [2**62, None]}
    for columns in (first, later):
        database.check("Night's scores", **columns)
        database.publish("Night's scores", **columns)
    names = [column["name"] for column in sql.inspect(database.engine).get_columns("Night's scores")]
    one, two = database("""SELECT * FROM "Night's scores" ORDER BY id""")
    assert names == list(later) and datetime.datetime.fromisoformat(str(one[1])).utctimetuple()[:4] == (2031, 5, 24, 12)
    assert (one[0], one[2], json.loads(one[3]), *one[4:]) == ("007", True, [0.25, 0.75], '["a"]', 0.25, 2**62)
    assert two == ("é'\"; --", None, False, "[1, 0]", None, 1, None)


def test_a_reader_sees_the_old_rows_until_all_new_ones_are_in_and_views_and_indexes_stay(database, monkeypatch):
    database.publish(id=[1, 2], prediction=["old"] * 2)
    database("CREATE UNIQUE INDEX by_id ON scores (id)")
    database("CREATE VIEW counted AS SELECT prediction, count(*) AS n FROM scores GROUP BY prediction")
    seen, convert = [], sql_table._for_database
    monkeypatch.setattr(sql_table, "BATCH_VALUES", 4)
    monkeypatch.setattr(
        sql_table, "_for_database", lambda x: seen.append(database("SELECT * FROM counted")) or convert(x)
    )
    database.publish(id=range(6), prediction=["new"] * 6)
    assert seen == [[("old", 2)]] * 6 and database("SELECT * FROM counted") == [("new", 6)]

    monkeypatch.setattr(sql_table, "_for_database", convert)
    with pytest.raises(RunError, match=r"(?i)unique.*The predictions are kept in"):
        database.publish(id=[1, 2, 3, 1], prediction=["bad"] * 4, label=["x"] * 4)
    assert database("SELECT * FROM scores ORDER BY id") == [(number, "new") for number in range(6)]
    assert database.tables() == ["scores"]


def test_runs_that_publish_at_once_leave_the_rows_of_one(database):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda run: database.publish(id=range(2000), prediction=[run] * 2000), range(6)))
    assert database("SELECT count(*), count(DISTINCT prediction) FROM scores") == [(2000, 1)]


def test_the_check_changes_nothing(database, tmp_path):
    database.check(id=[1], prediction=[0.5])
    assert list(tmp_path.iterdir()) == [] and database.tables() == []
    database.publish(id=[1], prediction=[0.5])
    database.check(id=[2], prediction=[0.5], label=[0.5])
    assert database("SELECT * FROM scores") == [(1, 0.5)]


def test_a_table_that_cannot_take_the_predictions_is_refused_and_kept(database):
    for table, definition, message in [
        ("customers", "TABLE customers (id integer, name text)", "no column 'prediction'.* would be lost"),
        ("whole", "TABLE whole (id integer, prediction integer)", "'prediction' of whole is INTEGER"),
        ("strict", "TABLE strict (id integer, prediction real, note text NOT NULL)", "'note' of strict is NOT NULL"),
        ("seen", "VIEW seen AS SELECT * FROM whole", "is a view"),
    ]:
        database(f"CREATE {definition}")
        with pytest.raises(InputError, match=message):
            database.check(table, id=[1], prediction=[0.5])
    database("INSERT INTO customers VALUES (1, 'kept')")
    with pytest.raises(RunError, match="would be lost"):
        database.publish("customers", id=[1], prediction=[0.5])
    assert database("SELECT name FROM customers") == [("kept",)]
    with pytest.raises(InputError, match="leave class_scores out"):
        database.check(id=[1], prediction=["a"], score_a=[1], score_A=[1], **{"score_" + "é" * 30: [1]})


def test_a_sqlite_url_that_leads_to_no_database_is_refused(tmp_path):
    (tmp_path / "text.db").write_text("not a database, but long enough to have a header" * 9)
    for url, message in [("sqlite://", "names no SQLite file"), (f"sqlite:///{tmp_path}/text.db", "not a database")]:
        with pytest.raises(InputError, match=message):
            Database(url, tmp_path).check(id=[1], prediction=[1])


@pytest.mark.slow
def test_grants_stay_and_a_login_that_may_not_write_is_refused_without_its_password(on_postgres, tmp_path):
    on_postgres("CREATE SCHEMA ml")
    on_postgres.publish("ml.scores", id=[1], prediction=[0.5])
    on_postgres("GRANT USAGE ON SCHEMA ml TO reader; GRANT SELECT ON ml.scores TO reader")
    on_postgres.publish("ml.scores", id=[2], prediction=[0.5])
    reader = Database(on_postgres.url.replace(f"owner:{PASSWORD}", "reader:r3ad"), tmp_path)
    assert reader("SELECT id FROM ml.scores") == [(2,)]
    wrong = Database(on_postgres.url.replace("owner:", "owner:not"), tmp_path)
    closed = Database(f"postgresql://owner:{PASSWORD}@127.0.0.1:{free_port()}/x", tmp_path)
    for database, message in [(reader, "permission denied"), (wrong, "authentication failed"), (closed, "refused")]:
        for attempt, error in [(database.check, InputError), (database.publish, RunError)]:
            with pytest.raises(error, match=message) as raised:
                attempt("ml.scores", id=[3], prediction=[0.5])
            shown = "".join(traceback.format_exception(raised.value))
            assert "s3cret" not in shown and "r3ad" not in shown

    on_postgres("GRANT INSERT, DELETE ON ml.scores TO reader")  # no ownership is needed
    reader.check("ml.scores", id=[3], prediction=[0.5])
    reader.publish("ml.scores", id=[3], prediction=[0.5])
    assert reader("SELECT id FROM ml.scores") == [(3,)]


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("src TEXT, dst TEXT, score FLOAT", {"src": ["a"], "dst": ["b"], "score": [0.5]}),
        ("id TEXT, embedding TEXT", {"id": ["a"], "embedding": [[0.5]]}),
    ],
)
def test_a_users_own_table_with_the_same_columns_keeps_its_rows(database, columns, rows):
    key = next(iter(rows))
    database(f"CREATE TABLE mine ({columns})")
    database(f"INSERT INTO mine ({key}) VALUES ('kept')")
    with pytest.raises(InputError, match="mine has rows that Halograph did not write"):
        database.check("mine", **rows)
    with pytest.raises(RunError, match="did not write"):
        database.publish("mine", **rows)
    assert database(f"SELECT {key} FROM mine") == [("kept",)]

    database("DELETE FROM mine")
    for table in ("mine", "fresh") * 2:
        database.check(table, **rows)
        database.publish(table, **rows)
        assert database(f"SELECT {key} FROM {table}") == [("a",)]
