"""Validation computes its receptive field alone, keeps what it builds, and gives the whole graph's embeddings."""

from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from halograph.storage.graph import VAL
from halograph.trainer.distributed.features import feature_table
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.examples import examples_in
from halograph.trainer.model.encoders import build_encoder
from halograph.trainer.model.field import receptive_field
from halograph.trainer.model.inference import Inference
from halograph.trainer.sampled.typed_sampler import TypedSampler
from halograph.trainer.work import prepare
from support.jobs import AS_AUTO, assign, change_nodes, write_job
from support.pair_jobs import change_edges, write_edge_job, write_link_job
from support.ranks import on_ranks
from support.tables import write_shop

WORKERS, NODES = 3, 600
EXACT = {"train.precision": "float64", "train.mode": "sampled"}
MODELS = [
    {"type": "gcn", "layers": 3, "residual": True},
    {"type": "sage"},
    {"type": "sage", "hidden": 16, "aggr": "sum", **AS_AUTO},
    {"type": "sage", "layers": 1},
    {"type": "gin", "hidden": 4},
    {"type": "gat"},
    {"type": "sage", "layers": 0},
]


def prepared(transport, assignment):
    part = Part(assignment, transport)
    return part, *prepare(assignment, assignment.train, part)


@torch.no_grad()
def on_the_whole_graph(model, part, features):
    """The owned nodes' embeddings, from one block of all nodes."""
    nodes = np.arange(part.topology.num_nodes, dtype=np.int32)
    graph = part.graph(part.sampler.block(nodes, -1 if model.settings.layers else 0))
    vectors = model.vectors and model.vectors.take(model.vectors.look_up(nodes), None)
    x = first = model.first_rows(features.fetch(nodes), vectors, graph.keys, part.backend, None)
    for index in range(len(model.layers)):
        x = model.with_first_rows(model.layer(index, x, graph), lambda: first)
    return model.embeddings(x[part.start : part.stop], model.head_rows(part.stored, part.stored_indices()), "native")


def check_every_way(transport, assignment):
    part, model, mode = prepared(transport, assignment)
    expected = on_the_whole_graph(model, part, mode.features)
    few = part.owned[::-37][: 0 if transport.rank == 1 else 2]  # not ascending, and none on one rank
    ample, small = 1 << 26, 30_000
    for targets, chunk_bytes, kept_bytes in ((few, ample, ample), (few, ample, 0), (part.owned, small, ample)):
        part.chunk_bytes = chunk_bytes
        inference = Inference(model, part, mode.features, kept_bytes=kept_bytes)
        for _ in range(1 + bool(kept_bytes)):
            found = torch.cat(list(inference.embed(targets)))
            torch.testing.assert_close(found, expected[targets - part.start], rtol=1e-10, atol=1e-12)
    for chunk_bytes in (small, ample):
        part.chunk_bytes = chunk_bytes
        torch.testing.assert_close(torch.cat(list(inference.embed_all()[0])), expected, rtol=1e-10, atol=1e-12)


def check_the_field(transport, assignment):
    part = Part(assignment, transport)
    offsets, sources, needed = part.topology.offsets, part.topology.sources, {5, 300, 301, 590}
    field = receptive_field(part, part.owned[np.isin(part.owned, list(needed))], 2)
    for nodes in field[::-1]:
        assert nodes.tolist() == sorted(node for node in needed if part.start <= node < part.stop)
        assert len(needed) < NODES / 2
        needed |= {source for node in needed for source in sources[offsets[node] : offsets[node + 1]].tolist()}


def check_what_is_kept(transport, assignment):
    """A second pass cuts no block and sends only hidden rows, yet follows the weights and any rank's new targets."""
    part, model, mode = prepared(transport, assignment)
    targets = part.owned_in(VAL)[:4]

    def sent_for(source, nodes):
        transport.bytes_to[:] = 0
        found, sent = torch.cat(list(source.embed(nodes))), transport.bytes_to.sum()
        torch.testing.assert_close(found, expected[nodes - part.start], rtol=1e-10, atol=1e-12)
        return sum(transport.exchange_counts([int(sent)] * WORKERS))

    expected, forgetful = on_the_whole_graph(model, part, mode.features), Inference(model, part, mode.features, None, 0)
    sent_for(mode, targets), sent_for(forgetful, targets)
    for parameter in model.module.parameters():
        parameter.data *= 1.5
    expected = on_the_whole_graph(model, part, mode.features)
    with patch.object(part.sampler, "block", None):
        again = sent_for(mode, targets.copy())
    assert again < sent_for(forgetful, targets) / 2
    sent_for(mode, part.owned_in(VAL)[4:8] if transport.rank == 2 else targets)


def check_full_mode(transport, assignment):
    part, model, mode = prepared(transport, assignment)
    expected, mode.features = on_the_whole_graph(model, part, feature_table(part, model.card)), None
    for targets, takes_all in ((part.owned[40:41], False), (part.owned[::2], True)):
        with patch.object(mode, "_run", wraps=mode._run) as whole_layers:
            found = torch.cat(list(mode.embed(targets)))
        torch.testing.assert_close(found, expected[targets - part.start], rtol=1e-10, atol=1e-12)
        assert whole_layers.called == takes_all


def test_on_three_ranks_for_every_kind_of_layer_and_input(tmp_path):
    def of(job, model=None, **more):
        return assign(job, WORKERS, EXACT | {f"model.{key}": value for key, value in (model or {}).items()} | more)

    plain = write_job(tmp_path / "plain", nodes=NODES, mapping={"strategy": "random"}, cache={"policy": "none"})
    weighted, bits = write_job(tmp_path / "weighted", weighted=True), write_job(tmp_path / "bits")
    change_nodes(bits, features=list((np.random.default_rng(0).random((240, 300)) < 0.03).astype(np.float32)))
    links = write_link_job(tmp_path / "links", nodes=300, features=False, model={"type": "lightgcn"})
    each_way = [of(plain, model) for model in MODELS]
    each_way += [of(weighted), of(bits, {"type": "sage", "residual": True}), of(bits, {"type": "gin"})]
    each_way += [of(links), of(plain, **{"data.nodes.embedding": 4})]
    shop = write_shop(tmp_path / "shop")
    each_way += [of(shop), of(shop, {"type": "gcn", "projection": True}, **{"data.edge_types.rated.features": []})]
    each_way += [of(write_edge_job(tmp_path / "edges"), {"type": "gatv2"})]
    checks = [(check_every_way, assignment) for assignment in each_way] + [(check_the_field, each_way[0])]
    checks += [(check_what_is_kept, each_way[index]) for index in (1, 5)]
    checks += [(check_full_mode, of(plain, **{"train.mode": "full"}))]
    on_ranks(WORKERS, lambda transport: [check(transport, assignment) for check, assignment in checks])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_node_whose_loop_and_other_edges_all_weigh_nothing(tmp_path):
    job = write_job(tmp_path, weighted=True)
    edges = pq.read_table(tmp_path / "edges.parquet").to_pydict()
    looped = next(src for src, dst in zip(edges["src"], edges["dst"], strict=True) if src == dst)
    change_edges(job, w=np.where(np.array(edges["dst"]) == looped, 0, edges["w"]))
    check_every_way(Transport(torch.device("cpu"), Events()), assign(job, 1, EXACT))


def test_a_module_that_starts_in_eval_mode_trains_alike_before_and_after_a_validation(tmp_path):
    def build(*arguments):
        encoder = build_encoder(*arguments)
        encoder.layers[0].conv.eval()
        return encoder

    with patch("halograph.trainer.model.model.build_encoder", build):
        _, model, mode = prepared(Transport(torch.device("cpu"), Events()), assign(write_job(tmp_path), 1))
    next(mode.steps(0))
    assert model.layers[0].conv.training


@pytest.mark.parametrize("task", ["node_classification", "edge_classification", "link_prediction"])
def test_in_time_the_samples_are_drawn_once(tmp_path, task):
    assignment = assign(write_shop(tmp_path, task=task, timed=True), 1, EXACT)
    part, model, mode = prepared(Transport(torch.device("cpu"), Events()), assignment)
    with patch("halograph.trainer.model.in_time.bytes_to_keep", return_value=1 << 30):
        examples = examples_in(part.stored)(model, part)
    before = examples.validate(mode, quick=True)
    for parameter in model.module.parameters():
        parameter.data *= 1.5
    with patch.object(TypedSampler, "block", None):
        after = examples.validate(mode, quick=True)
    assert before != after == examples_in(part.stored)(model, part).validate(mode, quick=True)
