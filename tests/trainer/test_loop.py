"""Batches, stopping, class weights and checkpoints."""

from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, VAL, StoredGraph
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.scoring import EDGE_BYTES
from halograph.trainer.distributed.part import Part
from halograph.trainer.model.inference import Inference
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.jobs import account_here, account_of, assign, losses, write_job
from support.ranks import on_ranks


def prepared(transport, assignment):
    part = Part(assignment, transport)
    return part, *prepare(assignment, assignment.train, part)


def test_each_seed_is_used_once_an_epoch_in_even_steps_on_all_ranks(tmp_path):
    def seeds_by_step(transport, assignment):
        part, _, mode = prepared(transport, assignment)
        return [[part.keys[step.batch.seeds].tolist() for step in mode.steps(epoch)] for epoch in (0, 1)]

    job = write_job(tmp_path, clustered_seeds=True, train={"mode": "sampled"})
    graph = StoredGraph.open(assign(job, 1).graph)
    training = sorted(graph.keys()[graph.splits() == TRAIN])
    by_rank = on_ranks(3, seeds_by_step, assign(job, 3, {"train.batch_size": len(training) - 1}))
    epochs = [[sum(step, []) for step in zip(*ranks, strict=True)] for ranks in zip(*by_rank, strict=True)]  # noqa: RUF017
    for first, second in epochs:
        assert sorted(first + second) == training
        assert abs(len(first) - len(second)) <= 1
    assert sorted(epochs[0][0]) != sorted(epochs[1][0])


def test_inference_in_many_chunks_equals_the_whole_graph_at_once(tmp_path):
    def both(transport, assignment):
        part, model, mode = prepared(transport, assignment)
        part.chunk_bytes = 50 * EDGE_BYTES  # fewer edges than the hub has
        targets = part.owned_in(VAL)
        chunks = list(Inference(model, part, mode.features).embed(targets))
        assert len(chunks) > 2
        return np.concatenate(chunks), np.concatenate(list(mode.embed(targets)))

    for chunked, whole in on_ranks(3, both, assign(write_job(tmp_path, model={"layers": 3}), 3)):
        np.testing.assert_allclose(chunked, whole, atol=1e-6)


@pytest.mark.parametrize("setting", ["balanced", {"bee": 7}])
def test_class_weights_give_torchs_weighted_mean(tmp_path, setting):
    def loss_and_inputs(transport, assignment):
        part, model, mode = prepared(transport, assignment)
        step = next(mode.steps(0))
        return (
            Optimiser(model, part, assignment.train).backward(step)[0].item(),
            step.embeddings.detach(),
            part.labels[step.batch.seeds],
        )

    import torch

    found, logits, labels = zip(
        *on_ranks(2, loss_and_inputs, assign(write_job(tmp_path), 2, {"train.class_weights": setting})), strict=True
    )
    labels = torch.tensor(np.concatenate(labels)).long()
    weights = 1 / labels.bincount() if setting == "balanced" else torch.tensor([1.0, 7, 1])
    assert (
        found[0]
        == found[1]
        == pytest.approx(torch.nn.functional.cross_entropy(torch.cat(logits), labels, weights).item())
    )


def test_patience_stops_that_many_epochs_after_the_best(tmp_path):
    account = account_of(assign(write_job(tmp_path, train={"epochs": 500, "patience": 3, "lr": 0.1}), 2), 2)
    accuracies = [record["val"]["accuracy"] for record in account.history]
    assert len(accuracies) == account.best_epoch + 4 < 500
    assert account.val["accuracy"] == max(accuracies)


def test_only_validated_epochs_are_kept_and_patience_runs_out_at_one_of_them(tmp_path):
    job = write_job(tmp_path, train={"epochs": 40, "lr": 0.1})
    every = account_here(assign(job, 1))
    some = account_here(assign(job, 1, {"train.validate_every": 3}))
    validated = [*range(2, 40, 3), 39]
    assert losses(some) == losses(every)
    assert [x["val"] for x in some.history] == [x["val"] if x["epoch"] in validated else {} for x in every.history]
    assert [x["epoch"] for x in some.history if "validation_seconds" in x] == validated
    merits = {x: (every.history[x]["val"]["accuracy"], -every.history[x]["val"]["loss"]) for x in validated}
    assert some.best_epoch == max(merits, key=merits.get)
    assert some.val == pytest.approx(every.history[some.best_epoch]["val"])

    impatient = account_here(assign(job, 1, {"train.validate_every": 3, "train.patience": 4}))
    assert len(impatient.history) == impatient.best_epoch + 1 + 6 < 40


def test_a_checkpoint_from_before_the_first_validation_resumes(tmp_path):
    job = write_job(tmp_path, train={"epochs": 5, "validate_every": 4, "checkpoint_seconds": 0})
    with_vectors = {"data.nodes.embedding": 4}
    expected = account_here(assign(job, 1, with_vectors))
    account_here(assign(job, 1, with_vectors | {"train.epochs": 3}, checkpoints=tmp_path / "checkpoints"))
    latest_checkpoint(tmp_path / "checkpoints").unlink()
    resumed = account_here(assign(job, 1, with_vectors, resume=latest_checkpoint(tmp_path / "checkpoints")))
    assert [bool(record["val"]) for record in resumed.history] == [False, False, False, True, True]
    assert (losses(resumed), resumed.best_epoch, resumed.val) == (losses(expected), expected.best_epoch, expected.val)


def test_validate_every_must_be_at_least_one():
    with pytest.raises(InputError, match=r"train\.validate_every is 0, but must be at least 1"):
        TrainSettings(validate_every=0)


def test_two_class_jobs_keep_the_epoch_with_the_best_roc_auc(tmp_path):
    account = account_of(assign(write_job(tmp_path, classes=2, train={"epochs": 30, "lr": 0.1}), 2), 2)
    assert account.val["roc_auc"] == pytest.approx(max(record["val"]["roc_auc"] for record in account.history))


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(AssertionError, match=r"FloatingPointError: the \w+ loss is (nan|inf)"):
        account_of(assign(write_job(tmp_path, train={"lr": 1e30}), 2), 2)


@pytest.mark.parametrize(("mode", "precision"), [("full", "float32"), ("sampled", "float32"), ("full", "float16")])
def test_two_epochs_and_two_resumed_equal_four(tmp_path, mode, precision):
    job = write_job(tmp_path, train={"mode": mode, "epochs": 4, "checkpoint_seconds": 0, "precision": precision})
    straight = assign(job, 2)
    expected = account_of(straight, 2)
    account_of(assign(job, 2, {"train.epochs": 3}, checkpoints=tmp_path / "checkpoints"), 2)
    newest = latest_checkpoint(tmp_path / "checkpoints")
    newest.write_bytes(newest.read_bytes()[:-10])
    resume = latest_checkpoint(tmp_path / "checkpoints")
    assert resume.name.startswith("epoch-00000002")

    same = assign(job, 2, resume=resume)
    assert losses(account_of(same, 2)) == losses(expected)
    assert (same.model / "weights.safetensors").read_bytes() == (straight.model / "weights.safetensors").read_bytes()
    np.testing.assert_allclose(losses(account_of(assign(job, 3, resume=resume), 3)), losses(expected), rtol=1e-3)


def test_a_warm_start_begins_where_its_model_ended_and_a_champion_is_rescored(tmp_path):
    job = write_job(tmp_path, train={"epochs": 30})
    first = assign(job, 1)
    before = account_of(first, 1)
    second = assign(job, 2, {"train.epochs": 1, "train.lr": 1e-12}, warm_start=first.model, champion=first.model)
    after = account_of(second, 2)
    assert after.val == pytest.approx(before.val, rel=1e-5)
    assert after.champion_val == pytest.approx(before.val, rel=1e-5)
    broken = account_of(replace(second, champion=tmp_path), 2)
    assert "model.json" in broken.champion_error
