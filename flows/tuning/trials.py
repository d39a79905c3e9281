"""Keeps the workers busy with trials until the budget is spent."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import replace

from halograph.flows.run.context import Run
from halograph.flows.tuning.attempt import Attempt, Ready
from halograph.flows.tuning.budget import Budget
from halograph.flows.tuning.preparation import Preparation
from halograph.flows.tuning.search import Pruning, next_settings
from halograph.flows.tuning.space import Settings, Space
from halograph.flows.tuning.study import Study, Trial
from halograph.flows.tuning.usual_space import MOST_COST
from halograph.storage.errors import InputError
from halograph.storage.settings.declared import MOST_WORKERS
from halograph.storage.settings.job import Job
from halograph.tasks.cluster.connection import Member
from halograph.tasks.cluster.scheduler import RanksLost

POLL_SECONDS = 0.5
HOPELESS = 5  # failed trials, with none that finished: the fault then lies in no setting


class Trials:
    """Only the calling thread touches the study, the plans and the run's own records."""

    def __init__(
        self, run: Run, space: Space, study: Study, preparation: Preparation, ended: Callable[[Trial], None]
    ) -> None:
        """`ended` is told of each trial that ends or is stopped, once the study has it."""
        self._run, self._space, self._study, self._preparation, self._ended = run, space, study, preparation, ended
        self._running: dict[Future[None], Attempt] = {}
        self._restarts: Counter[int] = Counter()  # by trial
        self._stopping = threading.Event()
        self._exhausted = False

    def spend(self, budget: Budget) -> None:
        """No rank is left when this returns or raises, and the study has every trial that had ended."""
        with ThreadPoolExecutor(MOST_WORKERS, thread_name_prefix="trial") as threads:
            try:
                self._start_all(budget, threads)
                while self._running:
                    budget.check()
                    self._run.monitor.progress(budget.spent(len(self._study.ended())), self._note())
                    done = wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done
                    for future in done:
                        self._restart_if_lost(self._running[future])
                        self._collect(future)
                    if done:
                        self._start_all(budget, threads)
            finally:
                self._stopping.set()
                for future in list(self._running):
                    wait([future])
                    attempt = self._running[future]
                    if isinstance(attempt.failure, RanksLost):  # the signal that stops us may have reached its worker
                        attempt.trial = replace(attempt.trial, state="unfinished", error=None)
                    self._collect(future)

    def _start_all(self, budget: Budget, threads: ThreadPoolExecutor) -> None:
        """In the order of their numbers, for as long as the next one's workers are free."""
        while (free := self._free()) and (trial := self._next(budget)):
            job = self._space.job_with(trial.settings)
            able = self._preparation.able_alone(job)
            alone_on = next((member for member in able if member in free), None)
            if alone_on is None and self._running:
                return
            attempt = self._attempt(trial, job, alone_on)
            self._running[threads.submit(copy_context().run, attempt.carry_out, self._stopping)] = attempt

    def _free(self) -> list[Member]:
        """A trial that needs the cluster has all of it, even workers that its plan leaves out."""
        attempts = self._running.values()
        if any(attempt.has_cluster for attempt in attempts):
            return []
        busy = {member.address for attempt in attempts for member in attempt.members}
        return [member for member in self._run.cluster.members if member.address not in busy]

    def _next(self, budget: Budget) -> Trial | None:
        study, running = self._study, {attempt.trial.number for attempt in self._running.values()}
        hopeless = not study.ranking() and len(study.ended()) >= HOPELESS
        if hopeless or not budget.allows(len(study.ended()) + len(running) + 1):
            return None
        for trial in study.trials:
            if trial.state == "unfinished" and trial.number not in running:
                return trial
        settings = None if self._exhausted else next_settings(self._space, study.trials, self._is_affordable)
        if settings is None:
            if not self._exhausted:
                self._run.monitor.tell("There are no other settings left to try.")
            self._exhausted = True
            return None
        study.record(Trial(len(study.trials) + 1, settings))
        return study.trials[-1]

    def _is_affordable(self, settings: Settings) -> bool:
        """Values from the job's `tune.space` may cost what they will."""
        space, cost = self._space, self._preparation.workers.cost
        asked_for = space.completed({key: settings[key] for key in space.job.tune.values_by_key()})
        try:
            return cost(space.job_with(settings)) <= MOST_COST * cost(space.job_with(asked_for))
        except InputError:  # values that do not go together
            return False

    def _attempt(self, trial: Trial, job: Job, alone_on: Member | None) -> Attempt:
        folder = self._run.scratch(f"trial-{trial.number}")
        try:
            assignment, members, plan = self._preparation.assign(job, alone_on, folder)
        except InputError as refusal:
            return Attempt(self._run, trial, refusal)
        assignment = replace(assignment, checkpoints=self._study.checkpoints(trial))
        pruning = Pruning(self._study.trials, job.train.epochs) if trial.number > 1 else None
        ordering = plan.summary.ordering if plan.summary.layer_seconds_by_ordering else None
        ready = Ready(job, assignment, members, self._preparation.code_paths(job), pruning, alone_on is None)
        return Attempt(self._run, replace(trial, ordering=ordering), ready)

    def _restart_if_lost(self, attempt: Attempt) -> None:
        """A trial whose own rank died has failed. One that lost a worker or the scheduler goes on with the rest."""
        if not isinstance(attempt.failure, RanksLost):
            return
        cluster, trial = self._run.cluster, attempt.trial
        connection = cluster.scheduler
        cluster.survey()
        cluster.check()
        gone = {member.address for member in attempt.members} - {member.address for member in cluster.members}
        if (gone or connection.failure) and self._restarts[trial.number] < self._run.job.train.restarts:
            self._restarts[trial.number] += 1
            self._run.monitor.warn(f"{attempt.failure}\nTrial {trial.number} goes on with the workers that remain.")
            attempt.trial = replace(trial, state="unfinished", error=None)

    def _collect(self, future: Future[None]) -> None:
        attempt = self._running[future]
        self._study.record(attempt.trial)
        del self._running[future]
        for warning in attempt.warnings:
            self._run.monitor.warn(warning)
        self._ended(attempt.trial)
        future.result()  # raises what is no trial's fault, such as a full disk

    def _note(self) -> str:
        trials = (attempt.trial for attempt in self._running.values())
        return ", ".join(f"trial {trial.number} at epoch {len(trial.curve)}" for trial in trials)
