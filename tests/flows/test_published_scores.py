"""A team's nights, from Python and from end to end: frames in, a SQL table out, and the guards between."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient

from support.cli import halograph
from support.jobs import write_job

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sqlite3
from contextlib import closing
from pathlib import Path
import pandas as pd
from halograph import flows
from halograph.tasks import predict

nodes, edges = pd.read_parquet("nodes.parquet").set_index("id"), pd.read_parquet("edges.parquet")
job = json.loads(Path("job.json").read_text())
job["data"]["edges"]["path"], job["data"]["nodes"]["path"] = edges, nodes
nights = {}

def night(name, **overrides):
    try:
        result = flows.run(job, overrides={key.replace("__", "."): v for key, v in overrides.items()}, workers=1)
    except (flows.InputError, flows.RunError) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    with closing(sqlite3.connect("scores.db")) as database:
        nights[name] = result | {"rows": pd.read_sql("SELECT * FROM scores ORDER BY id", database).to_dict("list")}

night("first")
more = pd.concat([nodes, nodes[:1].set_axis(pd.Index(["new"], name="id"))])
night("bad settings", train__lr=1e-9, data__nodes=more)
night("seconds", data__nodes=nodes.assign(age=nodes.age * 86_400))

def refuse(*arguments):
    raise flows.RunError("the database went away")

predict.publish = refuse
night("unpublished", registry__tolerance=1)
print(json.dumps(nights))
"""


@pytest.fixture(scope="module")
def team(tmp_path_factory, prefect_server):
    folder, env = tmp_path_factory.mktemp("team"), {"PREFECT_API_URL": prefect_server.url}
    shutil.copy(Path(__file__).parents[2] / "examples" / "own_model" / "gated.py", folder)
    settings = {"path": "sqlite:///scores.db", "table": "scores", "from": "champion"}
    settings["columns"] = ["label", "split", "class_scores", "model_version"]
    sections = {"predict": settings, "drift": {"action": "stop"}, "baselines": {"trees": False}}
    file = write_job(folder, model={"type": "gated:GatedSage"}, train={"epochs": 30, "lr": 0.05}, **sections)
    job = yaml.safe_load(file.read_text())
    job["data"]["normalize"], job["data"]["nodes"]["features"] = "standard", ["features", "age"]
    (folder / "job.json").write_text(json.dumps(job))
    nodes = pd.read_parquet(folder / "nodes.parquet")
    nodes = nodes.assign(age=np.random.default_rng(0).integers(1, 400, len(nodes)))
    nodes.to_parquet(folder / "nodes.parquet")
    nodes.assign(age=nodes.age * 86_400).to_parquet(folder / "seconds.parquet")
    nights = halograph("-P", "-c", SCRIPT, program=sys.executable, cwd=folder, env=env).json()
    uri = nights["first"]["mlflow"]["tracking_uri"]
    return SimpleNamespace(folder=folder, env=env, nights=nights, nodes=nodes, mlflow=MlflowClient(uri, uri))


def test_the_first_models_scores_are_published_under_its_number(team):
    first = team.nights["first"]
    rows = pd.DataFrame(first["rows"]).set_index("id")
    assert (first["model"]["version"], first["model"]["scored_by"], first["model"]["champion"]) == (1, 1, True)
    assert first["predictions"] == f"sqlite:///{team.folder}/scores.db" and set(rows.model_version) == {1}
    assert rows.label.dropna().to_dict() == team.nodes.set_index("id").label.dropna().to_dict()
    tested = rows[rows.split == "test"]
    assert (tested.label == tested.prediction).mean() == pytest.approx(first["metrics"]["test_accuracy"])
    assert team.mlflow.get_run(first["mlflow"]["run_id"]).data.params["predict.from"] == "champion"
    assert team.mlflow.get_model_version("tiny", "1").description.startswith("Became champion")
    assert list(team.folder.glob(".halograph/.graph-*")) == []


def test_after_a_bad_trial_the_champion_scores_todays_data(team):
    trial = team.nights["bad settings"]
    assert (trial["model"]["version"], trial["model"]["scored_by"], trial["model"]["champion"]) == (2, 1, False)
    before, after = (pd.DataFrame(team.nights[name]["rows"]).set_index("id") for name in ("first", "bad settings"))
    assert set(after.index) - set(before.index) == {"new"} and set(after.model_version) == {1}
    np.testing.assert_allclose(after.score_ant[before.index], before.score_ant, atol=1e-5)
    metrics = team.mlflow.get_run(trial["mlflow"]["run_id"]).data.metrics
    assert metrics["drift/features"] == metrics["drift/scores"] == 0


def test_a_column_that_turns_from_days_to_seconds_stops_the_run(team):
    error = team.nights["seconds"]["error"]
    assert error.startswith("InputError: The features have drifted since tiny version 1 was trained")
    assert "'age' had median 2" in error and "now has median 1.8" in error and "--set drift.action=warn" in error
    assert team.nights["seconds"]["rows"] == team.nights["bad settings"]["rows"]


def test_a_run_that_fails_to_publish_moves_no_champion(team):
    assert team.nights["unpublished"]["error"] == "RunError: the database went away"
    assert str(team.mlflow.get_model_version_by_alias("tiny", "champion").version) == "1"
    assert "did not end well" in team.mlflow.get_model_version("tiny", "3").description


def test_predict_guards_the_scores_even_if_the_column_is_let_through(team):
    def predict(*settings, **options):
        arguments = [f"--set={each}" for each in ("data.nodes.path=seconds.parquet", *settings)]
        command = ["predict", team.folder / "job.json", "--model=tiny@champion", "--workers=1", "--json", *arguments]
        done = halograph(*command, f"--workspace={team.folder}/.halograph", env=team.env, **options)
        with closing(sqlite3.connect(team.folder / "scores.db")) as database:
            return done, database.execute("SELECT count(*), min(model_version) FROM scores").fetchone()

    stopped, rows = predict("drift.ignore=a*", status=2)
    assert "The scores have drifted" in stopped.stderr and "'age'" not in stopped.stderr and rows == (241, 1)
    warned, rows = predict("drift.action=warn")
    features, scores = (warning for warning in warned.json()["warnings"] if "drifted" in warning)
    assert "'age' had" in features and "'probabilities', class" in scores and rows == (240, 1)
