"""Computing a node's layer at its owner changes who works and what crosses, and never the gradient."""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from halograph.storage.graph import TRAIN as TRAINING
from halograph.storage.routes import LayerRoutes, Routes
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.loop import train_epoch
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.streams import stream
from halograph.trainer.work import prepare
from support.jobs import AS_AUTO, assign, losses, write_job
from support.pair_jobs import write_edge_job, write_link_job
from support.ranks import on_ranks
from support.rehearsing import in_turn
from support.tables import write_shop

OWN_MODEL = str(Path(__file__).parents[3] / "examples" / "own_model")
TRAIN = {"mode": "sampled", "fanouts": [3, 3, 2], "precision": "float64", "batch_size": 48}
EVERY_LINK = list(product(range(3), repeat=2))


def routes(groups, *by_layer):
    return Routes(groups, tuple(LayerRoutes(at_owner=frozenset(links)) for links in (*by_layer, ())))


EVERYWHERE = routes((0, 1, 2), EVERY_LINK, EVERY_LINK)
CHOICES = [
    EVERYWHERE,
    routes((0, 0, 1), [(0, 0), (1, 0)], []),
    routes((0, 1, 2), [], [(0, 1), (2, 1), (1, 0)]),
    routes((0, 1, 2), [(1, 0), (0, 2), (2, 1)], [(0, 1), (2, 0)]),
]


def node_job(folder, model, **more):
    return write_job(folder, model={"layers": 3, **model}, train=TRAIN, **more)


def link_job(folder, model, **more):
    return write_link_job(folder, model={"layers": 3, **model}, train=TRAIN, **more)


JOBS = {
    "gcn, a rank without seeds": lambda at: node_job(at, {"type": "gcn"}, weighted=True, clustered_seeds=True),
    "gat as auto": lambda at: node_job(at, {"type": "gat", "heads": 2, **AS_AUTO}),
    "own class": lambda at: node_job(at, {"type": "gated:GatedSage"}, clustered_seeds=True),
    "edges": lambda at: write_edge_job(at, model={"type": "gatv2", "layers": 3}, train=TRAIN),
    "hidden links, vectors": lambda at: link_job(at, {"type": "gcn"}, features=False),
    "lightgcn": lambda at: link_job(at, {"type": "lightgcn"}, data={"nodes": {"embedding": 8}}),
    "typed": lambda at: write_shop(at, model={"type": "sage", "layers": 3}, train=TRAIN),
    "typed links": lambda at: write_shop(at, task="link_prediction", model={"type": "gat", "layers": 3}, train=TRAIN),
}


def gradients(transport, assignment):
    """Of a step in the second epoch. Those of the vectors go by key."""
    sys.path.append(OWN_MODEL)
    part = Part(assignment, transport)
    model, mode = prepare(assignment, assignment.train, part)
    Optimiser(model, part, assignment.train).backward(next(mode.steps(epoch=1)))
    mode.finish()
    sys.path.remove(OWN_MODEL)
    found = {name: p.grad.numpy() for name, p in model.module.named_parameters()}
    if model.vectors:
        lookup, rows = model.vectors.read
        found |= dict(zip(model.vectors.keys[lookup.touched].tolist(), rows.grad.numpy(), strict=True))
    return found


def test_gradients_are_those_of_one_worker_for_every_task_and_choice(tmp_path):
    jobs = [write(tmp_path / str(number)) for number, write in enumerate(JOBS.values())]
    spread = [assign(job, 3) for job in jobs]
    by_rank = on_ranks(3, lambda t: [[gradients(t, replace(x, routes=each)) for each in CHOICES] for x in spread])
    for name, job, *by_choice in zip(JOBS, jobs, *by_rank, strict=True):
        expected = gradients(Transport(torch.device("cpu"), Events()), assign(job, 1))
        assert sum(np.abs(value).max() > 0 for value in expected.values()) > len(expected) / 2
        for choice, (first, second, third) in enumerate(zip(*by_choice, strict=True)):
            found = first | second | third
            assert found.keys() == expected.keys()
            for key, value in found.items():
                np.testing.assert_allclose(value, expected[key], 1e-9, 1e-12, err_msg=f"{name}, {choice}, {key}")


def with_a_short_cut():
    """The example's layer, changed to answer an empty block without reading its inputs."""
    sys.path.append(OWN_MODEL)
    from gated import GatedLayer

    def forward(layer, x, graph, usual=GatedLayer.forward):
        return usual(layer, x, graph) if graph.num_dst else layer.own.bias.expand(0, -1)

    return patch.object(GatedLayer, "forward", forward)


def test_a_rank_without_seeds_returns_gradients_through_the_float32_kernels_and_a_layer_that_skips_it(tmp_path):
    """Its last block is empty, and a backward pass that ended there would leave the others waiting."""
    job = node_job(tmp_path, {"type": "sage", "hidden": 16, "dropout": 0}, clustered_seeds=True)
    kinds = ("sage", "gat", "gated:GatedSage")
    spread = [assign(job, 3, {"model.type": kind, "train.precision": "float32"}) for kind in kinds]

    def both_ways(transport):
        seeds = len(Part(spread[0], transport).owned_in(TRAINING))
        with with_a_short_cut():
            return seeds, [[gradients(transport, replace(x, routes=way)) for way in (None, EVERYWHERE)] for x in spread]

    seeds, found = zip(*on_ranks(3, both_ways), strict=True)
    assert min(seeds) == 0
    for plain, routed in found[0]:
        for name, gradient in routed.items():
            np.testing.assert_allclose(gradient, plain[name], rtol=1e-3, atol=1e-6, err_msg=name)


def counted_by_sets(part, train, chosen, seeds, step):
    """[sender, receiver]: a step's hidden rows going forward, and its feature rows. And the first layer's nodes."""
    owner = np.repeat(np.arange(3), np.diff(part.bounds))
    computed, hidden = [{node for node in seeds if owner[node] == rank} for rank in range(3)], np.zeros((3, 3), int)
    for hop, fanout in enumerate(train.fanouts):
        draws = stream(train.seed, "sample", step, hop)
        needed = [part.sampler.block(np.array(list(nodes), np.int32), fanout, draws).nodes for nodes in computed]
        if hop == 2:
            features = np.array([np.bincount(owner[nodes], minlength=3) for nodes in needed]).T
            return hidden, features * (1 - np.eye(3, dtype=int)), computed
        computed = [set(), set(), set()]
        for rank, node in [(number, each) for number, nodes in enumerate(needed) for each in nodes]:
            link = chosen.groups[owner[node]], chosen.groups[rank]
            crosses = owner[node] != rank and link in chosen.layers[1 - hop].at_owner
            computed[owner[node] if crosses else rank].add(node)
            hidden[owner[node], rank] += crosses


def test_the_ranks_compute_and_send_what_the_routes_say_and_no_more(tmp_path):
    job = node_job(tmp_path, {"type": "sage"}, mapping={"strategy": "random"}, cache={"policy": "none"})
    assignment = assign(job, 3, {"train.precision": "bfloat16"})
    train = assignment.train

    def epoch(transport, chosen):
        part = Part(assignment, transport)
        model, mode = prepare(replace(assignment, routes=chosen), train, part)
        record = train_epoch(part, mode, Optimiser(model, part, train), 0)
        mode.finish()
        batches, expected = Batches(part, train, 3, routes=chosen), 0
        for step in range(batches.steps_per_epoch):
            sample = batches.sample(step)
            hidden, features, computed = counted_by_sets(part, train, chosen, sample.batch.examples, step)
            first = sample.blocks[0]
            assert sorted(first.nodes[: first.num_dst]) == sorted(computed[transport.rank])
            assert chosen != EVERYWHERE or part.owns(first.nodes[: first.num_dst]).all()
            expected += (hidden + hidden.T) * 8 * 2 + features * 12 * 2 + features.T * 4 + 8 * (1 - np.eye(3))
        assert record["row_bytes"] == expected.tolist()
        return record["loss"], expected.sum()

    found = on_ranks(3, lambda transport: [epoch(transport, each) for each in (Routes.direct(3, 3), *CHOICES)])[0]
    loss, sent = zip(*found, strict=True)
    assert loss == pytest.approx([loss[0]] * 5, rel=0.01) and len(set(sent)) == 5


def test_times_and_kept_embeddings_train_as_without_such_routes_and_an_early_stop_leaves_the_ranks_in_step(tmp_path):
    short = {**TRAIN, "epochs": 1}
    timed = assign(write_shop(tmp_path / "timed", timed=True, model={"type": "sage", "layers": 3}, train=short), 3)
    job = node_job(tmp_path / "plain", {"type": "sage"}, mapping={"strategy": "random"})
    stale = assign(job, 3, {"cache.embedding_max_age": 4, "train.epochs": 1})
    stopping = assign(job, 3, {"train.epochs": 500, "train.patience": 1, "train.lr": 0.3})
    both = [replace(each, routes=chosen) for each in (timed, stale, stopping) for chosen in (None, EVERYWHERE)]
    accounts = on_ranks(3, in_turn, both)[0]
    for plain, routed in zip(accounts[::2], accounts[1::2], strict=True):
        np.testing.assert_allclose(losses(routed), losses(plain), rtol=1e-9)
    assert len(accounts[-1].history) < 100


def test_routes_from_before_the_choice_was_offered_leave_every_layer_to_the_rank_that_needs_it():
    stored = CHOICES[3].to_json()
    assert Routes.from_json(stored) == CHOICES[3]
    for layer in stored["layers"]:
        del layer["at_owner"]
    assert Routes.from_json(stored) == Routes.direct(3, 3)
