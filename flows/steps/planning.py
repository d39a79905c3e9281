"""The stages before training, each as one step of a run: do it as a Prefect task, and record what it found."""

import base64
from dataclasses import asdict, dataclass
from typing import Any

from halograph.flows.reports import presentation
from halograph.flows.reports.cache_rates import predicted_rates
from halograph.flows.reports.data_report import report_warnings
from halograph.flows.reports.plan_picture import plan_svg
from halograph.flows.reports.plan_report import outcome_markdown, plan_markdown
from halograph.flows.run.context import Run
from halograph.flows.run.results import graph_counts
from halograph.flows.tracking import records
from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.files import read_json
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.partition import PartitionedGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.routes import Routes
from halograph.storage.stages import Stage
from halograph.tasks import cache as cache_stage
from halograph.tasks import ingest as ingest_stage
from halograph.tasks import partition as partition_stage
from halograph.tasks import profile as profile_stage
from halograph.tasks import reorder as reorder_stage
from halograph.tasks.cache import Room
from halograph.tasks.cluster.connection import Member
from halograph.tasks.ingest.guard import check_shrinkage
from halograph.tasks.map.stage import Placement, check_fit, place
from halograph.tasks.profile import Measurements
from halograph.tasks.train.model_card import without_labels
from halograph.trainer.cost.resource_tree import Branch, resource_tree
from halograph.trainer.cost.workload import ELEMENT_BYTES, Workload


@dataclass(frozen=True)
class Plan:
    """What the ranks need of the stages before them."""

    names: tuple[str, ...]  # the workers that take part, in rank order
    present: tuple[Member, ...]  # with a declared profile, these may be others
    routes: Routes
    partition: Stage
    cache: Stage

    @property
    def members(self) -> tuple[Member, ...]:
        by_name = {member.name: member for member in self.present}
        if absent := [name for name in self.names if name not in by_name]:
            raise InputError(
                f"profile.workers declares {absent[0]}, but the workers here are {', '.join(by_name)}. "
                "Declare them by those names, or use this profile with `halograph plan` only."
            )
        return tuple(by_name[name] for name in self.names)

    def assignment_fields(self) -> dict[str, Any]:
        return {"partition": self.partition.folder, "cache": self.cache.folder, "routes": self.routes}


def fit_to_cluster(run: Run, graph: StoredGraph, card: ModelCard, orderings: Stage) -> Plan:
    """The stages that depend on the workers, and so are gone through again when one is lost."""
    workload = Workload.of(run.job, card.transform.width, len(card.classes))
    measured = profile(run, graph, workload, orderings)
    placement = map_nodes(run, graph, workload, measured.cluster)
    parts = partition(run, graph, placement.mapping, orderings, measured)
    cached = cache(run, graph, card, parts, measured.cluster.subset(placement.ranks))
    _publish(run)
    names = tuple(worker["name"] for worker in run.result["workers"])
    return Plan(names, run.cluster.members, placement.forecast.routes, parts, cached)


def compare_with_plan(run: Run, plan: Plan) -> None:
    """Record how far the plan's predictions were from what training measured."""
    planned, metrics = run.result["plan"], run.result["metrics"]
    predictions = {
        "epoch_seconds": planned["predicted_epoch_seconds"],
        "epoch_bytes": planned["predicted_epoch_bytes"],
        "cache_hit_rate": planned["predicted_hit_rate"],
    }
    pairs = {name: (value, metrics[name]) for name, value in predictions.items() if value and metrics.get(name)}
    # Predicted over measured, less 1; but for the hit rate, which is a share already, their difference.
    errors = {
        f"{name}_error": predicted - measured if name == "cache_hit_rate" else predicted / measured - 1
        for name, (predicted, measured) in pairs.items()
    }
    planned |= errors
    run.tracker.metrics({f"plan/{name}": error for name, error in errors.items()})
    run.artifacts.markdown("plan-outcome", outcome_markdown(pairs), "Predicted and measured")


def ingest(run: Run, *, to_score: ModelCard | None = None) -> StoredGraph:
    data = run.job.data

    def work() -> Stage:
        try:
            return ingest_stage.ingest(data, run.store, run.cluster.pool)
        except InputError as error:
            if not to_score or data.nodes is None:
                raise
            stage = ingest_stage.ingest(without_labels(data, to_score), run.store, run.cluster.pool)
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


def profile(run: Run, graph: StoredGraph, workload: Workload, orderings: Stage) -> Measurements:
    measured = run.stage(
        "profile", lambda: profile_stage.profile(run.job, workload, run.site, graph, orderings, run.store, run.launcher)
    )
    for name in run.site.memory if isinstance(run.site.memory, dict) else ():
        if name not in measured.cluster.names:  # no error, as that worker may only be down tonight
            run.warn(f"memory.{name} caps no worker. The workers are {', '.join(measured.cluster.names)}.")
    run.result["plan"] = {
        "profile": "declared" if run.site.profile else "measured",
        "ordering": measured.ordering,
        "layer_seconds_by_ordering": measured.layer_seconds,
    }
    run.tracker.tags({"ordering": measured.ordering})
    records.log_json(run.tracker, run.folder / "profile.json", asdict(measured.cluster))
    return measured


def map_nodes(run: Run, graph: StoredGraph, workload: Workload, cluster: ClusterProfile) -> Placement:
    job, declared = run.job, run.site.profile is not None
    keep_all = not (run.site.scheduler or declared)  # whoever asks for N local workers wants to see N at work

    def work() -> Placement:
        pool = run.cluster.pool
        placement = place(job, graph, workload, cluster, run.store, pool, keep_all=keep_all, measured=not declared)
        check_fit(job, placement, cluster)
        return placement

    placement = run.stage("map", work)
    forecast = placement.forecast
    run.result["workers"] = [
        {
            "name": cluster.workers[rank].name,
            "speed": placement.speeds[rank],
            "memory_bytes": cluster.workers[rank].memory_bytes,
            "predicted_memory_bytes": memory,
            "predicted_busy_seconds": busy,
        }
        for rank, memory, busy in zip(placement.ranks, forecast.memory_bytes, forecast.busy_seconds, strict=True)
    ]
    left_out = [name for rank, name in enumerate(cluster.names) if rank not in placement.ranks]
    run.result["plan"] |= {
        "strategy": placement.strategy,
        "left_out": left_out,
        "migration": forecast.routes.techniques(),
        "bottleneck": forecast.bottleneck,
        "predicted_epoch_seconds": forecast.epoch_seconds,
        "predicted_epoch_bytes": sum(map(sum, forecast.row_bytes + forecast.gradient_bytes)),
        "alternatives": {name: asdict(rival) for name, rival in forecast.rivals.items()},
        "tree": _tree(resource_tree(cluster, placement.speeds), cluster, placement),
    }
    if left_out:
        run.warn(
            f"The plan leaves out {', '.join(left_out)}, as an epoch is predicted to be faster without. "
            "To use every worker, set mapping.strategy to proportional."
        )
    records.log_json(run.tracker, run.folder / "routes.json", forecast.to_json())
    return placement


def partition(run: Run, graph: StoredGraph, mapping: Stage, orderings: Stage, measured: Measurements) -> Stage:
    stage = run.stage(
        "partition",
        lambda: partition_stage.partition(graph, mapping, orderings, measured.ordering, run.store, run.cluster.pool),
    )
    quality = dict(PartitionedGraph.open(stage.folder).quality)
    for worker, part in zip(run.result["workers"], quality.pop("parts"), strict=True):
        worker |= {**part, "share": part["nodes"] / graph.num_nodes}
    run.result["plan"] |= quality
    run.tracker.metrics({f"partition/{name}": value for name, value in quality.items()})
    return stage


def cache(run: Run, graph: StoredGraph, card: ModelCard, parts: Stage, cluster: ClusterProfile) -> Stage:
    width, workers = card.transform.width, run.result["workers"]
    rooms = [Room(w["memory_bytes"] - w["predicted_memory_bytes"], _host_bytes(run, w["name"])) for w in workers]
    stage = run.stage(
        "cache",
        lambda: cache_stage.plan_cache(run.job, graph, width, parts, cluster, rooms, run.store, run.cluster.pool),
    )
    plan, hidden = CachePlan.open(stage.folder), run.job.model.hidden * run.job.model.heads
    for worker, rank in zip(workers, plan.ranks, strict=False):
        worker |= {"cached_rows": rank.rows, "host_cached_rows": rank.rows - rank.device_rows}
        elements = rank.device_rows * width + rank.embedding_rows * hidden
        worker["predicted_memory_bytes"] += elements * ELEMENT_BYTES[run.job.train.precision]
    run.result["plan"] |= {
        "cache_policy": plan.policy,
        "predicted_hit_rate": plan.predicted_hit_rate,
        "cache_by_size": [asdict(size) for size in plan.by_size],
        "cached_embeddings": sum(rank.embedding_rows for rank in plan.ranks),
        "lossy_links": sum(sum(rank.rounded) for rank in plan.ranks) // 2,
    }
    run.tracker.metrics({f"predicted_{name}": rate for name, rate in predicted_rates(plan).items()})
    return stage


def _host_bytes(run: Run, name: str) -> int:
    """What a GPU worker has of its machine's memory, less half for the processes and the mapped graph."""
    members = run.cluster.members
    member = next((member for member in members if member.name == name), None)
    if member is None or member.worker.device == "cpu":
        return 0
    return member.memory_bytes // (2 * sum(other.worker.machine == member.worker.machine for other in members))


def _tree(branch: Branch, cluster: ClusterProfile, placement: Placement) -> dict[str, Any]:
    shares = dict(zip(placement.ranks, placement.mapping.manifest["shares"], strict=True))
    return {
        "name": None if branch.children else cluster.workers[branch.ranks[0]].name,
        "bytes_per_second": branch.bytes_per_second,
        "used": any(rank in shares for rank in branch.ranks),
        "share": sum(shares.get(rank, 0.0) for rank in branch.ranks),
        "children": [_tree(child, cluster, placement) for child in branch.children],
    }


def _publish(run: Run) -> None:
    plan, text, picture = run.result["plan"], plan_markdown(run.result), plan_svg(run.result)
    records.log_json(run.tracker, run.folder / "plan.json", {**plan, "workers": run.result["workers"]})
    for name, content in (("plan.md", text), ("plan.svg", picture)):
        (run.folder / name).write_text(content, encoding="utf-8")
        run.tracker.artifact(run.folder / name)
    # Prefect stores no files, so the picture travels inside the text.
    inline = base64.b64encode(picture.encode()).decode()
    run.artifacts.markdown(
        "plan", f"{text}\n\n![The plan](data:image/svg+xml;base64,{inline})\n", "Shares, routes and memory"
    )
    rivals = {name.replace(" ", "_"): rival["epoch_seconds"] for name, rival in plan["alternatives"].items()}
    run.tracker.metrics({"predicted_epoch_seconds": plan["predicted_epoch_seconds"]})
    run.tracker.metrics({f"plan/{name}_epoch_seconds": seconds for name, seconds in rivals.items()})
