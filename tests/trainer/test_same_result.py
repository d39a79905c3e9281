"""Worker count, mapping, ordering, cache and back end change the speed, and never the result."""

import importlib.util
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import write_predictions
from halograph.trainer.distributed.part import Part
from halograph.trainer.objectives import objective_of
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare
from support.jobs import account_of, assign, losses, write_job
from support.ranks import on_ranks

MODES = ("full", "sampled")
MODELS = {
    "gcn": {"type": "gcn", "layers": 3},
    "sage": {"type": "sage"},
    "sage-max": {"type": "sage", "aggr": "max", "layer_norm": True, "residual": True},
    "gin": {"type": "gin"},
    "gat": {"type": "gat", "heads": 2},
    "gatv2": {"type": "gatv2", "heads": 2},
    "transformer": {"type": "transformer", "heads": 2},
    "sage-headed": {"type": "sage", "projection": True, "head": True, "label_inputs": True, "input_dropout": 0.1},
}
CLUSTERS = [
    (2, {"reorder": "degree", "cache.size": "0%"}),
    (2, {"reorder": "rcm", "cache.size": "200%", "mapping.strategy": "random"}),
    (3, {"reorder": "community", "cache.size": "48B"}),  # one row
    (3, {"reorder": "none", "cache.size": "20%", "cache.policy": "degree"}),
]


def first_gradients(transport, assignment):
    part = Part(assignment, transport)
    model, mode = prepare(assignment, assignment.train, part)
    Optimiser(model, part, assignment.train).backward(next(mode.steps(epoch=1)))
    return len(part.owned_in(TRAIN)), {name: p.grad.numpy() for name, p in model.module.named_parameters()}


def job_for(folder, mode, model, **more):
    train = {"mode": mode, "fanouts": [4, 3, 2][: model.get("layers", 2)], **more.pop("train", {})}
    return write_job(folder, model=model, train=train, **more)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["gcn", "sage"])
def test_ten_losses_agree_on_any_cluster(tmp_path, mode, model):
    job = job_for(tmp_path, mode, MODELS[model], weighted=model == "gcn")
    alone = account_of(assign(job, 1), 1)
    assert losses(alone)[-1] < losses(alone)[0]
    for workers, overrides in CLUSTERS:
        spread = account_of(assign(job, workers, overrides), workers)
        np.testing.assert_allclose(losses(spread), losses(alone), rtol=1e-3)
        assert spread.test == pytest.approx(alone.test, rel=1e-3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", MODELS)
def test_float64_gradients_agree_though_a_worker_has_no_training_nodes(tmp_path, mode, model):
    job = job_for(tmp_path, mode, MODELS[model], clustered_seeds=True, train={"precision": "float64"})
    [(_, expected)] = on_ranks(1, first_gradients, assign(job, 1))
    assert all(np.abs(gradient).max() > 0 for name, gradient in expected.items() if "lin_key.bias" not in name)
    for workers, overrides in [(2, {"mapping.strategy": "random", "reorder": "rcm"}), (3, {"reorder": "degree"})]:
        by_rank = on_ranks(workers, first_gradients, assign(job, workers, overrides))
        assert workers == 2 or min(seeds for seeds, _ in by_rank) == 0
        for _, gradients in by_rank:
            for name, gradient in gradients.items():
                np.testing.assert_allclose(gradient, expected[name], rtol=1e-9, atol=1e-12, err_msg=name)


def test_dropout_and_the_seed_do_change_the_losses(tmp_path):
    job = job_for(tmp_path, "sampled", MODELS["gcn"], train={"epochs": 2})
    runs = [losses(account_of(assign(job, 1, change), 1)) for change in ({}, {"model.dropout": 0}, {"train.seed": 1})]
    assert len({tuple(np.round(run, 4)) for run in runs}) == 3


def skip_without_dgl():
    if importlib.util.find_spec("dgl") is None:
        pytest.skip("DGL has no wheel after Python 3.11")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("backend", "model"), [("reference", "gcn"), ("dgl", "gcn"), ("dgl", "sage")])
def test_other_back_ends_run_the_same_model(tmp_path, mode, backend, model):
    if backend == "dgl":
        skip_without_dgl()
    job = job_for(tmp_path, mode, MODELS[model], train={"epochs": 3})
    theirs = account_of(assign(job, 1, {"train.backend": backend}), 1)
    np.testing.assert_allclose(losses(theirs), losses(account_of(assign(job, 1), 1)), rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_dgl_gives_every_models_gradients_on_several_workers(tmp_path, mode):
    """One worker has no seeds, and so empty blocks. DGL breaks ties in a maximum in its own way."""
    skip_without_dgl()
    models = {name: model for name, model in MODELS.items() if name != "sage-max"}
    jobs = [job_for(tmp_path / name, mode, model, clustered_seeds=True) for name, model in models.items()]
    pairs = [[assign(job, 3, {"train.backend": backend}) for backend in ("native", "dgl")] for job in jobs]
    found = on_ranks(3, lambda transport: [[first_gradients(transport, x)[1] for x in pair] for pair in pairs])[0]
    for ours, theirs in found:
        for name, gradient in theirs.items():
            np.testing.assert_allclose(gradient, ours[name], rtol=1e-3, atol=1e-5, err_msg=name)


def test_sampling_every_neighbour_in_one_batch_is_full_graph_training(tmp_path):
    job = job_for(tmp_path, "full", MODELS["gcn"], weighted=True, train={"epochs": 4, "precision": "float64"})
    everything = {"train.mode": "sampled", "train.fanouts": [-1, -1, -1], "train.batch_size": 10**6}
    sampled = account_of(assign(job, 2, everything), 2)
    np.testing.assert_allclose(losses(sampled), losses(account_of(assign(job, 1), 1)), rtol=1e-9)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_training_follows_float32(tmp_path, precision):
    job = job_for(tmp_path, "full", MODELS["gat"])
    narrow = account_of(assign(job, 2, {"train.precision": precision}), 2)
    wide = account_of(assign(job, 2), 2)
    np.testing.assert_allclose(losses(narrow), losses(wide), rtol=0.05)
    assert losses(narrow) != losses(wide)


def test_more_workers_than_nodes(tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst\na,b\n")
    (tmp_path / "nodes.csv").write_text("id,x,label,split\na,1,p,train\nb,2,q,train\n")
    (tmp_path / "job.yaml").write_text("data: {edges: {path: edges.csv}, nodes: {path: nodes.csv}}\ntrain: {epochs: 2}")
    for mode in MODES:
        alone, spread = (account_of(assign(tmp_path / "job.yaml", n, {"train.mode": mode}), n) for n in (1, 3))
        np.testing.assert_allclose(losses(spread), losses(alone), rtol=1e-5)
        assert spread.val == {} and spread.best_epoch == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="PyG 2.8.1 cannot make a layer on Python 3.15")
def test_predictions_are_those_of_pyg_on_the_users_tables(tmp_path, mode):
    """An outside check of the whole chain: ids, edge direction, merged weights, renumbering and inference."""
    from safetensors.torch import load_file
    from torch_geometric.nn import GCNConv
    from torch_geometric.utils import coalesce

    job = job_for(tmp_path, mode, {"type": "gcn"}, weighted=True, predict={"embeddings": True}, reorder="rcm")
    assignment = assign(job, 3)
    account = account_of(assignment, 3)
    graph, parts = StoredGraph.open(assignment.graph), PartitionedGraph.open(assignment.partition)
    write_predictions(graph, parts, objective_of(assignment.card().target), assignment.scores, tmp_path / "out.parquet")

    nodes, edges = (pq.read_table(tmp_path / name).to_pandas() for name in ("nodes.parquet", "edges.parquet"))
    index = torch.tensor(np.stack([edges[end].str[1:].astype(int) for end in ("src", "dst")]))
    index, weight = coalesce(index, torch.tensor(edges.w.values).float())
    weights = load_file(assignment.model / "weights.safetensors")
    first, last = GCNConv(12, 8), GCNConv(8, 3)
    first.load_state_dict({name: weights[f"layers.0.conv.{name}"] for name in first.state_dict()})
    last.load_state_dict({name: weights[f"layers.1.{name}"] for name in last.state_dict()})
    with torch.no_grad():
        hidden = first(torch.tensor(np.stack(nodes.features)), index, weight).relu()
        expected = last(hidden, index, weight).softmax(1).numpy()

    found = pq.read_table(tmp_path / "out.parquet").to_pandas().set_index("id")
    assert sorted(found.index) == sorted(nodes.id)
    found = found.loc[nodes.id]
    np.testing.assert_allclose(np.stack(found.probabilities), expected, atol=1e-5)
    np.testing.assert_allclose(np.stack(found.embedding), hidden, atol=1e-5)
    tested = ((nodes.split == "test") & nodes.label.notna()).values
    assert account.test["accuracy"] == pytest.approx((found.prediction.values == nodes.label.values)[tested].mean())
    assert account.val == pytest.approx(account.history[account.best_epoch]["val"], rel=1e-5)
