"""What all trials share, and the little that each needs of its own."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from halograph.flows.run.context import Run
from halograph.flows.steps.model import Draft
from halograph.flows.steps.plan import Plan, fit_to_cluster
from halograph.flows.steps.reorder import reorder
from halograph.flows.tuning.workers import Workers
from halograph.storage.assignment import Assignment
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.job import MODEL_TYPES, Job
from halograph.storage.stages import StageStore
from halograph.tasks.cluster.connection import Member
from halograph.tasks.train import model_card
from halograph.trainer.model.label_inputs import store_known_labels


class Preparation:
    """If the job fits one worker, the graph is stored once as a single part, and that serves every trial that fits."""

    def __init__(self, run: Run, graph: StoredGraph, draft: Draft) -> None:
        self.workers = Workers(run, graph, draft.card)
        self._run, self._graph, self._draft = run, graph, draft
        self._orderings = reorder(run, graph)
        self._leases = ExitStack()  # on the stages of the last trial that took the whole cluster
        able = self.workers.able_alone(run.job)
        self.side_by_side = bool(able)
        self.own_plan = self._fit(self.workers.only(able[0]) if able else run, draft.card)

    def close(self) -> None:
        self._leases.close()

    def able_alone(self, job: Job) -> list[Member]:
        """Empty for a trial that needs the whole cluster."""
        return self.workers.able_alone(job) if self.side_by_side else []

    def code_paths(self, job: Job) -> tuple[str, ...]:
        return () if job.model.type in MODEL_TYPES else (str(self._run.job_folder),)

    def assign(self, job: Job, alone_on: Member | None, folder: Path) -> tuple[Assignment, tuple[Member, ...], Plan]:
        """With its model's card in `folder`. Raises `InputError` for settings that `halograph run` would refuse."""
        run, graph, warm = replace(self._run, job=job), self._graph, self._draft.warm_start
        model_card.check_trainable(job, graph)
        card = model_card.draft_card(job, graph, run.cluster.pool, ModelCard.open(warm) if warm else None)
        members: tuple[Member, ...]
        if alone_on:
            plan, members = self.own_plan, (alone_on,)
            memory = (self.workers.memory_of(alone_on),)
            assignment = replace(plan.assignment(run, graph, folder), cache=None, routes=None, memory_bytes=memory)
        else:
            self._leases.close()
            store = self._leases.enter_context(StageStore(run.workspace.root, run.monitor.warn))
            plan = self._fit(replace(run, store=store), card)
            assignment, members = plan.assignment(run, graph, folder), plan.members
        card.save(folder)
        store_known_labels(folder, graph)
        return replace(assignment, train=job.train, warm_start=warm), members, plan

    def _fit(self, run: Run, card: ModelCard) -> Plan:
        return run.with_restarts(lambda: fit_to_cluster(run, self._graph, card, self._orderings))
