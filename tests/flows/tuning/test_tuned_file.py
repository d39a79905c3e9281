import shutil

import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.run.request import Request
from halograph.flows.tuning.tuned_file import TunedFile
from halograph.storage.errors import InputError

JOB = """
data:
  edges: {path: "{date}/edges.csv"}
  nodes: {path: nodes.csv, features: ["1e3", "no", "007", "-.5", "a: b", "2031-05-24", "größe", "a\\u00a0b", "null"]}
train:
  class_weights: {1: 2.0, "x.y": 1e-5}
"""
BEST = {"train.lr": 1e-5, "model.layers": 3, "train.fanouts": [5, 5, 5]}


def tuned(path, *overrides, text=JOB):
    path.write_text(text, encoding="utf-8")
    file = TunedFile.of(Request.of(path, overrides, "2031-05-24"))
    file.write(BEST, "From a test.")
    return file


@pytest.mark.parametrize("name", ["churn.yaml", "churn.yml", "churn"])
def test_it_is_the_same_job_with_the_best_settings_in_any_folder_and_on_any_day(tmp_path, name):
    (tmp_path / "here").mkdir()
    tuned(tmp_path / "here" / name, "train.epochs=7", "predict.path={date}/out.csv", "train.lr=9")
    there = shutil.move(tmp_path / "here", tmp_path / "there")
    expected = load_job(there / name, {"train.epochs": 7, "predict.path": "{date}/out.csv", **BEST}, "2040-01-01")
    assert load_job(there / "churn.tuned.yaml", date="2040-01-01") == expected
    assert expected.name == "churn" and expected.data.edges.path == str(there / "2040-01-01/edges.csv")
    assert {path.name for path in there.iterdir()} == {name, "churn.tuned.yaml"}


def test_it_holds_only_the_job_files_own_secrets_and_is_as_private(tmp_path):
    (tmp_path / "job.yaml").touch(0o600)
    text = "data: {edges: {path: 'http://me:first@127.0.0.1/e.csv'}}"
    file = tuned(tmp_path / "job.yaml", "data.nodes={path: 'http://me:second@127.0.0.1/n.csv'}", text=text)
    written = file.path.read_text()
    assert "me:first@" in written and "second" not in written
    assert "data.nodes.path" in file.warning() and file.warning() in written
    assert file.path.stat().st_mode & 0o777 == 0o600


def test_a_place_that_cannot_be_written_is_refused_before_the_search(tmp_path):
    (tmp_path / "job.tuned.yaml").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        tuned(tmp_path / "job.yaml")
