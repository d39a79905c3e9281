import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.config.settings_file import as_written, parse_overrides
from halograph.storage.errors import InputError


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: e.csv}}\npredict: {from: champion}\ndrift: {action: off}")
    return lambda *assignments: load_job(tmp_path / "job.yaml", parse_overrides(assignments), "2031-05-24")


def test_the_key_from_is_read_and_written_under_that_name(job):
    assert (job().predict.from_, job("predict.from=run").predict.from_) == ("champion", "run")
    written = as_written(job())
    assert written["predict"]["from"] == "champion" and "from_" not in written["predict"]


def test_one_name_needs_no_brackets(job):
    found = job("drift.ignore=age", "predict.columns=label")
    assert (found.drift.ignore, found.predict.columns) == (("age",), ("label",))


def test_a_sqlite_file_is_relative_to_the_job(job, tmp_path):
    assert job("predict.path=sqlite:///out/{date}.db").predict.path == f"sqlite:///{tmp_path}/out/2031-05-24.db"
    assert job("predict.path=sqlite:////data/a.db").predict.path == "sqlite:////data/a.db"


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["predict.from=best"], r"predict\.from is 'best', but must be 'run' or 'champion'"),
        (["predict.from_=run"], r"Did you mean predict\.from\?"),
        (["predict.columns=[labels]"], r"predict\.columns is 'labels', but must be 'label', 'split'"),
        (["predict.columns=[label, label]"], "without repeats"),
        (["predict.path=a.csv", "predict.table=scores"], "predict.table is 'scores', but must be left out"),
        (["predict.table=a.b.c"], "NAME or SCHEMA.NAME"),
        (["predict.path=mysql://me:s3cret@127.0.0.1/db"], "only to PostgreSQL and SQLite"),
        (["predict.path=postgresql://me:1/ s3cret@127.0.0.1/db"], "Percent-encode"),
        (["predict.path=postgresql://me:a@s3cret@127.0.0.1/db"], "Percent-encode"),
        (["drift.limit=30"], "below 1"),
    ],
)
def test_a_mistake_is_named(job, assignments, message):
    with pytest.raises(InputError, match=message) as raised:
        job(*assignments)
    assert "s3cret" not in str(raised.value)
