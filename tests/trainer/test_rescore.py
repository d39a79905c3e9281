"""Only a score that can tell chooses an epoch, and a champion that cannot be scored fails no run."""

import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch

from halograph.flows.config.job_file import load_job
from halograph.storage.graph import StoredGraph
from halograph.storage.model import KNOWN_LABELS, WEIGHTS
from halograph.storage.vectors import VECTORS
from halograph.tasks.train.model_card import validation_warnings
from halograph.trainer.model.encoders import HiddenLayer
from halograph.trainer.model.model import HEAD
from halograph.trainer.work import carry_out
from support.jobs import account_here, account_of, assign, change_nodes, write_job
from support.pair_jobs import write_link_job
from support.ranks import on_ranks


@pytest.mark.parametrize(("labels", "only"), [("class", "ant"), ("list", []), ("list", ["bee"]), ("number", 1e6)])
def test_validation_nodes_with_one_label_choose_no_epoch(tmp_path, labels, only):
    job = write_job(tmp_path, labels=labels, classes=2, train={"epochs": 12, "patience": 2, "lr": 0.1})
    assert validation_warnings(load_job(job), StoredGraph.open(assign(job, 1).graph)) == []
    nodes = pq.read_table(tmp_path / "nodes.parquet").to_pylist()
    change_nodes(job, label=[only if node["split"] == "val" else node["label"] for node in nodes])
    assignment = assign(job, 1)
    account = account_here(assignment)
    assert (account.best_epoch, len(account.history)) == (11, 12)
    [warning] = validation_warnings(load_job(job), StoredGraph.open(assignment.graph))
    assert "every validation node has the same label" in warning and "train.patience has no effect" in warning


def test_a_rare_class_that_validation_lacks_is_still_learned(real_data, tmp_path):
    folder = real_data / "awkward" / "rare-class"
    assignment = assign(folder / "job.yaml", 1, workspace=tmp_path)
    account = account_here(assignment)
    assert account.best_epoch == 39 and account.test["roc_auc"] > 0.9


def test_a_champion_that_fails_on_one_rank_only_is_reported_by_all(tmp_path):
    job = write_job(tmp_path, train={"epochs": 1})
    champion, challenger = assign(job, 1, {"model.hidden": 5}), assign(job, 2)
    account_here(champion)

    def with_a_faulty_champion(transport):
        finish = HiddenLayer.finish

        def faulty(layer, out, x_dst):
            if out.shape[1] == 5 and transport.rank == 1:
                raise IndexError("the champion's own complaint")
            return finish(layer, out, x_dst)

        HiddenLayer.finish = faulty
        return carry_out(replace(challenger, champion=champion.model), transport)

    for account in on_ranks(2, with_a_faulty_champion):
        assert account.val and account.champion_val is None
        assert account.champion_error == "IndexError: the champion's own complaint"


def test_a_champion_is_compared_only_where_its_score_means_something(tmp_path):
    job = write_job(tmp_path)
    codes = [
        {"ant": 0, "bee": 1, "cat": 2}.get(x) for x in pq.read_table(tmp_path / "nodes.parquet")["label"].to_pylist()
    ]
    change_nodes(job, label=codes)
    before = account_here(champion := assign(job, 1))

    def rescored(label):
        change_nodes(job, label=label)
        return account_here(assign(job, 1, {"train.epochs": 1}, champion=champion.model))

    assert rescored(pa.array(codes).cast(pa.string())).champion_val == pytest.approx(before.val)
    assert "all gone from the labels" in rescored([None if x is None else x + 10 for x in codes]).champion_error
    weights = safetensors.torch.load_file(champion.model / WEIGHTS)
    safetensors.torch.save_file({name: w * float("nan") for name, w in weights.items()}, champion.model / WEIGHTS)
    assert "not finite" in rescored(codes).champion_error


def test_a_champion_without_its_stored_labels_fails_no_run(tmp_path):
    job = write_job(tmp_path, model={"head": True, "label_inputs": True}, train={"epochs": 1})
    account_here(champion := assign(job, 1))
    (champion.model / KNOWN_LABELS).unlink()
    account = account_here(assign(job, 1), champion=champion.model)
    assert account.val and KNOWN_LABELS in account.champion_error


@pytest.mark.slow
def test_a_link_champion_is_ranked_on_the_challengers_candidates_or_says_why_not(tmp_path):
    job = write_link_job(tmp_path, features=False, relations=2, train={"epochs": 2})
    account_here(champion := assign(job, 1))
    # Tomorrow has more nodes to rank against and another K, so the champion's own figures no longer compare.
    write_link_job(tmp_path, nodes=150, features=False, relations=2, train={"epochs": 1}, predict={"top_k": 3})
    alone = assign(job, 1)
    expected = account_here(alone, model=champion.model, train=None).val
    challenged = account_of(assign(job, 2, champion=champion.model), 2)
    assert challenged.champion_val == pytest.approx(expected) and expected != pytest.approx(challenged.val)
    assert expected.keys() == challenged.val.keys() >= {"recall_at_3"}

    sound = (champion.model / WEIGHTS).read_bytes()
    weights = {
        name: w * float("nan") if name.startswith(HEAD) else w for name, w in safetensors.torch.load(sound).items()
    }
    safetensors.torch.save_file(weights, champion.model / WEIGHTS)
    assert "not finite" in account_here(alone, champion=champion.model).champion_error
    (champion.model / WEIGHTS).write_bytes(sound)
    shutil.rmtree(champion.model / VECTORS)
    assert "learned vectors are missing" in account_here(alone, champion=champion.model).champion_error
