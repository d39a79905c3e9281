"""From a trained model to the alias, against a real MLflow store and without ranks of their own."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from halograph.flows.config.job_file import load_job
from halograph.flows.pyfunc import _load_pyfunc, package_model
from halograph.flows.run.result import Evaluation
from halograph.flows.run.workspace import Workspace
from halograph.flows.steps.champion import fetch_champion, warn_if_unscored
from halograph.flows.steps.drift import guard_training
from halograph.flows.steps.ingest import _last_good_counts
from halograph.flows.steps.model import draft_model
from halograph.flows.steps.register import register, remember_counts
from halograph.flows.tracking import registry
from halograph.flows.tracking.champion import Champion, Verdict
from halograph.flows.tracking.journal import Tracker
from halograph.flows.tracking.store import mlflow_client
from halograph.storage.checksums import CHECKSUMS, Damaged
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.site import Site
from halograph.trainer.objectives import objective_of
from support.damage import DAMAGES, flip_a_bit
from support.jobs import account_here, assign, change_nodes, write_job
from support.pair_jobs import write_link_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.create(Site(workspace=str(tmp_path_factory.mktemp("workspace"))))


class Nightly:
    """A job with a champion."""

    def __init__(self, workspace, folder, write=write_job, **options):
        self.workspace, self.name = workspace, folder.name
        self.job = write(folder, name=self.name, **options)
        self.client = mlflow_client(workspace, workspace.tracking_uri)
        self.experiment = self.client.create_experiment(self.name, (folder / "artifacts").as_uri())
        self.assignment = assign(self.job, 1)
        account_here(self.assignment)
        package_model(self.assignment.model, folder / "model", None, folder)
        run_id = self.logged_run()
        registry.register(workspace, self.client, self.name, run_id, Verdict(True, "it is the first", None))
        self.stored = folder / "artifacts" / run_id / "artifacts" / "model"

    def logged_run(self):
        run_id = self.client.create_run(self.experiment).info.run_id
        self.client.log_artifacts(run_id, str(self.job.parent / "model"), "model")
        return run_id

    def run(self, overrides=None):
        """What the steps need of a run."""
        folder, self.warnings = self.workspace.new_run(), []
        return SimpleNamespace(
            job=load_job(self.job, overrides),
            job_folder=self.job.parent,
            workspace=self.workspace,
            folder=folder,
            scratch=lambda name: folder / name,
            tracker=SimpleNamespace(state={"uri": self.workspace.tracking_uri}, artifact=lambda path: None),
            site=Site(profile=DeclaredProfile(workers={"w0": {}})),
            cluster=SimpleNamespace(pool=ThreadPoolExecutor(1), members=()),
            monitor=SimpleNamespace(warn=self.warnings.append),
        )

    def verdict(self, overrides=None):
        run, assignment = self.run(overrides), assign(self.job, 1, overrides)
        graph = StoredGraph.open(assignment.graph)
        draft_model(run, graph, to_train=True)
        stored, champion = fetch_champion(run, graph)
        account = account_here(assignment, champion=stored and stored.folder)
        champion = champion or Champion(stored.version, account.champion_val, account.champion_error)
        warn_if_unscored(run, champion)
        evaluation = Evaluation.of(account, objective_of(assignment.card().target))
        trained = SimpleNamespace(assignment=assignment, evaluation=evaluation, champion=champion)
        remember_counts(run, graph)
        return register(run, graph, trained, trial=False)


@pytest.fixture
def nightly(workspace, tmp_path):
    return Nightly(workspace, tmp_path, classes=2)


def test_each_damaged_file_of_the_champion_is_named_and_the_alias_stays(nightly):
    assert nightly.verdict().promote and nightly.warnings == []
    graph = StoredGraph.open(nightly.assignment.graph)
    files = [*nightly.stored.glob("data/model/*"), nightly.stored / CHECKSUMS]
    assert len(files) == 3
    for path in files:
        sound = path.read_bytes()
        for damage in DAMAGES[:3] if path.name == CHECKSUMS else DAMAGES:
            damage(path)
            stored, champion = fetch_champion(nightly.run(), graph)
            assert (stored, champion.version) == (None, "1") and str(path) in champion.error
            with pytest.raises(Damaged, match=path.name):
                _load_pyfunc(str(nightly.stored / "data" / "model"))
            path.write_bytes(sound)

    flip_a_bit(nightly.stored / "data" / "model" / "weights.safetensors")
    assert not nightly.verdict().promote
    [warning] = nightly.warnings
    assert "weights.safetensors has changed" in warning and "registry.unscorable_champion=replace" in warning
    assert nightly.verdict({"registry.unscorable_champion": "replace"}).promote
    with pytest.raises(InputError, match=r"train\.warm_start: .*weights\.safetensors has changed"):
        nightly.verdict({"train.warm_start": f"{nightly.name}@champion"})


def test_a_champions_vectors_are_checked_and_their_loss_does_not_break_the_run(workspace, tmp_path):
    nightly = Nightly(workspace, tmp_path, write_link_job, features=False)
    assert "for version 1 on the same links" in nightly.verdict().reason
    [vectors] = nightly.stored.glob("data/model/vectors/*")
    for damage, fault in ((flip_a_bit, "has changed"), (Path.unlink, "is missing")):
        damage(vectors)
        assert not nightly.verdict().promote
        assert any(f"{vectors.name} {fault}" in warning for warning in nightly.warnings)


def test_a_champion_of_a_task_on_nodes_is_no_standard_for_links(nightly):
    write_link_job(nightly.job.parent, name=nightly.name, drift={"action": "stop"})
    assert not nightly.verdict().promote
    assert any("it was trained for node_classification" in warning for warning in nightly.warnings)
    assert nightly.verdict({"registry.unscorable_champion": "replace"}).promote
    assignment = assign(nightly.job, 1)
    assert guard_training(nightly.run(), StoredGraph.open(assignment.graph), assignment.card()).reference is None
    assert "goes without the check for drift" in nightly.warnings[0]


def test_a_champion_whose_files_are_gone_is_never_silent(nightly):
    shutil.rmtree(nightly.stored)
    assert not nightly.verdict().promote
    assert "could not be fetched" in nightly.warnings[0] and "move the alias" in nightly.warnings[0]


def test_a_champion_is_checked_against_the_data_as_predict_would(nightly):
    assert not nightly.verdict({"data.edges.weight": "w"}).promote
    assert "trained without edge weights" in nightly.warnings[0]


def test_a_first_gap_in_the_data_does_not_make_the_champion_unbeatable(nightly):
    features = pq.read_table(nightly.job.with_name("nodes.parquet"))["features"].to_pylist()
    change_nodes(nightly.job, features=[[None] * 12, *features[1:]])
    assert "against" in nightly.verdict({"data.fill": "mean"}).reason


def test_one_class_in_validation_moves_no_alias(nightly):
    nodes = pq.read_table(nightly.job.with_name("nodes.parquet")).to_pylist()
    change_nodes(nightly.job, split=["train" if node["label"] == "bee" else node["split"] for node in nodes])
    verdict = nightly.verdict({"train.class_weights": {"ant": 1000}})  # a model that never says bee
    assert (verdict.promote, verdict.reason) == (False, "every validation node has the same label")
    assert "a champion is not replaced" in nightly.warnings[0]


def test_a_deleted_run_does_not_become_champion_nor_say_so(nightly):
    nightly.client.delete_run(run_id := nightly.logged_run())
    model = registry.register(nightly.workspace, nightly.client, nightly.name, run_id, Verdict(True, "better", "1"))
    assert (model["version"], model["champion"]) == (2, False)
    described = nightly.client.get_model_version(nightly.name, "2").description
    assert described == "Did not become champion: its MLflow run was deleted."
    assert str(nightly.client.get_model_version_by_alias(nightly.name, "champion").version) == "1"


def test_a_model_that_was_damaged_while_it_waited_for_mlflow_does_not_become_champion(nightly):
    folder = nightly.workspace.new_run()
    shutil.copytree(nightly.stored, folder / "model")
    flip_a_bit(weights := folder / "model" / "data" / "model" / "weights.safetensors")
    with Tracker(nightly.workspace, folder, nightly.workspace.tracking_uri) as tracker:
        tracker.start(nightly.name, "a run", {})
        tracker.artifact(folder / "model")
        tracker.register(nightly.name, Verdict(True, "better", "1"))
    assert not tracker.state["model"]["champion"] and str(weights) in tracker.state["model"]["reason"]


def test_damaged_row_counts_are_named_and_not_believed(nightly):
    nightly.verdict()
    path = nightly.workspace.last_good(nightly.name)
    assert _last_good_counts(nightly.run())["nodes"] == 240
    path.write_text(path.read_text().replace("240", "940"))
    assert _last_good_counts(nightly.run()) is None and str(path) in nightly.warnings[0]
