"""The steps that depend on the workers, and the plan that they make together."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from halograph.flows.reports import presentation
from halograph.flows.run.context import Run
from halograph.flows.run.plan_summary import PairSteps, PlanSummary, TreeBranch, WorkerPlan, shares_at_owner
from halograph.flows.run.result import GraphCounts
from halograph.flows.steps.cache import cache
from halograph.flows.steps.map import map_nodes
from halograph.flows.steps.partition import partition
from halograph.flows.steps.profile import profile
from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.partition import PartitionedGraph
from halograph.storage.profile import ClusterProfile
from halograph.storage.routes import Routes
from halograph.storage.stages import Stage
from halograph.tasks.cluster.connection import Member
from halograph.tasks.map.stage import Placement
from halograph.tasks.profile import Measurements
from halograph.tasks.workload import node_counts, workload_of
from halograph.trainer.cost.memory import VECTOR_COPIES
from halograph.trainer.cost.resource_tree import Branch, resource_tree


@dataclass(frozen=True)
class Plan:
    summary: PlanSummary
    present: tuple[Member, ...]  # with a declared profile, these may not be the summary's workers
    routes: Routes
    partition: Path
    cache: Path
    measured: Measurements

    @property
    def members(self) -> tuple[Member, ...]:
        """The workers that take part, in rank order."""
        names, by_name = [w.name for w in self.summary.workers], {member.name: member for member in self.present}
        if absent := [name for name in names if name not in by_name]:
            raise InputError(
                f"profile.workers declares {absent[0]}, but the workers here are {', '.join(by_name)}. "
                "Declare them by those names, or use this profile with `halograph plan` only."
            )
        return tuple(by_name[name] for name in names)

    def assignment(self, run: Run, graph: StoredGraph, model: Path) -> Assignment:
        """To score every node with the model in that folder."""
        return Assignment(
            graph=graph.folder,
            partition=self.partition,
            model=model,
            scores=run.scratch("scores"),
            backend=run.job.train.backend,
            embeddings=run.job.predict.embeddings,
            top_k=run.job.predict.top_k,
            search=run.job.predict.search,
            cache=self.cache,
            routes=self.routes,
            memory_bytes=tuple(worker.memory_bytes for worker in self.summary.workers),
        )


def fit_to_cluster(
    run: Run, graph: StoredGraph, card: ModelCard, orderings: Stage, measured: Measurements | None = None
) -> Plan:
    """`measured` takes the place of the profile."""
    workload = workload_of(run.job, card, graph)
    measured = measured or profile(run, graph, workload, orderings)
    exact = measured.speeds is not None and measured.speeds.are_corrected
    placement = map_nodes(run, graph, workload, measured.cluster, exact=exact)
    parts = partition(run, graph, placement.mapping, orderings, measured.ordering)
    cached = cache(run, graph, parts, measured.cluster, placement)
    summary = _summary(run, graph, measured, placement, PartitionedGraph.open(parts.folder), cached)
    presentation.show_plan(run, GraphCounts.of(graph), summary)
    return Plan(summary, run.cluster.members, placement.forecast.routes, parts.folder, cached.folder, measured)


def _summary(
    run: Run,
    graph: StoredGraph,
    measured: Measurements,
    placement: Placement,
    parts: PartitionedGraph,
    cached: CachePlan,
) -> PlanSummary:
    cluster, forecast, workload = measured.cluster, placement.forecast, placement.workload

    def worker(index: int, rank: int) -> WorkerPlan:
        counts, held = parts.quality["parts"][index], cached.ranks[index] if cached.ranks else None
        elements = held.device_elements(max(workload.stored_widths), workload.model.width) if held else 0
        return WorkerPlan(
            name=cluster.workers[rank].name,
            speed=placement.speeds[rank],
            memory_bytes=cluster.workers[rank].memory_bytes,
            predicted_memory_bytes=forecast.memory_bytes[index] + elements * workload.element_bytes,
            predicted_busy_seconds=forecast.busy_seconds[index],
            **counts,
            share=counts["nodes"] / parts.num_nodes,
            cached_rows=held.rows if held else None,
            host_cached_rows=held.rows - held.device_rows if held else None,
        )

    workers, pairs = {rank: worker(index, rank) for index, rank in enumerate(placement.ranks)}, workload.pairs
    with_vectors = sum(compress(node_counts(graph), workload.vector_types))
    return PlanSummary(
        workers=list(workers.values()),
        profile=measured.source,
        ordering=measured.ordering,
        layer_seconds_by_ordering=measured.layer_seconds,
        strategy=placement.strategy,
        left_out=placement.left_out(cluster),
        migration=forecast.routes.techniques(),
        bottleneck=forecast.bottleneck,
        predicted_epoch_seconds=forecast.epoch_seconds,
        predicted_epoch_bytes=sum(map(sum, forecast.row_bytes + forecast.gradient_bytes)),
        alternatives=forecast.rivals,
        tree=_tree(resource_tree(cluster, placement.speeds), cluster, {r: w.share for r, w in workers.items()}),
        edge_cut=parts.quality["edge_cut"],
        halo_rows=parts.quality["halo_rows"],
        imbalance=parts.quality["imbalance"],
        cache_policy=cached.policy,
        predicted_hit_rate=cached.predicted_hit_rate,
        cache_by_size=list(cached.by_size),
        cached_embeddings=sum(rank.embedding_rows for rank in cached.ranks),
        lossy_links=sum(sum(rank.rounded) for rank in cached.ranks) // 2,
        steps=PairSteps(graph.unit, pairs.steps, pairs.examples, pairs.draws, pairs.hides) if pairs else None,
        vector_bytes=with_vectors * VECTOR_COPIES * workload.vector_bytes or None,
        at_owner=shares_at_owner(forecast.routes),
        compact_share=workload.compact_share(node_counts(graph)),
        mapped=[each.name for index, each in enumerate(workers.values()) if cached.maps(index)],
    )


def _tree(branch: Branch, cluster: ClusterProfile, shares: dict[int, float]) -> TreeBranch:
    """`shares` are of the nodes that each rank got, which only approach those that the mapping aimed at."""
    return TreeBranch(
        name=None if branch.children else cluster.workers[branch.ranks[0]].name,
        bytes_per_second=branch.bytes_per_second,
        used=any(rank in shares for rank in branch.ranks),
        share=sum(shares.get(rank, 0.0) for rank in branch.ranks),
        children=[_tree(child, cluster, shares) for child in branch.children],
    )
