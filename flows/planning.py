"""The stages before training, each as one step of a run: do it as a Prefect task, and record what it found."""

from dataclasses import asdict, dataclass
from typing import Any

from halograph.flows import presentation, records
from halograph.flows.context import Run
from halograph.flows.data_report import report_warnings
from halograph.flows.results import graph_counts
from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.files import read_json
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.partition import PartitionedGraph
from halograph.storage.stages import Stage
from halograph.tasks import cache as cache_stage
from halograph.tasks import ingest as ingest_stage
from halograph.tasks import mapping as map_stage
from halograph.tasks import partition as partition_stage
from halograph.tasks import profile as profile_stage
from halograph.tasks import reorder as reorder_stage
from halograph.tasks.cluster import Member
from halograph.tasks.ingest.guard import check_shrinkage
from halograph.tasks.model_card import without_labels
from halograph.tasks.profile import Measurements


@dataclass(frozen=True)
class Plan:
    """What the ranks need of the stages before them."""

    members: tuple[Member, ...]  # the workers that take part, in rank order
    partition: Stage
    cache: Stage

    def assignment_fields(self) -> dict[str, Any]:
        return {"partition": self.partition.folder, "cache": self.cache.folder}


def fit_to_cluster(run: Run, graph: StoredGraph, card: ModelCard, orderings: Stage) -> Plan:
    """The stages that depend on the workers, and so are gone through again when one is lost."""
    measured = profile(run, graph, orderings)
    mapping = map_nodes(run, graph, measured)
    parts = partition(run, graph, mapping, orderings, measured)
    return Plan(run.cluster.members, parts, cache(run, graph, card, parts, measured))


def compare_with_plan(run: Run, plan: Plan) -> None:
    """Record how far the plan's predictions were from what training measured."""
    predicted, measured = run.result["plan"]["predicted_hit_rate"], run.result["metrics"].get("cache_hit_rate")
    if predicted is not None and measured is not None:
        run.tracker.metrics({"plan/cache_hit_rate_error": predicted - measured})


def ingest(run: Run, *, to_score: bool = False) -> StoredGraph:
    data = run.job.data

    def work() -> Stage:
        try:
            return ingest_stage.ingest(data, run.store, run.cluster.pool)
        except InputError as error:
            if not to_score or without_labels(data) == data:
                raise
            stage = ingest_stage.ingest(without_labels(data), run.store, run.cluster.pool)
            run.warn(f"Scoring without labels, and so without metrics, because: {error}")
            return stage

    graph = StoredGraph.open(run.stage("ingest", work).folder)
    run.result["graph"] = graph_counts(graph)
    records.log_graph(run.tracker, graph, run.result["graph"], run.folder)
    presentation.show_data(run, graph)
    for warning in report_warnings(graph):
        run.warn(warning)
    last_good = run.workspace.last_good(run.job.name)
    if last_good.exists() and not to_score:
        check_shrinkage(graph, read_json(last_good), data)
    return graph


def reorder(run: Run, graph: StoredGraph) -> Stage:
    methods: tuple[str, ...] = (run.job.reorder,)
    if run.job.reorder == "auto":
        # The sampler numbers each mini-batch's nodes afresh, so its layers never feel the stored order.
        methods = reorder_stage.candidates(graph) if run.job.train.mode == "full" else ("none",)
    return run.stage("reorder", lambda: reorder_stage.reorder(graph, methods, run.store, run.cluster.pool))


def profile(run: Run, graph: StoredGraph, orderings: Stage) -> Measurements:
    measured = run.stage("profile", lambda: profile_stage.profile(run.job, graph, orderings, run.store, run.launcher))
    run.result["plan"] = {"ordering": measured.ordering, "layer_seconds_by_ordering": measured.layer_seconds}
    run.tracker.tags({"ordering": measured.ordering})
    records.log_json(run.tracker, run.folder / "profile.json", asdict(measured.cluster))
    return measured


def map_nodes(run: Run, graph: StoredGraph, measured: Measurements) -> Stage:
    speeds = profile_stage.relative_speeds(measured.cluster, run.cluster.members, graph)
    strategy = "proportional" if run.job.mapping.strategy == "auto" else run.job.mapping.strategy
    sampled = run.job.train.mode == "sampled"
    run.result["plan"]["strategy"] = strategy
    run.result["workers"] = [{"name": name, "speed": speed} for name, speed in speeds.items()]
    return run.stage(
        "map", lambda: map_stage.map_nodes(graph, speeds, strategy, run.store, run.cluster.pool, balance_seeds=sampled)
    )


def partition(run: Run, graph: StoredGraph, mapping: Stage, orderings: Stage, measured: Measurements) -> Stage:
    stage = run.stage(
        "partition",
        lambda: partition_stage.partition(graph, mapping, orderings, measured.ordering, run.store, run.cluster.pool),
    )
    quality = dict(PartitionedGraph.open(stage.folder).quality)
    for worker, part in zip(run.result["workers"], quality.pop("parts"), strict=True):
        worker |= part
    run.result["plan"] |= quality
    run.tracker.metrics({f"partition/{name}": value for name, value in quality.items()})
    return stage


def cache(run: Run, graph: StoredGraph, card: ModelCard, parts: Stage, measured: Measurements) -> Stage:
    width, pool = card.transform.width, run.cluster.pool
    stage = run.stage(
        "cache", lambda: cache_stage.plan_cache(run.job, graph, width, parts, measured.cluster, run.store, pool)
    )
    plan = CachePlan.open(stage.folder)
    for worker, rank in zip(run.result["workers"], plan.ranks, strict=False):
        worker["cached_rows"] = rank.rows
    run.result["plan"] |= {"cache_policy": plan.policy, "predicted_hit_rate": plan.predicted_hit_rate}
    if plan.predicted_hit_rate is not None:
        run.tracker.metrics({"predicted_cache_hit_rate": plan.predicted_hit_rate})
    records.log_json(run.tracker, run.folder / "plan.json", {**run.result["plan"], "workers": run.result["workers"]})
    return stage
