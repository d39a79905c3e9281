"""A user's path on real servers: compare two settings, open the UIs, and leave a schedule running.

The tests share one workspace and one pair of servers, as each takes many seconds to make.
"""

import csv
import datetime
import shutil
import signal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import psutil
import pyarrow.parquet as pq
import pytest

from halograph.storage.quoting import for_line
from support.awkward import AWKWARD, rendered
from support.browser import browser_page
from support.cli import halograph, wait_until
from support.file_server import file_server
from support.jobs import CLASSES, write_job
from support.services import Service
from support.written import files_holding

pytestmark = pytest.mark.slow

STAGES = ["ingest", "reorder", "profile", "map", "partition", "cache", "baselines", "train", "predict"]
ANY_PORTS = ("--prefect-port", 0, "--mlflow-port", 0)
ZONE = "Pacific/Kiritimati"  # 14 hours ahead of UTC
ENDLESS = {"epochs": "1000000"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nightly")
    write_job(folder, train={"mode": "sampled", "epochs": 3}, predict={"path": "published.parquet"})
    return folder


@pytest.fixture(scope="module")
def compared(folder):
    """Made before any server runs."""
    command = halograph("compare", "job.yaml", "--vary", "train.lr=1e-2,1e-3", "--workers", 2, "--json", cwd=folder)
    return SimpleNamespace(runs=command.json()["runs"], published=(folder / "published.parquet").exists())


@pytest.fixture(scope="module")
def ui(folder, compared):
    with Service("ui", *ANY_PORTS, cwd=folder) as service:
        service.prefect, service.mlflow = service.servers()
        yield service
        service.stop(signal.SIGTERM)
        assert not (folder / ".halograph" / "servers.json").exists()


@pytest.fixture
def serve(folder, ui):
    """Starts a schedule, and returns it with its deployment."""
    services = []

    def start(name, *options, cron="0 2 1 * *", flow="halograph-run"):
        options = "--name", name, "--cron", cron, "--timezone", ZONE, *options
        services.append(Service("schedule", "job.yaml", *options, cwd=folder))
        services[-1].says("next run")
        assert [server.url for server in services[-1].servers()] == [ui.prefect.url, ui.mlflow.url]
        return services[-1], ui.prefect.deployment(f"{flow}/{name}")

    yield start
    for service in services:
        service.__exit__()


def finished(service, ui, run_id):
    run = service.until(lambda: ui.prefect.ended(run_id))
    assert run["state_type"] == "COMPLETED", run["state"]["message"]
    return ui.mlflow.run_of(run_id)


def await_training(service, prefect, run_id):
    """Wait until Prefect's log shows an epoch."""
    service.until(lambda: any(log.startswith("epoch ") for log in prefect.logs(run_id)) or prefect.ended(run_id))
    assert service.processes("halograph.trainer.rank"), service.output


def await_idle(service):
    wait_until(lambda: service.processes() == [psutil.Process(service.process.pid)], 60, lambda: service.output)


def test_compare_shares_stages_under_one_parent_and_promotes_nothing(compared, ui):
    first, second = compared.runs
    assert [run["varied"] for run in compared.runs] == [{"train.lr": 0.01}, {"train.lr": 0.001}]
    assert first["loss"] != second["loss"]
    assert all(second["stages"][name]["reused"] for name in ("ingest", "reorder"))
    assert not compared.published
    assert not first["model"]["champion"] and not second["model"]["champion"]

    first, second = (ui.mlflow.run(run["mlflow"]["run_id"]) for run in compared.runs)
    assert first["tags"]["mlflow.parentRunId"] == second["tags"]["mlflow.parentRunId"]
    assert ui.mlflow.run(first["tags"]["mlflow.parentRunId"])["status"] == "FINISHED"
    assert (first["params"].keys(), first["metrics"].keys()) == (second["params"].keys(), second["metrics"].keys())
    assert [key for key, value in first["params"].items() if second["params"][key] != value] == ["train.lr"]


def test_runs_from_before_the_servers_started_are_in_both(compared, ui):
    run = ui.mlflow.run(compared.runs[0]["mlflow"]["run_id"])
    for plot in ("learning-curves", "time-by-worker", "link-traffic", "cache"):
        assert ui.mlflow.artifact(run["run_id"], f"plots/{plot}.png").startswith(b"\x89PNG")
    flow_run_id = run["tags"]["prefect.flow_run_id"]
    assert ui.prefect.run(flow_run_id)["name"] == run["run_name"] == "train.lr=0.01"
    assert list(ui.prefect.tasks(flow_run_id)) == STAGES


def test_the_servers_listen_on_loopback_and_a_second_ui_names_them(folder, ui):
    sockets = [found for process in ui.processes() for found in process.net_connections()]
    listening = {f"http://{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {ui.prefect.url, ui.mlflow.url}
    assert all(url.startswith("http://127.0.0.1:") for url in listening)
    assert halograph("ui", *ANY_PORTS, cwd=folder).stdout.split()[1::2] == [ui.prefect.url, ui.mlflow.url]


def test_a_schedule_fires_twice_by_itself_and_sees_new_data(folder, ui, serve):
    write_job(folder / "fresh", nodes=270)
    tables = [f"--set=data.{table}.path=fresh/{table}.parquet" for table in ("edges", "nodes")]
    service, deployment = serve("often", *tables, cron="* * * * * */5")  # so each is due before the last has ended

    first = service.until(lambda: ui.prefect.runs(deployment, "RUNNING"))[0]["id"]
    service.until(lambda: "data" in ui.prefect.artifacts(first))
    write_job(folder / "fresh", nodes=300, seed=1)
    second = service.until(lambda: ui.prefect.runs(deployment, "RUNNING", "COMPLETED", "FAILED")[1:])[0]["id"]
    ui.prefect.post(f"/deployments/{deployment['id']}/pause_deployment")

    for run_id, nodes in ((first, 270), (second, 300)):
        record, run = finished(service, ui, run_id), ui.prefect.run(run_id)
        due = datetime.datetime.fromisoformat(run["expected_start_time"]).astimezone(ZoneInfo(ZONE))
        assert run["auto_scheduled"]
        assert run["name"] == record["run_name"] == f"{due:%Y-%m-%d %H.%M.%S} often"
        assert (record["status"], record["metrics"]["data/nodes"]) == ("FINISHED", nodes)
        wait_until(lambda run_id=run_id: ui.prefect.tasks(run_id).get("predict") == "Completed", 30)
        assert ui.prefect.tasks(run_id)["ingest"] == "Completed"
        artifacts = ui.prefect.artifacts(run_id)
        assert f"{record['metrics']['val_accuracy']:.4f}" in artifacts["result"]
        assert f"{ui.mlflow.url}/#/experiments/{record['experiment_id']}/runs/{record['run_id']}" in artifacts["mlflow"]
        assert f"| {nodes} |" in artifacts["data"]
        assert artifacts["progress"] == 100
    first, second = ui.prefect.run(first), ui.prefect.run(second)
    assert second["expected_start_time"] < first["end_time"] < second["start_time"]
    assert pq.read_metadata(folder / "published.parquet").num_rows == 300
    service.stop()


def test_a_missed_night_is_scored_with_the_data_of_its_own_day(folder, compared, ui, serve):
    write_job(folder / "2020-02-29", nodes=330)
    tables = [f"--set=data.{table}.path={{date}}/{table}.parquet" for table in ("edges", "nodes")]
    model = f"tiny/{compared.runs[0]['model']['version']}"
    options = "--model", model, "--set=predict.path={date}/scores.parquet", *tables
    service, deployment = serve("scoring", *options, flow="halograph-predict")

    record = finished(service, ui, ui.prefect.start(deployment, due="2020-02-28T12:00:00Z"))
    assert record["run_name"] == "2020-02-29 02.00.00 scoring"  # as it was given no name
    assert (record["tags"]["model"], record["tags"]["date"]) == (model, "2020-02-29")
    assert pq.read_metadata(folder / "2020-02-29" / "scores.parquet").num_rows == 330

    twin = "schedule", "job.yaml", "--name", "scoring", "--cron", "0 3 * * *", *options
    assert "is serving scoring" in halograph(*twin, cwd=folder, status=2).stderr
    service.stop()
    assert ui.prefect.deployment("halograph-predict/scoring")["paused"]


def test_a_browser_starts_a_run_from_the_form_and_compares_two(compared, ui, serve, tmp_path):
    with browser_page() as page:
        service, deployment = serve("by hand")
        page.goto(f"{ui.prefect.url}/v2/deployments/deployment/{deployment['id']}/run")
        assert page.get_by_label("job", exact=True).input_value().endswith("job.yaml")
        page.get_by_label("epochs").fill("4")
        page.get_by_label("Run Name").fill("short-trial")
        with page.expect_response(lambda response: response.url.endswith("create_flow_run")) as answer:
            page.get_by_role("button", name="Submit").click()
        assert answer.value.ok, answer.value.text()
        run_id = answer.value.json()["id"]
        page.goto("about:blank")  # the page's animations would take a core from the run
        record = finished(service, ui, run_id)
        assert record["params"]["train.epochs"] == "4"
        assert record["run_name"] == ui.prefect.run(run_id)["name"] == "short-trial"

        page.goto(f"{ui.prefect.url}/v2/runs/flow-run/{run_id}")
        page.get_by_text("epoch 4/4, loss").wait_for()
        logs = ui.prefect.logs(run_id)
        assert [log.partition(":")[0] for log in logs if ", after " in log] == STAGES
        assert sum(log.startswith("Finished in state") for log in logs) <= 1  # the flow's own
        page.get_by_role("tab", name="Task Runs").click()
        page.get_by_text("Reused").first.wait_for()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_role("heading", name="tiny-result").wait_for()
        page.screenshot(path=tmp_path / "prefect.png")
        page.get_by_role("heading", name="tiny-mlflow").click()
        page.goto(page.locator(f"a[href^='{ui.mlflow.url}']").first.get_attribute("href"))
        page.get_by_text("val_accuracy").first.wait_for()

        page.get_by_role("link", name="Runs", exact=True).first.click()
        page.get_by_role("row").filter(has_text="compare train.lr").get_by_role("button").first.click()  # unfolds it
        for name in ("train.lr=0.01", "train.lr=0.001"):
            page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.check()
        page.get_by_role("button", name="Compare", exact=True).click()
        page.get_by_text("Comparing 2 Runs").first.wait_for()
        assert sorted(page.get_by_role("row", name="train.lr 0").inner_text().split()[1:]) == ["0.001", "0.01"]
        page.get_by_text("Metrics", exact=True).last.scroll_into_view_if_needed()
        page.get_by_text("Scores/val_accuracy").last.wait_for()  # only the rows in view are drawn
        page.screenshot(path=tmp_path / "mlflow.png")

        page.goto(f"{ui.mlflow.url}/#/experiments/{record['experiment_id']}/runs?viewStateShareKey=scores")
        page.get_by_role("columnheader", name="val_accuracy").first.wait_for()
    service.stop()


def test_cancel_pause_and_delete_in_prefect_end_the_run_and_spare_earlier_results(folder, ui, serve):
    service, deployment = serve("cancelled")
    if not ui.mlflow.aliases("tiny"):
        finished(service, ui, ui.prefect.start(deployment))
    before = ui.mlflow.aliases("tiny"), (folder / "published.parquet").read_bytes()

    run_id = ui.prefect.start(deployment, **ENDLESS)
    await_training(service, ui.prefect, run_id)
    assert ui.mlflow.run_of(run_id)["run_id"] in ui.prefect.artifacts(run_id)["mlflow"]  # though ingest was reused
    service.says("epoch 1/1000000, loss")
    ui.prefect.press("Cancel", run_id)
    await_idle(service)
    assert service.until(lambda: ui.prefect.ended(run_id), 30)["state_name"] == "Cancelled"
    assert ui.mlflow.run_of(run_id)["status"] == "KILLED"
    wait_until(lambda: ui.prefect.tasks(run_id)["train"] == "Cancelled", 30, lambda: ui.prefect.tasks(run_id))
    assert "Finished in state Running()" not in ui.prefect.logs(run_id)

    run_id = ui.prefect.start(deployment, **ENDLESS, overrides=["train.checkpoint_seconds=0"])
    await_training(service, ui.prefect, run_id)
    ui.prefect.post(f"/flow_runs/{run_id}/set_state", state={"type": "PAUSED"})  # as Prefect's Python client pauses
    await_idle(service)
    paused = ui.mlflow.run_of(run_id)
    assert (paused["status"], paused["tags"]["error"]) == ("KILLED", "The run was paused in Prefect.")
    assert ui.prefect.run(run_id)["state_name"] == "Suspended"
    ui.prefect.press("Resume", run_id)
    service.until(lambda: "Continuing from the last checkpoint." in ui.prefect.logs(run_id))
    ui.prefect.press("Pause", run_id)
    await_idle(service)
    resumed = ui.mlflow.run_of(run_id)
    assert resumed["run_id"] != paused["run_id"] and resumed["status"] == "KILLED"
    ui.prefect.press("Cancel", run_id)
    assert service.until(lambda: ui.prefect.ended(run_id), 30)["state_name"] == "Cancelled"

    run_id = ui.prefect.start(deployment, **ENDLESS)
    service.until(lambda: ui.mlflow.run_of(run_id))
    ui.prefect.press("Delete", run_id)
    await_idle(service)
    deleted = ui.mlflow.run_of(run_id)
    assert (deleted["status"], deleted["tags"]["error"]) == ("KILLED", "The run was deleted in Prefect.")

    run_id = ui.prefect.start(deployment, epochs="ten")
    assert "In the form, epochs: " in service.until(lambda: ui.prefect.ended(run_id))["state"]["message"]
    await_idle(service)
    assert "Traceback" not in service.output + "".join(ui.prefect.logs(run_id))
    assert (ui.mlflow.aliases("tiny"), (folder / "published.parquet").read_bytes()) == before
    service.stop(signal.SIGTERM)
    assert not ui.prefect.deployment("halograph-run/cancelled")["paused"]


def test_awkward_names_stay_text_and_no_secret_is_written(folder, ui, serve, tmp_path):
    name, secrets = "顧" * 90, ("pa55-w0rd", "t0ken-t0ken")
    write_job(tmp_path)
    nodes = pq.read_table(tmp_path / "nodes.parquet").to_pandas().drop(columns="features")
    nodes["label"] = nodes.label.map(dict(zip(CLASSES, AWKWARD, strict=False)))
    nodes.assign(**dict.fromkeys(AWKWARD, 1.0)).to_csv(
        tmp_path / "nodes.csv", index=False, quoting=csv.QUOTE_NONNUMERIC
    )  # constant, so warned of
    pq.read_table(tmp_path / "edges.parquet").to_pandas().to_csv(tmp_path / "edges.csv", index=False)
    with file_server(tmp_path) as address:
        url = f"http://me:{secrets[0]}@{address}/{{}}.csv?token={secrets[1]}"
        settings = f"name={name}", *(f"data.{table}.path={url.format(table)}" for table in ("edges", "nodes"))
        service, deployment = serve(name, *(f"--set={setting}" for setting in settings))
        good = ui.prefect.start(deployment, name="a\x1b[2J <b>")
        record = finished(service, ui, good)
        (tmp_path / "nodes.csv").unlink()
        bad = ui.prefect.start(deployment)
        assert f"http://me:***@{address}" in service.until(lambda: ui.prefect.ended(bad))["state"]["message"]
        await_idle(service)
        service.stop()
        typed = halograph("run", "job.yaml", *(f"--set={setting}" for setting in settings), cwd=folder, status=2)

    assert (record["status"], record["run_name"], ui.mlflow.aliases(name)) == (
        "FINISHED",
        "a\\x1b[2J _b_",
        {"champion": 1},
    )
    assert ui.mlflow.run_of(bad)["run_id"] in ui.prefect.artifacts(bad)["mlflow"]
    for kind in ("data", "result"):
        elements = rendered(ui.prefect.artifacts(good)[kind])
        assert not {tag for tag, _ in elements} & {"img", "h1", "s", "em", "a", "code"}
    columns = [column.replace("\r", " ") for column in AWKWARD]  # in a CSV file, that is the end of a line
    assert {("td", for_line(column)) for column in columns} <= set(rendered(ui.prefect.artifacts(good)["data"]))
    assert "\x1b" not in service.output

    (folder / "output.txt").write_text(service.output + typed.stdout + typed.stderr)
    assert files_holding(secrets, folder) == []
    masked = {path.name.removesuffix("-wal") for path in files_holding(["http://me:***@"], folder)}
    assert {"prefect.db", "mlflow.db", "job.yaml", "output.txt"} <= masked  # so the search can see into those


def test_a_killed_schedule_takes_its_run_and_servers_along_and_the_next_closes_the_run(tmp_path):
    arguments = "schedule", write_job(tmp_path), "--cron", "0 2 1 * *", *ANY_PORTS
    with Service(*arguments, cwd=tmp_path) as service:
        service.says("next run")
        prefect, _ = service.servers()
        run_id = prefect.start(prefect.deployment("halograph-run/tiny"), **ENDLESS)
        await_training(service, prefect, run_id)
        service.stop(signal.SIGKILL, status=-signal.SIGKILL)

    with Service(*arguments, cwd=tmp_path) as service:
        service.says("Serving")
        prefect, mlflow = service.servers()
        assert prefect.run(run_id)["state_name"] == "Crashed"
        assert mlflow.run_of(run_id)["status"] == "KILLED"

        service.processes("mlflow_server")[0].kill()
        service.says("MLflow server stopped, and is starting again")
        assert mlflow.run_of(run_id)

        shutil.rmtree(tmp_path / ".halograph" / "mlflow")
        service.says("mlflow.db was deleted")
        assert mlflow.run_of(run_id) is None  # which shows that it answers, and from the new database
        shutil.rmtree(tmp_path / ".halograph" / "prefect")
        service.says("prefect.db was deleted")
        service.says("Error: The deployment tiny is gone from Prefect")
        assert service.process.wait(60) == 1
        service.assert_nothing_left()
