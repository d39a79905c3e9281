"""What training in time may depend on, and what it may not: delays, earlier labels, later rows, and checkpoints."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.model.labels_in_time import EarlierLabels
from halograph.trainer.objectives import objective_of
from halograph.trainer.sampled.batches import Batches
from support.jobs import account_here, account_of, assign, losses
from support.tables import change_table, day, keep_rows, read_table, write_shop, write_table
from support.typed_jobs import predictions_of, with_owners
from support.typed_pairs import write_events

DAY = 86_400e6
EXACT = {"train.precision": "float64", "train.epochs": 2, "train.fanouts": [3, 2]}
WITH_LABELS = {"model.head": True, "model.label_inputs": True}


def part_of(assignment):
    return Part(assignment, Transport(torch.device("cpu"), Events()))


def edges_of(block):
    """For each destination, its sources' places."""
    return np.split(block.sources, block.offsets[1:-1])


def test_a_delayed_example_sees_an_earlier_state_of_the_tables_from_its_true_time(tmp_path):
    job = write_shop(tmp_path, timed=True)
    assignment = assign(job, 1, {"train.delay": 20, "train.fanouts": [-1, -1], "train.batch_size": 1000})
    part, delayed = part_of(assignment), []
    batches = Batches(part, assignment.train, 2)
    for step in range(8):
        sample = batches.sample(step)
        assert (sample.blocks[-1].moments[: len(sample.batch.seeds)] == sample.batch.moments).all()
        for moment in np.unique(sample.batch.moments):
            seen, missed = [], []
            for block in sample.blocks:
                destinations = np.repeat(np.arange(block.num_dst), np.diff(block.offsets))
                assert (block.moments[block.sources] == block.moments[destinations]).all()
                rows = np.flatnonzero(block.moments[: block.num_dst] == moment)
                own = np.sort(block.edge_moments[np.isin(destinations, rows)])
                due = np.sort(part.sampler.block(block.nodes[rows], moments=block.moments[rows]).edge_moments)
                assert (own == due[: len(own)]).all()
                seen, missed = [*seen, *own], [*missed, *due[len(own) :]]
            assert max(seen) < min(missed, default=moment) >= moment - 20 * DAY
            delayed.append(bool(missed))
    assert 0.25 < np.mean(delayed) < 0.75


def test_a_delayed_job_resumes_on_other_workers_to_the_same_result(tmp_path):
    job, settings = write_shop(tmp_path, timed=True), EXACT | WITH_LABELS | {"train.delay": 20}
    change_table(job, "labels", split=["train"] * 240 + [None] * 57 + ["test", "val", None])  # a rank has none
    alone = assign(job, 1, settings)
    expected = account_here(alone)
    begun = assign(job, 1, settings | {"train.epochs": 1}, checkpoints=tmp_path / "checkpoints")
    undelayed = assign(job, 1, settings | {"train.epochs": 1, "train.delay": 0})
    assert losses(account_here(begun)) != losses(account_here(undelayed))
    resumed = replace(with_owners(job, 2, settings, never={"tag": 0}), resume=latest_checkpoint(begun.checkpoints))
    assert resumed.resume is not None
    np.testing.assert_allclose(losses(account_of(resumed, 2)), losses(expected), rtol=1e-9)
    found, wanted = (np.stack(predictions_of(x)["probabilities"].to_numpy()) for x in (resumed, alone))
    np.testing.assert_allclose(found, wanted, atol=1e-7)


@pytest.mark.parametrize("from_model", [False, True])
def test_label_inputs_are_the_earlier_training_labels_of_a_node_and_of_those_around_it(tmp_path, from_model):
    job, draw = write_shop(tmp_path, task="node_regression", timed=True), np.random.default_rng(0)
    change_table(job, "labels", label=draw.normal(size=300), split=draw.choice(["train", "train", "val"], 300))
    assignment = trained = assign(job, 1, WITH_LABELS)
    objective, graph = objective_of(trained.card().target), StoredGraph.open(trained.graph)
    rows = objective.label_rows(objective.labels(graph), graph)[:, 0]
    known = pd.DataFrame({"node": graph.pairs().src, "moment": graph.example_moments(), "label": rows})
    is_known = graph.splits() == TRAIN
    if from_model:  # today's table holds some of the same examples out, and lacks the others
        is_today = draw.random(300) < 0.3
        change_table(job, "labels", split=["test"] * 300)
        keep_rows(job, "labels", is_today)
        assignment, is_known = assign(job, 1, WITH_LABELS), is_known & ~is_today
    part, known = part_of(assignment), known[is_known].to_numpy()
    blocks = part.sampler.blocks(part.pairs.src, (3, 2), 0, 0, part.example_moments)
    nodes = part.nodes[blocks[0].nodes]

    def own(place):
        earlier = known[(known[:, 0] == nodes[place]) & (known[:, 1] < blocks[0].moments[place]), 2]
        return np.array([earlier.sum(), len(earlier)])

    sources = [edges_of(block) for block in blocks]

    def around(place, hops):
        heard = [own(source) + around(source, hops - 1) for source in sources[hops - 1][place]] if hops else []
        return np.mean(heard, axis=0) if heard else np.zeros(2)

    def described(total, count):
        return [total / (count or 1), np.log1p(count) / 2, 1 / (1 + count)]

    expected = [described(*own(seed)) + described(*around(seed, 2)) for seed in range(0, len(part.pairs), 3)]
    found = EarlierLabels(objective, part.stored, trained.model if from_model else None).inputs(blocks, nodes)
    np.testing.assert_allclose(found[::3], expected, atol=1e-6)
    assert (np.std(expected, axis=0) > 0).all()


def test_whether_a_node_is_linked_after_the_training_period_changes_no_vector(tmp_path):
    job = write_shop(tmp_path, task="link_prediction", timed=True, target={"type": "follows", "val_from": "2024-03-01"})
    users = read_table(job, "users").to_pandas()
    write_table(job, "users", pd.concat([users, users[:5].assign(user_id=list("abcde"))], ignore_index=True))
    settings = EXACT | {"data.node_types.user.embedding": 8}
    expected = account_here(assign(job, 1, settings))
    later = pd.DataFrame({"src": "u1", "dst": list("abcde"), "at": day([90] * 5)})
    write_table(job, "follows", pd.concat([read_table(job, "follows").to_pandas(), later], ignore_index=True))
    np.testing.assert_allclose(losses(account_here(assign(job, 1, settings))), losses(expected), rtol=1e-9)


def test_nor_does_it_make_a_negative_of_it_where_one_table_holds_users_and_items(tmp_path):
    job = write_events(tmp_path, data={"nodes": {"path": "nodes.parquet", "time": "since"}})
    write_table(job, "nodes", {"id": np.arange(85), "since": np.full(85, -1), "size": np.arange(85) / 85})
    change_table(job, "events", dst=read_table(job, "events")["dst"].to_numpy() + 40)
    settings = {"train.precision": "float64"}
    expected = account_here(assign(job, 1, settings))
    later = pd.DataFrame({"src": 1, "dst": np.arange(80, 85), "time": 99, "split": "test", "kind": 0})
    write_table(job, "events", pd.concat([read_table(job, "events").to_pandas(), later], ignore_index=True))
    found = account_here(assign(job, 1, settings))
    np.testing.assert_allclose(losses(found), losses(expected), rtol=1e-9)
    assert found.val == pytest.approx(expected.val, rel=1e-9)
