"""Which workers could run a trial alone, and at what cost. It takes arithmetic only, and nothing is timed."""

from dataclasses import dataclass, replace

from halograph.flows.run.context import Run
from halograph.flows.tuning.trial_card import trial_card
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.declared import DeclaredProfile
from halograph.storage.settings.job import Job
from halograph.tasks.cluster.connection import Member
from halograph.tasks.feasibility import device_memory
from halograph.tasks.map.alone import estimate_alone
from halograph.tasks.map.stage import Problem
from halograph.tasks.workload import workload_of
from halograph.trainer.cost.costs import Estimate
from halograph.trainer.objectives import objective_of

GPU_SHARE = 0.8  # of a GPU's whole memory; its context and the allocator's gaps take the rest


@dataclass(frozen=True)
class Workers:
    run: Run
    graph: StoredGraph
    card: ModelCard  # of the job's own model

    def memory_of(self, member: Member) -> int:
        site = self.run.site
        limits = [device_memory(site, [member])[member.name]]
        limits += [int(GPU_SHARE * member.gpu_bytes)] if member.gpu_bytes else []
        declared = site.profile.cluster().workers if site.profile else ()
        return min(limits + [worker.memory_bytes for worker in declared if worker.name == member.name])

    def able_alone(self, job: Job) -> list[Member]:
        """Those whose device holds all that the job needs."""
        kinds = {member.name: (self.memory_of(member), bool(member.gpu_bytes)) for member in self.run.cluster.members}
        estimates = {kind: self._estimate(job, _declared("any", *kind)) for kind in set(kinds.values())}
        fitting = {kind for kind, x in estimates.items() if not (x.overflow or x.maps or x.spilled_bytes.any())}
        return [member for member in self.run.cluster.members if kinds[member.name] in fitting]

    def cost(self, job: Job) -> float:
        """Seconds for all epochs on a typical core. Only its ratio to another job's means anything."""
        return job.train.epochs * self._estimate(job, DeclaredProfile(workers={"any": {}})).seconds

    def only(self, member: Member) -> Run:
        """The run, planning for that worker alone. There is nothing to share out, so its speed is not measured."""
        profile = _declared(member.name, self.memory_of(member), bool(member.gpu_bytes))
        return replace(self.run, site=replace(self.run.site, profile=profile, memory=None))

    def _estimate(self, job: Job, worker: DeclaredProfile) -> Estimate:
        objective = objective_of(self.card.target)
        workload = workload_of(job, trial_card(self.card, self.graph, job), self.graph)
        batches = (job.fanouts, job.train.batch_size, 0) if job.mode == "sampled" else None
        problem = Problem(self.graph, type(objective), workload, worker.cluster(), batches, ())
        return self.run.cluster.pool.submit(estimate_alone, problem).result()


def _declared(name: str, memory_bytes: int, is_gpu: bool) -> DeclaredProfile:
    return DeclaredProfile(workers={name: {"memory": f"{memory_bytes}B", "gpu": is_gpu}})
