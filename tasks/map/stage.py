"""The map stage on any cluster: which workers take part, which nodes each owns, and how rows travel."""

import math
import tempfile
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from halograph.storage.errors import InputError
from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.mapping import OWNER
from halograph.storage.profile import ClusterProfile
from halograph.storage.settings.fields import identifying, setting, size_text
from halograph.storage.settings.job import Job
from halograph.storage.stages import Stage, StageStore, fingerprint
from halograph.tasks.feasibility import vector_key
from halograph.tasks.map.adjacency import Undirected, undirected
from halograph.tasks.map.estimator import Estimator, renumbered
from halograph.tasks.map.forecast import Forecast
from halograph.tasks.map.loads import Sampling
from halograph.tasks.map.pair_draws import PairDraws
from halograph.tasks.map.route_search import TECHNIQUES, better
from halograph.tasks.map.shares import map_nodes
from halograph.tasks.map.timed_draws import TimedDraws
from halograph.tasks.map.typed_graph import TypedGraph
from halograph.tasks.workload import cache_bytes
from halograph.trainer.cost.costs import CostModel
from halograph.trainer.cost.resource_tree import resource_tree
from halograph.trainer.cost.workload import CompactRow, Workload
from halograph.trainer.objectives import objective_type
from halograph.trainer.objectives.base import Objective

VERSION = 2
FORECAST_VERSION = 5  # of routes and their costs, which can change while mappings stand
# From this many edges, equal workers are all used without a search, and no partition is made only for comparison:
# every worker helps at that size, and each partition takes minutes.
LARGE_EDGES = 20_000_000
# A new profile within these factors of the one that a mapping was made for keeps the mapping.
SPEED_DRIFT, LINK_DRIFT = 1.35, 2.0
# Equal parts depend on no measurement. Leaving them must promise more than one of four workers, misread by half, would.
EQUAL_GAIN = 0.12


@dataclass(frozen=True)
class Placement:
    mapping: Stage  # its parts are numbered from 0
    ranks: tuple[int, ...]  # the profile's worker for each part
    strategy: str
    speeds: list[float]  # of all the profile's workers on this job, the fastest being 1
    forecast: Forecast
    reused: bool
    workload: Workload

    def left_out(self, cluster: ClusterProfile) -> list[str]:
        return [name for rank, name in enumerate(cluster.names) if rank not in self.ranks]


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on, in a form that can go to a worker."""

    graph: StoredGraph
    objective: type[Objective]
    workload: Workload
    cluster: ClusterProfile
    batches: tuple[tuple[int, ...], int, int] | None  # fanouts, batch size and cache size; None in full mode
    techniques: tuple[str, ...]
    latest: bool = setting(True, doc="In time: whether the latest neighbours are taken.", added=True)

    def inputs(self) -> dict[str, Any]:
        found = self.graph.fingerprints
        data = {"topology": found.topology, "labels": found.labels if self._needs_seeds() else None}
        return {"version": VERSION, **{k: v for k, v in identifying(self).items() if k != "objective"}, "graph": data}

    def estimator(self) -> Estimator:
        sampling, seeds = None, self.objective.seeds(self.graph, TRAIN) if self._needs_seeds() else None
        if self.batches and seeds is not None:
            sampled = seeds if seeds.any() else ~seeds  # unlabelled nodes are all scored
            sampling = Sampling(sampled, *self.batches, self.latest)
        graph, pairs = self.graph, self.workload.pairs
        draws = PairDraws.of(graph, self.objective, pairs) if pairs and not graph.timed else None
        typed = TypedGraph.of(graph, self.workload) if graph.schema else None
        timed = TimedDraws.of(graph, self.objective, sampling.batch_size, pairs) if sampling and graph.timed else None
        of_graph = graph.topology(), graph.keys()
        return Estimator(*of_graph, self.workload, self.cluster, sampling, self.techniques, seeds, draws, typed, timed)

    def _needs_seeds(self) -> bool:
        """Otherwise new labels keep the plan."""
        return bool(self.batches or self.workload.pairs) or self.workload.widens


def place(
    job: Job,
    graph: StoredGraph,
    workload: Workload,
    cluster: ClusterProfile,
    store: StageStore,
    pool: Executor,
    *,
    keep_all: bool,
    measured: bool = True,
    techniques: Collection[str] = TECHNIQUES,
) -> Placement:
    """Map the graph as the job says. The result may not fit in memory: see `check_fit`.

    With `keep_all`, no worker is left out. A profile that is not `measured` has no noise, and is followed exactly.
    """
    sampled, strategy = job.mode == "sampled", job.mapping.strategy
    batches = _batches(job, graph, workload)
    objective = objective_type(job.task, graph.label_kind)
    allowed = tuple(techniques) if job.mapping.migration == "auto" else ()
    if sampled and job.cache.embedding_max_age:  # each rank keeps first-layer rows of its own making
        allowed = tuple(name for name in allowed if name != "project")
    problem = Problem(graph, objective, workload, cluster, batches, allowed, job.train.neighbours == "latest")
    basis, rough = _basis(workload, cluster, store) if measured else cluster, _roughly(workload)
    speeds = [float(f"{s:.2g}") for s in CostModel(rough, basis).speeds(graph.num_nodes, graph.num_edges)]
    everyone, large = tuple(range(len(speeds))), graph.num_edges > LARGE_EDGES

    def plain(name: Any) -> Stage:
        by_name = dict(zip(cluster.names, speeds, strict=True))
        return map_nodes(graph, by_name, name, store, pool, balance=objective if sampled else None)

    wanted = ["equal", "proportional"] if strategy == "auto" or not (large or strategy == "random") else [strategy]
    plains = {name: plain(name) for name in (wanted if len(set(speeds)) > 1 else wanted[:1])}
    plains |= {name: plains[wanted[0]] for name in wanted if name not in plains}

    def placement(name: str, mapping: Stage, ranks: tuple[int, ...], reused: bool) -> Placement:
        forecast = _forecast(problem, mapping, ranks, plains, store, pool)
        return Placement(mapping, ranks, name, speeds, forecast, reused, workload)

    if strategy != "auto":
        return placement(strategy, plains[strategy], everyone, plains[strategy].reused)
    alike = len(set(speeds)) == 1 and (keep_all or (large and not resource_tree(basis).sites()))
    if alike or len(everyone) == 1:
        equal = placement("equal", plains["equal"], everyone, plains["equal"].reused)
        # Other shares can spare a worker its mapped file only if some have more memory.
        may_avoid_files = any(equal.forecast.mapped_bytes) and len({w.memory_bytes for w in cluster.workers}) > 1
        if (equal.forecast.fits and not may_avoid_files) or len(everyone) == 1:
            return equal

    priced_by = {"priced_by": fingerprint([FORECAST_VERSION, workload])}

    def write(folder: Path) -> dict[str, Any]:
        rivals = {name: stage.folder for name, stage in plains.items()}
        edges = undirected(graph, store, pool)
        found = pool.submit(_search, replace(problem, cluster=basis), edges, rivals, keep_all, folder).result()
        return found | priced_by

    def searched(found: Stage) -> Placement:
        name = found.manifest["strategy"]
        return placement(name, plains.get(name, found), tuple(found.manifest["ranks"]), found.reused)

    inputs = replace(problem, workload=rough, batches=_batches(job, graph, rough)).inputs()
    inputs |= {"cluster": basis, "keep_all": keep_all, "rivals": [stage.key for stage in plains.values()]}
    found = store.build("map", inputs, write)
    if (best := searched(found)).forecast.fits or priced_by.items() <= found.manifest.items():
        return best
    # A search under other costs or on smaller rows may have left a worker too full, where other shares would fit.
    return searched(store.build("map", inputs | priced_by, write))


def check_fit(job: Job, placement: Placement, cluster: ClusterProfile) -> None:
    if placement.forecast.fits:
        return
    workers = [cluster.workers[rank] for rank in placement.ranks]
    needs = placement.forecast.memory_bytes
    need, worst = max(zip(needs, workers, strict=True), key=lambda pair: pair[0] / pair[1].memory_bytes)
    workload = placement.workload
    advice = ["add workers or memory", *(["set mapping.strategy to auto"] * (job.mapping.strategy != "auto"))]
    advice += ["raise train.steps_per_epoch"] * (job.mode == "full" and workload.pairs is not None)
    advice += ["set train.mode to sampled" if job.mode == "full" else "lower train.batch_size"]
    advice += ["lower train.fanouts"] * (job.mode == "sampled" and workload.is_typed)  # they count for each edge type
    advice += [f"lower {vector_key(workload)}"] * (workload.inputs.vector_width > 0)
    raise InputError(
        f"The graph does not fit. The {'best' if job.mapping.strategy == 'auto' else placement.strategy} mapping "
        f"needs {size_text(sum(needs))} in all, and the workers have "
        f"{size_text(sum(worker.memory_bytes for worker in cluster.workers))}: worker {worst.name} would need "
        f"{size_text(need)} and has {size_text(worst.memory_bytes)}. To make room, {', '.join(advice)}, "
        "or lower model.hidden or train.precision."
    )


def _batches(job: Job, graph: StoredGraph, workload: Workload) -> tuple[tuple[int, ...], int, int] | None:
    """As `Problem.batches`."""
    if job.mode != "sampled":
        return None
    row = workload.feature_bytes[0] or workload.features * workload.element_bytes
    rows = job.cache.rows(graph.num_nodes, row) * (job.cache.policy != "none")
    return job.fanouts, job.train.batch_size, cache_bytes(job, workload, graph) if workload.is_typed else rows


def _roughly(workload: Workload) -> Workload:
    """With its compact rows to the nearest power of two, so that a day's new features seldom cost a new mapping."""

    def rounded(row: CompactRow) -> CompactRow:
        size, share = (2 ** round(math.log2(value)) for value in (max(row.row_bytes, 1), row.product_share))
        return CompactRow(size, share)

    return replace(workload, compact=tuple(row and rounded(row) for row in workload.compact))


def _basis(workload: Workload, cluster: ClusterProfile, store: StageStore) -> ClusterProfile:
    """The profile to map for: an earlier one while the cluster stays near it, so that noise costs no partition."""

    def stands(folder: Path) -> bool:
        earlier = ClusterProfile.open(folder)
        then, now = CostModel(workload, earlier), CostModel(workload, cluster)
        # On a graph of mean degree 16: how a fit divides a step between dense and sparse work is noisier than its sum.
        speeds = [(x.unit_seconds()[0] + 16 * x.unit_seconds()[1]) for x in (then, now)]
        links = ~np.eye(len(cluster.workers), dtype=bool)
        return _near(speeds[0] / speeds[1], SPEED_DRIFT) and _near(
            earlier.byte_seconds[links] / cluster.byte_seconds[links], LINK_DRIFT
        )

    workers = [(w.name, w.memory_bytes) for w in cluster.workers]
    inputs = {"version": VERSION, "basis": workers, "workload": replace(workload, compact=())}
    return ClusterProfile.open(store.build("profile", inputs, lambda folder: asdict(cluster), stands).folder)


def _near(ratios: Any, factor: float) -> bool:
    return bool((np.abs(np.log(ratios)) <= np.log(factor)).all())


def _forecast(
    problem: Problem,
    mapping: Stage,
    ranks: tuple[int, ...],
    plains: Mapping[str, Stage],
    store: StageStore,
    pool: Executor,
) -> Forecast:
    def write(folder: Path) -> dict[str, Any]:
        rivals = {name: stage.folder for name, stage in plains.items()}
        return {"forecast": pool.submit(_route, problem, mapping.folder, ranks, rivals).result()}

    keys = {"mapping": mapping.key, "rivals": {name: stage.key for name, stage in plains.items()}}
    inputs = {**problem.inputs(), **keys, "version": FORECAST_VERSION}
    return Forecast.from_json(store.build("routes", inputs, write).manifest["forecast"])


def _route(problem: Problem, mapping: Path, ranks: tuple[int, ...], rivals: Mapping[str, Path]) -> dict[str, Any]:
    estimator, everyone = problem.estimator(), tuple(range(len(problem.cluster.workers)))
    chosen = estimator(np.array(ranks, np.int32)[np.load(mapping / OWNER)], ranks, thorough=True)
    folders = sorted(set(rivals.values()), key=lambda folder: folder != mapping)  # its counts are still at hand
    priced = {folder: estimator.direct(np.load(folder / OWNER), everyone) for folder in folders}
    plains = {name: priced[folder] for name, folder in rivals.items()}
    return Forecast.of(chosen, {**plains, "one worker": estimator.alone()}, estimator.model).to_json()


def _search(
    problem: Problem, edges: Undirected, rivals: Mapping[str, Path], keep_all: bool, folder: Path
) -> dict[str, Any]:
    from halograph.tasks.map.search import search  # SciPy and METIS, which a plain plan does without

    estimator, everyone = problem.estimator(), tuple(range(len(problem.cluster.workers)))
    names = {path: name for name, path in reversed(list(rivals.items()))}
    plains = {name: estimator(np.load(path / OWNER), everyone) for path, name in names.items()}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        best = search(estimator, edges.open(), list(plains.values()), Path(scratch), keep_all=keep_all)
    best = best if better(best.estimate, plains["equal"].estimate, EQUAL_GAIN) else plains["equal"]
    for name, plain in plains.items():
        if best is plain:
            return {"strategy": name, "ranks": everyone}
    owner = renumbered(best.owner, best.ranks)
    np.save(folder / OWNER, owner)
    sizes = np.maximum(np.bincount(owner, minlength=len(best.ranks)), 1)
    return {"strategy": "searched", "ranks": best.ranks, "shares": (sizes / sizes.sum()).tolist()}
