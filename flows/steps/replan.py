"""Follows the first epochs, and has the run planned again if they show that the profile misread a worker."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from halograph.flows.run.context import Run
from halograph.flows.steps.plan import Plan
from halograph.storage.checkpoints import epochs_in
from halograph.storage.errors import InputError
from halograph.tasks.cluster.launcher import Event
from halograph.tasks.profile import Measurements, store_correction, undo_correction
from halograph.tasks.replan import Epoch, Misreading, are_enough, with_slowness

T = TypeVar("T")

PLANNING_STAGES = ("map", "partition", "cache")
LEAST_PLANNING_SECONDS = 5.0  # stages that were reused say nothing of what making them takes
MARGIN = 2.0  # the expected saving over the cost, as both are rough


class FarOff(Exception):
    """Ends the ranks, so that training can go on under a better plan."""

    def __init__(self, corrected: Measurements) -> None:
        self.corrected = corrected


class PlanCheck:
    """It corrects the stored profile at most once a run. Where starting again would not pay, the next run gains."""

    def __init__(self, run: Run) -> None:
        self._run, self._has_corrected = run, False
        self._plan: Plan | None = None  # while its epochs are being watched
        self._epochs: list[Epoch] = []
        self._first_epoch, self._started_at = 0, 0.0

    def replanning(self, fit: Callable[[Measurements | None], Plan], train: Callable[[Plan], T]) -> T:
        """`fit` plans from these measurements, or else from the profile. `train` must pass its events to `on_event`."""
        first = fit(None)
        try:
            return train(self._watched(first))
        except FarOff as far_off:
            corrected = far_off.corrected
        try:
            second = fit(corrected)
        except InputError as refusal:  # other shares may not fit in memory, and that must fail no run
            self._run.monitor.warn(f"The first plan stays, as the corrected speeds allow no other. {refusal}")
            undo_correction(first.measured, self._run.store)
            second = fit(first.measured)
        return train(second)

    def _watched(self, plan: Plan) -> Plan:
        job, site = self._run.job, self._run.site
        # Local workers are alike, whatever they measure.
        goes_by_speeds = site.scheduler and job.mapping.strategy in ("auto", "proportional")
        can_be_off = goes_by_speeds and plan.measured.speeds is not None and len(plan.summary.workers) > 1
        self._plan = plan if can_be_off and not self._has_corrected else None
        self._epochs, self._first_epoch = [], 0
        return plan

    def on_event(self, event: Event) -> None:
        if event["kind"] == "resume":  # the ranks tell the earlier epochs again, which had another plan
            self._first_epoch = epochs_in(Path(event["checkpoint"]))
        if event["kind"] == "epoch" and event["epoch"] == self._first_epoch:
            self._started_at = time.monotonic() - event["seconds"]
        if self._plan and event["kind"] == "epoch" and event["epoch"] > self._first_epoch:
            self._epochs.append(event)
            if are_enough(self._epochs):
                plan, self._plan = self._plan, None
                self._check(plan)

    def _check(self, plan: Plan) -> None:
        run, predicted = self._run, {worker.name: worker.predicted_busy_seconds for worker in plan.summary.workers}
        misreading = Misreading.found_in(self._epochs, predicted)
        if misreading is None:
            return
        self._has_corrected = True
        corrected = store_correction(
            plan.measured, with_slowness(plan.measured.cluster, misreading.slowness), run.store
        )
        if self._epochs_left() * misreading.gain_seconds < MARGIN * self._seconds_to_start_again():
            run.monitor.tell(f"{misreading}. The next run will plan for that.")
            return
        run.monitor.tell(f"{misreading}, so the run is planned again.")
        run.tracker.metrics({"plan/made_again": 1})
        raise FarOff(corrected)

    def _epochs_left(self) -> int:
        train = self._run.job.train
        left = train.epochs - self._epochs[-1]["epoch"] - 1
        return left if train.patience is None else min(left, 2 * train.patience)

    def _seconds_to_start_again(self) -> float:
        """At worst no checkpoint has been written, and all that the ranks have done is lost."""
        planning = sum(self._run.monitor.stages[name].seconds for name in PLANNING_STAGES)
        return max(planning, LEAST_PLANNING_SECONDS) + time.monotonic() - self._started_at
