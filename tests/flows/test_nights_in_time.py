"""A shop's tables over two nights on the real platform, and then its champion in use."""

import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from support.cli import halograph
from support.few_nodes import assert_same_rows
from support.tables import add_rows, day, write_shop

pytestmark = pytest.mark.slow

FIRST, SECOND = "2024-04-11", "2024-04-12"  # days 101 and 102
IDS = ["new", "u7"]


def test_two_nights_and_then_the_champion_scores_and_explains(tmp_path, prefect_server):
    job = write_shop(
        tmp_path,
        timed=True,
        train={"epochs": 3, "warm_start": "shop@champion"},
        predict={"as_of": "{date}", "path": "scores-{date}.parquet", "from": "champion"},
        drift={"action": "stop", "ignore": ["scores"]},
        baselines={"trees": False},
        reorder="none",
        mapping={"strategy": "equal"},
    )

    (tmp_path / "site.yaml").write_text("profile: {workers: {w: {count: 2}}}")  # which saves measuring them

    def command(*arguments, date):
        options = ("--date", date, "--site", "site.yaml", "--json")
        return halograph(*arguments, *options, cwd=tmp_path, env={"PREFECT_API_URL": prefect_server.url}).json()

    first = command("run", job, "--workers", 2, date=FIRST)
    assert first["model"]["version"] == 1 and len(first["workers"]) == 2
    assert pq.read_table(first["predictions"])["time"].to_pylist() == [day(101).item()] * 60

    add_rows(job, "users", user_id=["new"], age=[0.0], taste=[[0.0, 1.0, 0.0]], joined_at=day([101]))
    add_rows(job, "orders", order_id=[900, 901], user_id=["new"] * 2, amount=[1.0] * 2, ordered_at=day([101, 102]))
    second = command("run", job, "--workers", 2, date=SECOND)
    assert second["loss"][0] < first["loss"][0]
    record = MlflowClient(second["mlflow"]["tracking_uri"]).get_run(second["mlflow"]["run_id"]).data
    assert "for version 1 on the same" in record.tags["champion"] and record.metrics["drift/features"] == 0
    published = pq.read_table(second["predictions"])
    assert published["time"].to_pylist() == [day(102).item()] * 61

    serving = ("--model", "shop@champion", "--set", "target={type: user}")
    whole = command("predict", job, *serving, "--workers", 2, date=SECOND)
    assert_same_rows(pq.read_table(whole["predictions"]), published, published["id"].to_pylist())
    few = command("predict", job, *serving, "--ids", ",".join(IDS), date=SECOND)
    assert_same_rows(pq.read_table(few["predictions"]), published, IDS)
    assert few["stages"]["ingest"]["reused"] and few["rows"][0]["time"] == f"{SECOND}T00:00:00"
    why = command("explain", job, *serving, "--id", "new", date=SECOND)
    assert why["score"] == pytest.approx(max(few["rows"][0]["probabilities"]), abs=1e-5)
    assert [(each["type"], each["id"]) for each in why["neighbours"]] == [("order", 900)]
