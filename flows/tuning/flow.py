"""The flow: ingest -> baselines -> plan once -> trials -> JOB.tuned.yaml."""

from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from halograph.flows.run.context import Run
from halograph.flows.run.prefect_flow import run_steps_as_flow
from halograph.flows.run.request import Caller, Request
from halograph.flows.run.result import GraphCounts, Outcome, Result
from halograph.flows.steps.baselines import baselines
from halograph.flows.steps.ingest import ingest
from halograph.flows.steps.model import draft_model, settle
from halograph.flows.tracking import records
from halograph.flows.tuning import report
from halograph.flows.tuning.budget import Budget, OutOfTime
from halograph.flows.tuning.preparation import Preparation
from halograph.flows.tuning.report import Findings
from halograph.flows.tuning.space import Space
from halograph.flows.tuning.study import Study, Trial, open_study
from halograph.flows.tuning.trial_card import trial_card
from halograph.flows.tuning.trials import Trials
from halograph.flows.tuning.tuned_file import TunedFile
from halograph.flows.tuning.usual_space import Traits
from halograph.storage.errors import InputError, RunError
from halograph.storage.graph import StoredGraph
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.quoting import for_markdown
from halograph.storage.settings.job import Job
from halograph.storage.stages import fingerprint
from halograph.tasks.train import model_card
from halograph.tasks.train.stage import training_identity
from halograph.trainer.objectives import objective_of, objective_type
from halograph.trainer.objectives.base import labels_key

VERSION = 1  # of the search; part of a study's name


def tune(request: Request, budget: Budget, tuned: TunedFile, caller: Caller) -> tuple[Result, Findings]:
    """As one Prefect flow run. A Prefect server must be there: see `launch.serving`."""
    search = _Search(budget, tuned)
    result = run_steps_as_flow("tune", search.steps, request, caller, trials=budget.trials, minutes=budget.minutes)
    return result, search.findings


class _Search:
    findings: Findings  # once the trials can start

    def __init__(self, budget: Budget, tuned: TunedFile) -> None:
        self._budget, self._tuned = budget, tuned
        self._outcome: Outcome | None = None

    def steps(self, run: Run, **_: Any) -> Outcome:
        """Search for the settings with the best validation score, and write them beside the job file."""
        try:
            with suppress(OutOfTime), self._budget.enforced():
                self._search(run)
        except BaseException:
            if self._outcome and self.findings.study.ranking():
                self._write_best()
                run.monitor.tell(f"The best settings so far are in {self._tuned.path}. The same command goes on.")
            raise
        if self._outcome is None or not self.findings.study.ranking():
            raise self._why_nothing()
        self._write_best()
        _show(run, self.findings)
        return self._outcome

    def _search(self, run: Run) -> None:
        graph = ingest(run)
        run, chosen = settle(run, graph)
        check_validation(run.job, graph)
        draft = draft_model(run, graph, to_train=True)
        traits, held = Traits.of(graph, draft.card), _held(self._tuned.given, chosen)
        space = Space.of(run.job, traits, held=held, check=partial(trial_card, draft.card, graph))
        identity = [VERSION, training_identity(run.job, graph, draft.card, draft.warm_start), space.dimensions]
        name = fingerprint(identity + [run.job.predict.top_k] * (graph.unit == LINKS))  # the K of the scores
        run.tracker.tags({"study": name})
        if warning := self._tuned.warning():
            run.monitor.warn(warning)
        trees = {name: metrics.val for name, metrics in baselines(run, graph, draft.card.target).items()}
        with (
            open_study(run.workspace, name, run.monitor.warn) as study,
            closing(Preparation(run, graph, draft)) as preparation,
        ):
            objective, earlier = objective_of(draft.card.target), len(study.ended())
            self.findings = Findings(study, earlier, objective, trees, chosen, self._tuned.path)
            self._outcome = Outcome(GraphCounts.of(graph), preparation.own_plan.summary, chosen=chosen)
            run.monitor.tell(_opening(study, self._budget, len(preparation.able_alone(run.job))))
            run.tracker.check()  # waits for MLflow to open the run that the trials' runs are nested in
            Trials(run, space, study, preparation, lambda trial: self._tell_of(run, trial)).spend(self._budget)

    def _tell_of(self, run: Run, trial: Trial) -> None:
        findings = self.findings
        if trial.state == "finished" and trial == findings.best:
            self._write_best()  # at once, as this process may be killed
        run.monitor.tell(report.trial_line(findings, trial))
        if findings.study.ranking():
            best = {f"search/best_val_{findings.score.name}": findings.best.val[findings.score.name]}
            run.tracker.metrics(best, step=len(findings.study.ended()))

    def _write_best(self) -> None:
        findings, best = self.findings, self.findings.best
        # Another order of the nodes would sum in another order, and so end at a slightly different score.
        settings = findings.chosen | best.settings | ({"reorder": best.ordering} if best.ordering else {})
        self._tuned.write(settings, f"From `halograph tune`: trial {best.number}, {findings.text(best.val)}.")

    def _why_nothing(self) -> RunError:
        if self._budget.seconds_left() > 0:
            first = self.findings.study.trials[0]
            return RunError(f"Every trial failed. The first, with the job's own settings: {first.error}")
        return RunError(
            f"No trial finished within {replace(self._budget, trials=None)}, so there are no settings to write. Give "
            "more --minutes. The stages that were made, and the trials' checkpoints, are kept."
        )


def check_validation(job: Job, graph: StoredGraph) -> None:
    model_card.check_trainable(job, graph)
    if reason := objective_type(job.task, graph.label_kind).why_validation_cannot_tell(graph):
        key = labels_key(job)
        advice = f"If a hash draws the split, {key}.stratify: true brings small classes into it."
        if graph.unit != NODES:
            advice = f"Mark some training rows `val`, or set {key}.split to null for a split that has some."
        raise InputError(
            f"Settings are chosen by their validation scores, but {reason}. Check {key}.split and {key}.split_shares. "
            + advice
        )


def _held(given: Collection[str], chosen: Collection[str]) -> set[str]:
    """What `--set` gives is not searched, unless that was `auto`."""
    return set(given) - set(chosen)


def _opening(study: Study, budget: Budget, able_alone: int) -> str:
    how = f"{able_alone} at a time" if able_alone else "one at a time on the whole cluster"
    if not study.trials:
        return f"Starting a search of up to {budget}, {how}."
    ended = len(study.ended())
    earlier = f"{ended} trial{' has' if ended == 1 else 's have'} ended already"
    if not budget.allows(ended + 1):
        return f"Resuming an earlier search, in which {earlier}. For more, raise --trials."
    return f"Resuming an earlier search, in which {earlier}. It continues up to {budget}, {how}."


def _show(run: Run, findings: Findings) -> None:
    if findings.study.trials[0].state == "unfinished":
        run.monitor.warn("The trial of the job's own settings has not finished, and may yet prove the best.")
    tracker, best = run.tracker, findings.best
    tracker.metrics({f"val_{name}": value for name, value in best.val.items()})
    for name, metrics in findings.baselines.items():
        tracker.metrics({f"baseline/{name}/val_{key}": value for key, value in metrics.items()})
    tracker.tags({"best_trial": best.number, **{f"best.{key}": value for key, value in best.settings.items()}})
    records.log_json(tracker, run.folder / "trials.json", findings.to_json())
    records.describe(tracker, for_markdown(f"The best is trial {best.number}: {findings.text(best.val)}."))
    run.artifacts.progress(1, f"{len(findings.study.ended())} trials")
    run.artifacts.markdown("trials", report.as_markdown(findings), findings.text(best.val))
