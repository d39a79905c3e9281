"""With very many classes, no process holds the scores of all nodes, and the results are those of one that does."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from halograph.kernels.cpu import buffers
from halograph.storage import predictions
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.trainer.objectives import objective_of
from halograph.trainer.work import carry_out
from support.planned import job_on, plan, write_tables
from support.ranks import on_ranks
from support.rehearsing import MODES, assert_alike, in_turn, scores_of

NODES, CLASSES = 4000, 1000
MEMORY = NODES * CLASSES * 4 // 4  # half of what the scores of one of two ranks would take


def peak_tensor_bytes(transport, assignment):
    with patch.object(buffers, "LARGEST_BYTES", 0), torch.autograd.profiler.profile(profile_memory=True) as profile:
        carry_out(assignment, transport)
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return np.cumsum([size for _, size in changes]).max()


@pytest.mark.slow
def test_training_scoring_and_the_champion_keep_to_the_plan_in_both_modes(tmp_path):
    data, model = write_tables(tmp_path, NODES, 3, 16, CLASSES, training=0.01), {"type": "sage", "hidden": 4}
    jobs = [job_on(data, model, {"mode": mode, "epochs": 1}) for mode in MODES]
    plans = [plan(job, tmp_path, 2, f"{MEMORY}B", gpu=False) for job in jobs]
    assignments = [plans[0].assignment, plans[1].again(champion=plans[0].assignment.model)]
    by_rank = on_ranks(2, lambda transport: [peak_tensor_bytes(transport, each) for each in assignments])
    for peaks, planned in zip(zip(*by_rank, strict=True), plans, strict=True):
        assert (np.array(peaks) <= planned.memory_bytes).all() and max(planned.memory_bytes) <= MEMORY

    most_are_seeds = write_tables(tmp_path / "more", NODES, 3, 16, CLASSES, training=0.8)
    with pytest.raises(InputError, match=r"set train\.mode to sampled"):
        plan(replace(jobs[0], data=most_are_seeds), tmp_path, 2, f"{MEMORY}B", gpu=False)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_last_layer_for_the_seeds_only_gives_the_same_result(tmp_path, workers):
    data, train = write_tables(tmp_path, 600, 4, 8, classes=150), {"epochs": 2, "precision": "float64"}
    models = [{"type": kind, "hidden": 4} for kind in ("gcn", "sage", "gin", "gat")]
    plans = [plan(job_on(data, model, train), tmp_path, workers, gpu=False) for model in models]
    whole = [each.assignment for each in plans]
    chunked = [each.again(memory_bytes=(1,) * workers) for each in plans]
    accounts = on_ranks(workers, in_turn, whole + chunked)[0]
    for index, (first, second) in enumerate(zip(whole, chunked, strict=True)):
        assert_alike(accounts[len(whole) + index], accounts[index], 1e-10)
        np.testing.assert_allclose(scores_of(second), scores_of(first), rtol=1e-9)


def test_predictions_are_gathered_through_small_windows_of_the_ranks_files(tmp_path, monkeypatch):
    assignment = plan(job_on(write_tables(tmp_path, 300, 2, 4)), tmp_path, 2, gpu=False).assignment
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    by_node = np.random.default_rng(0).random((300, 3), np.float32)
    for rank, rows in enumerate(np.split(by_node[parts.nodes()], parts.bounds[1:-1])):
        predictions.save_scores(assignment.scores, "scores", rank, len(rows), np.array_split(rows, 7))
    monkeypatch.setattr(predictions, "ROW_GROUP_BYTES", 1000)
    monkeypatch.setattr(predictions, "WINDOW_BYTES", 100)
    path = tmp_path / "predictions.parquet"
    predictions.write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, path)
    assert pq.read_metadata(path).num_row_groups == 4
    np.testing.assert_array_equal(np.stack(pq.read_table(path)["probabilities"].to_numpy()), by_node)
