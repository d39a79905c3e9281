"""The trainer on two GPU ranks gives a CPU's results, within its plan's memory and its budget of waits."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from halograph.storage.cache_plan import CachePlan
from halograph.storage.checkpoints import latest_checkpoint
from halograph.storage.pairs import NODES
from halograph.storage.routes import LayerRoutes, Routes
from halograph.storage.settings.job import CacheSettings, PredictSettings
from halograph.trainer.objectives import objective_types
from halograph.trainer.work import carry_out
from support.gpus import CARDS, COUNTED, counting, on_gpus
from support.planned import job_on, plan, write_tables
from support.ranks import on_ranks
from support.rehearsing import EPOCHS, MODELS, MODES, assert_alike, assert_within_budget, in_turn, scores_of, watched

pytestmark = pytest.mark.rehearsal

SMALL = {"type": "sage", "hidden": 16}
BATCHES = {"batch_size": 64, "fanouts": (4, 3)}
SCALE = 16 if CARDS else 1  # CUDA's allocator rounds by up to a megabyte, which would swamp a small job


@pytest.mark.parametrize(
    "objective", [kind for kind in objective_types() if kind.unit == NODES], ids=lambda kind: kind.__name__
)
def test_every_task_on_nodes_trains_resumes_and_predicts_as_on_a_cpu(tmp_path, objective):
    data = write_tables(tmp_path, 300, 6, 16, label_kind=objective.label_kind)
    sections = {"task": objective.task, "predict": PredictSettings(embeddings=True)}
    trains = [{"mode": mode, "epochs": 4, **BATCHES} for mode in MODES]
    plans = [plan(job_on(data, SMALL, train, **sections), tmp_path, 2) for train in trains]
    expected = on_ranks(2, in_turn, [each.assignment for each in plans])[0]

    def interrupted(transport, first, second, scoring):
        in_turn(transport, [first])
        transport.barrier()
        return in_turn(transport, [replace(second, resume=latest_checkpoint(first.checkpoints)), scoring])

    runs = []
    for mode, planned in zip(MODES, plans, strict=True):
        first = planned.again(train=replace(planned.assignment.train, epochs=2), checkpoints=tmp_path / mode)
        second = planned.again(champion=planned.assignment.model)
        runs.append((first, second, planned.again(train=None, model=second.model)))
    found = on_gpus(2, lambda transport: [interrupted(transport, *each) for each in runs])[0]

    for planned, on_cpu, (first, second, scoring), (resumed, scored) in zip(plans, expected, runs, found, strict=True):
        assert latest_checkpoint(first.checkpoints).name.startswith("epoch-00000002")
        assert_alike(resumed, on_cpu)
        assert resumed.champion_val == pytest.approx(on_cpu.val, rel=1e-3)
        assert resumed.baselines == on_cpu.baselines
        assert scored.test == pytest.approx(resumed.test, rel=1e-3)
        for name in ("scores", "embedding"):
            for assignment in (second, scoring):
                np.testing.assert_allclose(scores_of(assignment, name), scores_of(planned.assignment, name), atol=1e-3)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """By whether the edges have weights. Each rank has enough of them for cuSPARSE."""
    folder = tmp_path_factory.mktemp("large")
    shape = {"nodes": 8000 * SCALE, "degree": 30, "width": 64, "classes": 16, "training": 0.1}
    return folder, [write_tables(folder / str(weighted), **shape, weighted=weighted) for weighted in (False, True)]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_keeps_to_its_plan_and_its_budget_of_waits(large, name):
    folder, tables = large
    model, train = {**MODELS[name], "hidden": 32}, {"epochs": EPOCHS, "batch_size": 300 * SCALE, "fanouts": (10, 5)}
    plans = [plan(job_on(tables[name == "gcn"], model, {**train, "mode": mode}), folder, 2) for mode in MODES]
    expected = on_ranks(2, in_turn, [each.assignment for each in plans])[0]
    falls_back = name == "gin"  # to cuSPARSE, as where the Triton sum fails; the plan has room for its matrices

    def watch(transport, assignments):
        from halograph.kernels.gpu import backend  # only after the stand-in has switched Triton's interpreter on

        paths, order = backend.spmm_paths, -1 if falls_back else 1
        with patch.object(backend, "spmm_paths", lambda *arguments: list(paths(*arguments))[::order]):
            return [watched(transport, assignment) for assignment in assignments]

    by_rank = on_gpus(2, watch, [each.again() for each in plans])
    for rank, runs in enumerate(by_rank):
        for mode, planned, on_cpu, run in zip(MODES, plans, expected, runs, strict=True):
            share = run.peak_bytes / planned.memory_bytes[rank]
            counts = {kind: run.counts[kind] for kind in (*COUNTED, "launches")}
            print(f"{name}, {mode}, rank {rank}: {share:.0%} of the plan; in {run.steps} steps {counts}")
            assert_alike(run.account, on_cpu)
            assert_within_budget(run, mode)
            assert 0.25 < share <= 1
    assert CARDS or bool(by_rank[0][0].counts["cusparse_products"]) == falls_back


@pytest.mark.parametrize("workers", [1, 2])
def test_features_of_four_times_a_gpus_memory_train_in_sampled_mode(tmp_path, workers):
    memory, width = 2_500_000 * SCALE, 512
    nodes = -(-4 * memory * workers // (4 * width))
    data = write_tables(tmp_path, nodes, 2, width, training=0.04)
    train = {"mode": "sampled", "epochs": 3, "batch_size": 16 * workers * SCALE, "fanouts": (2, 2)}
    job = job_on(data, SMALL, train, cache=CacheSettings(size="5%"))
    planned = plan(job, tmp_path, workers, f"{memory}B")
    caches = CachePlan.open(planned.assignment.cache).ranks
    assert all(0 < cache.hot_rows < nodes / workers / 4 for cache in caches)
    assert workers == 1 or all(0 < cache.device_rows < cache.rows for cache in caches)

    on_cpu = plan(job, tmp_path, workers, gpu=False).assignment
    [expected] = on_ranks(workers, in_turn, [on_cpu])[0]
    for run, predicted in zip(on_gpus(workers, watched, planned.assignment), planned.memory_bytes, strict=True):
        print(f"{workers} workers: {run.peak_bytes / predicted:.0%} of the plan; in {run.steps} steps {run.counts}")
        assert_alike(run.account, expected)
        assert_within_budget(run, "sampled")
        assert run.peak_bytes <= predicted <= memory
    np.testing.assert_allclose(scores_of(planned.assignment), scores_of(on_cpu), atol=1e-3)


def test_a_gpu_never_holds_the_scores_of_all_nodes(tmp_path):
    nodes, classes = 4000 * SCALE, 1000
    data = write_tables(tmp_path, nodes, 3, 16, classes, training=0.01)
    memory = nodes * classes * 4 // 4  # half of what one rank's scores would take
    trains = [{"mode": mode, "epochs": 1, **BATCHES} for mode in MODES]
    plans = [plan(job_on(data, {"type": "sage", "hidden": 4}, train), tmp_path, 2, f"{memory}B") for train in trains]
    by_rank = on_gpus(2, lambda transport, each: [watched(transport, x) for x in each], [x.assignment for x in plans])
    for rank, runs in enumerate(by_rank):
        for planned, run in zip(plans, runs, strict=True):
            assert run.peak_bytes <= planned.memory_bytes[rank] <= memory


def test_other_precisions_routes_and_approximate_caches(tmp_path):
    data = write_tables(tmp_path, 300, 6, 16)
    tolerances = {"float16": 0.02, "bfloat16": 0.05, "float64": 1e-8, "float32": 1e-3}
    every_link = frozenset([(0, 1), (1, 0)])
    summed = Routes((0, 1), (LayerRoutes(sums=every_link, overlap=True),) * 2, project=every_link, reduction=(0, 1))
    approximate = CacheSettings(size="50%", embedding_max_age=2, lossy_below="100Gbit")

    def planned(mode, precision, **sections):
        train = {"mode": mode, "precision": precision, "epochs": EPOCHS, **BATCHES}
        return plan(job_on(data, {"type": "sage", "hidden": 8}, train, **sections), tmp_path, 2)

    plans = [planned("sampled", "float16"), planned("full", "bfloat16"), planned("full", "float64")]
    plans.append(planned("sampled", "float32", cache=approximate))
    assignments = [each.again(routes=summed) for each in plans]
    expected = on_ranks(2, in_turn, assignments)[0]
    runs = on_gpus(2, lambda transport: [watched(transport, each) for each in assignments])[0]
    for assignment, on_cpu, run in zip(assignments, expected, runs, strict=True):
        assert_alike(run.account, on_cpu, tolerances[assignment.train.precision])
        assert_within_budget(run, assignment.train.mode, keeps_embeddings=assignment is assignments[-1])


def test_a_gpu_and_a_cpu_train_together_over_gloo(tmp_path):
    data = write_tables(tmp_path, 300, 6, 16)
    plans = [plan(job_on(data, SMALL, {"mode": mode, "epochs": 2, **BATCHES}), tmp_path, 2) for mode in MODES]
    assignments = [each.assignment for each in plans]
    mixed = on_gpus(2, in_turn, assignments, collectives="gloo", cpu_ranks=[1])[0]
    for account, expected in zip(mixed, on_ranks(2, in_turn, assignments)[0], strict=True):
        assert_alike(account, expected)


@pytest.mark.skipif(CARDS > 0, reason="on a GPU, every test runs the compiled kernels")
@pytest.mark.parametrize(("mode", "name"), [("full", "gcn"), ("sampled", "gat")])
def test_the_triton_kernels_themselves_train_a_tiny_graph(tmp_path, mode, name):
    train = {"mode": mode, "epochs": 2, "fanouts": (2, 2)}
    planned = plan(job_on(write_tables(tmp_path, 16, 2, 4), {"type": name, "hidden": 4}, train), tmp_path, 2)

    def counted(transport, assignment):
        with counting() as counts:
            account = carry_out(assignment, transport)
        return account, counts

    account, counts = on_gpus(2, counted, planned.again(), interpret=True)[0]
    assert counts["triton_launches"] > 10
    assert_alike(account, on_ranks(2, in_turn, [planned.assignment])[0][0], 1e-5)
