"""A typed job's plan prices each row at its own width, and holds when the job is run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.mapping import OWNER
from halograph.storage.model import Inputs
from halograph.storage.partition import PartitionedGraph
from halograph.storage.routes import Routes
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import ModelSettings
from halograph.storage.settings.site import Site
from halograph.storage.stages import StageStore
from halograph.storage.topology import Topology
from halograph.tasks.feasibility import check_memory
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.map.stage import Problem, place
from halograph.tasks.map.typed_graph import Runs
from halograph.tasks.workload import workload_of
from halograph.trainer.cost.kept import most_kept_bytes
from halograph.trainer.cost.memory import MemoryModel
from halograph.trainer.cost.probes import for_timing_speeds
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.measure.compute_probe import Timer, measure_worker, random_blocks
from halograph.trainer.model.model import Model
from halograph.trainer.objectives import objective_of
from halograph.trainer.sampled.affinity import typed_affinity
from halograph.trainer.sampled.typed_sampler import TypedSampler
from halograph.trainer.work import carry_out
from support.clusters import declared, two_sites
from support.jobs import account_here, assign, losses
from support.planned import plan
from support.ranks import on_ranks
from support.rehearsing import in_turn
from support.wide_shop import write_wide_shop

ORDERS_AND_ITEMS = Inputs(64, True, 0, (2048, 4, 0), (False, False, True), message_types=5)
ITEM = 0


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    """By whether they have times."""
    return [write_wide_shop(tmp_path_factory.mktemp("shop"), timed=timed) for timed in (False, True)]


def described(job_file, overrides=None):
    job, assignment = load_job(job_file, overrides), assign(job_file, 1, overrides)
    graph, card = StoredGraph.open(assignment.graph), assignment.card()
    return job, graph, card, workload_of(job, card, graph)


def estimator_of(graph, card, workload, batches=None, workers=2):
    cluster = declared({"w": {"count": workers}})
    return Problem(graph, type(objective_of(card.target)), workload, cluster, batches, ()).estimator()


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("kind", ["sage", "gat", "transformer"])
def test_the_weights_are_counted_and_the_layers_can_be_timed(shops, timed, kind):
    _, _, card, workload = described(shops[timed], {"model.type": kind})
    cpu = torch.device("cpu")
    assert workload.parameters == sum(weight.numel() for weight in Model(card, cpu).module.parameters())
    assert not workload.linear

    timed_workload = for_timing_speeds(workload, 1 << 30, on_gpu=False)
    assert timed_workload.layers == workload.layers
    wider = replace(workload, inputs=replace(workload.inputs, type_widths=(5000, 1, 1, 0, 4)))
    assert for_timing_speeds(wider, 1 << 30, on_gpu=False) == timed_workload
    for timed_on in (timed_workload, replace(timed_workload, on_blocks=True)):
        Timer(timed_on, cpu).step(random_blocks(timed_on, 20, 3))()


def test_ten_million_narrow_rows_fit_beside_wide_ones(shops):
    job = load_job(shops[1])
    workload = Workload(ModelSettings(type="sage"), 1, 2, "float32", "native", ORDERS_AND_ITEMS)
    site = Site(profile=DeclaredProfile(workers={"w": {"count": 2, "memory": "4GB"}}))
    check_memory(job, workload, (50_000, 10**7, 1000), site, [])
    with pytest.raises(InputError, match=r"Those of 10,000,000 nodes take 10.2 GB.*the node types' embedding"):
        check_memory(job, workload, (50_000, 1000, 10**7), site, [])
    with pytest.raises(InputError, match=r"10,051,000 nodes take 87.1 GB"):
        check_memory(load_job(shops[0], {"train.mode": "full"}), workload, (10**7, 50_000, 1000), site, [])


@pytest.mark.parametrize("mode", ["full", "sampled", "timed"])
def test_a_wider_type_adds_the_memory_and_the_bytes_of_its_own_rows_alone(shops, mode):
    _, graph, card, workload = described(shops[mode == "timed"])
    batches, items = None if mode == "full" else ((3, 2), 16, 0), graph.schema.nodes[ITEM]
    owner = np.arange(graph.num_nodes, dtype=np.int32) % 2

    def priced(widths):
        changed = replace(workload, inputs=replace(workload.inputs, type_widths=widths))
        estimate = estimator_of(graph, card, changed, batches).direct(owner, (0, 1)).estimate
        return estimate.memory_bytes.sum() - 2 * 8 * 4 * changed.parameters, estimate.row_bytes.sum()

    usual, wider = priced((201, 1, 1, 0, 4)), priced((100_201, 1, 1, 0, 4))
    memory, sent = np.subtract(wider, usual) / (4 * 100_000 * items.count)  # in copies of all items
    assert 1 <= memory < 12 < graph.num_nodes / items.count
    assert sent == 0 if mode == "full" else 0 < sent <= 16


@pytest.mark.parametrize("timed", [False, True])
def test_the_plan_leaves_room_for_all_that_validation_may_keep(shops, monkeypatch, timed):
    _, graph, card, workload = described(shops[timed])
    owner = np.arange(graph.num_nodes, dtype=np.int32) % 2

    def memory():
        return estimator_of(graph, card, workload, ((3, 2), 16, 0)).direct(owner, (0, 1)).estimate.memory_bytes

    edges = np.bincount(owner, graph.topology().in_degrees())
    allowed, with_them = most_kept_bytes(workload, np.bincount(owner), edges, graph.num_nodes, np.inf), memory()
    monkeypatch.setattr(MemoryModel, "_kept_bytes", lambda *_: 0)
    np.testing.assert_allclose(with_them - memory(), allowed)


def test_wide_rows_are_shared_out_by_their_size(tmp_path):
    graph = described(write_wide_shop(tmp_path, width=2048, users=120, orders=1500))[1]
    with StageStore(tmp_path / "workspace") as store, ThreadPoolExecutor(1) as pool:
        owner = np.load(map_nodes(graph, {"a": 1, "b": 1, "c": 1}, "equal", store, pool).folder / OWNER)
    sizes = np.concatenate([np.full(table.count, 64 + table.raw_width) for table in graph.schema.nodes])
    np.testing.assert_allclose(np.bincount(owner, sizes) / sizes.sum(), 1 / 3, rtol=0.05)


def test_the_planner_sees_the_edges_that_the_sampler_does(shops):
    graph = described(shops[1])[1]
    nodes = np.arange(graph.num_nodes, dtype=np.int32)
    moments = np.random.default_rng(0).choice(graph.example_moments(), len(nodes))
    block = TypedSampler(graph.topology(), graph.keys(), graph.schema.message_keys()).block(nodes, moments=moments)
    rows, _, lengths = Runs(graph.topology()).seen(nodes, moments)
    assert np.bincount(rows, lengths, len(nodes)).tolist() == np.diff(block.offsets).tolist()
    assert np.repeat(lengths, lengths).tolist() == block.degrees.tolist()


def test_a_rows_chance_goes_by_its_own_message_type_and_by_who_can_see_it():
    types, moments = np.array([0, 0, 0, 0, 1], np.int16), np.array([1.0, 1, 5, 9, 1])
    topology = Topology(np.array([0, 5, 5, 5, 5, 5, 5]), np.arange(1, 6, dtype=np.int32), types=types, moments=moments)
    seeds = np.array([0.5, 0, 0, 0, 0, 0])
    np.testing.assert_allclose(typed_affinity(topology, seeds, [1]), [0.5, *[0.125] * 4, 0.5])
    in_time = typed_affinity(topology, seeds, [2], np.array([2.0, 3, 5, 9]))
    np.testing.assert_allclose(in_time, [0.5, 1 / 3, 1 / 3, 0.125, 0, 0.5])


@pytest.mark.slow
def test_a_worker_is_timed_on_a_typed_model(shops):
    workload, cpu = for_timing_speeds(described(shops[1])[3], 1 << 30, on_gpu=False), torch.device("cpu")
    speeds = measure_worker(Timer(workload, cpu), Transport(cpu, Events()), ["here"])["speed"]
    assert all(0 < speed < np.inf for speed in speeds.values()) and speeds["dense_speed"] > 1e8


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
def test_a_mapping_is_searched_for_on_an_unequal_cluster(shops, tmp_path, timed):
    job, graph, _, workload = described(shops[timed])
    with StageStore(tmp_path) as store, ThreadPoolExecutor(1) as pool:
        placement = place(job, graph, workload, two_sites(rate="1Mbit"), store, pool, keep_all=False, measured=False)
    assert (
        placement.forecast.fits and placement.forecast.epoch_seconds < placement.forecast.rivals["equal"].epoch_seconds
    )
    assert set(placement.ranks) <= {0, 1} or set(placement.ranks) <= {2, 3}


@pytest.mark.slow
def test_every_route_of_a_typed_graph_gives_one_result_for_the_predicted_bytes(shops):
    settings = {"train.mode": "full", "train.epochs": 2, "train.precision": "float64", "mapping.strategy": "random"}
    _, graph, card, workload = described(shops[0], settings)
    assignment, direct = assign(shops[0], 3, settings), Routes.direct(3, 2)
    links = frozenset((a, b) for a in range(3) for b in range(3) if a != b)
    routes = [direct, replace(direct, project=links), replace(direct, recompute=frozenset((x, 5) for x in links))]
    accounts = on_ranks(3, in_turn, [replace(assignment, routes=each) for each in routes])[0]
    parts = PartitionedGraph.open(assignment.partition)
    owner = np.repeat(np.arange(3, dtype=np.int32), np.diff(parts.bounds))[np.argsort(parts.nodes())]
    alone, estimator = account_here(assign(shops[0], 1, settings)), estimator_of(graph, card, workload, workers=3)
    for each, account in zip(routes, accounts, strict=True):
        np.testing.assert_allclose(losses(account), losses(alone), rtol=1e-9)
        predicted = estimator(owner, (0, 1, 2), each).estimate.row_bytes
        assert account.history[1]["row_bytes"] == predicted.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "timed", "mode", "kind"),
    [
        ("node_classification", False, "full", "sage"),
        ("node_classification", False, "sampled", "gat"),
        ("node_classification", True, "sampled", "sage"),
        ("edge_regression", True, "sampled", "gatv2"),
    ],
)
def test_the_plan_covers_the_memory_and_foresees_the_bytes_and_the_hits(tmp_path, task, timed, mode, kind):
    from benchmarks.clusters.ranks import peak_during

    train = {"mode": mode, "epochs": 2, "batch_size": 300 if timed else 50}
    train |= {"fanouts": [4, 3]} if mode == "sampled" else {}
    sections = {"model": {"type": kind, "hidden": 64}, "train": train, "mapping": {"strategy": "random"}}
    job = load_job(write_wide_shop(tmp_path, task=task, timed=timed, users=240, orders=2000, **sections))
    planned = plan(job, tmp_path, 2, "300MB", gpu=False)

    def run(transport):
        accounts = []
        return peak_during(lambda: accounts.append(carry_out(planned.assignment, transport))), accounts[0].history[1]

    peaks, (epoch, _) = zip(*on_ranks(2, run), strict=True)
    ratios = np.divide(peaks, planned.memory_bytes)
    assert (ratios > 0.33).all() and (ratios <= 1).all(), ratios
    assert np.sum(epoch["row_bytes"]) == pytest.approx(planned.row_bytes, rel=0.2)
    if mode == "sampled":
        hits, misses = np.sum(epoch["cache_hits"]), np.sum(epoch["cache_misses"])
        predicted = CachePlan.open(planned.assignment.cache).predicted_hit_rate
        assert hits / (hits + misses) == pytest.approx(predicted, abs=0.08)
