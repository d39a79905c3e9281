"""The guard against drift: today's features before any rank starts, and today's scores before they are published."""

from dataclasses import asdict, dataclass
from pathlib import Path

from halograph.flows.run.context import Run
from halograph.flows.run.result import ModelOutcome
from halograph.flows.steps.champion import download_champion
from halograph.flows.steps.model import Adopted
from halograph.flows.tracking import records
from halograph.flows.tracking.packages import Registered
from halograph.storage.assignment import Assignment
from halograph.storage.data_profile import Columns, DataProfile
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.tasks.drift.compare import Change, changes
from halograph.tasks.drift.measure import measure_features, measure_scores
from halograph.trainer.objectives import example_unit

SCORES = "scores"  # as `drift.ignore` names them
_NAMED = 3  # columns in a message


@dataclass(frozen=True)
class Reference:
    """The model whose training data today's is held against."""

    model: ModelOutcome
    profile: DataProfile


@dataclass(frozen=True)
class DriftGuard:
    reference: Reference | None  # None where there is nothing to compare with, or the guard is off
    features: Columns  # today's


def guard_training(run: Run, graph: StoredGraph, card: ModelCard) -> DriftGuard:
    """Check today's features, as the model of this `card` is to take them, against the champion's."""
    reference = None
    if run.job.drift.action != "off":
        stored, unfetched = download_champion(run, run.scratch("reference"))
        if stored:
            reference = _champions_reference(run, stored, graph)
        elif unfetched:
            _unguarded(run, f"the champion cannot be used: {unfetched.error}")
    return _checked(run, DriftGuard(reference, measure_features(graph, run.cluster.pool, card.inputs)))


def guard_scoring(run: Run, graph: StoredGraph, model: Adopted) -> DriftGuard:
    """Check today's features against those of the model that is to score them."""
    reference = None if run.job.drift.action == "off" else _reference(run, model.version, model.folder)
    features = measure_features(graph, run.cluster.pool, model.card.inputs) if reference else {}
    return _checked(run, DriftGuard(reference, features))


def store_profile(run: Run, guard: DriftGuard, trained: Assignment) -> None:
    """With the new model, for later runs to compare with."""
    DataProfile(guard.features, measure_scores(trained, run.cluster.pool)).save(trained.model)


def check_scores(run: Run, guard: DriftGuard, scored: Assignment, version: int | None) -> None:
    """`version` is of the model that scored, or None for a new one."""
    if guard.reference is None or run.job.drift.ignores(SCORES):
        return
    then = guard.reference.profile.scores
    if version != guard.reference.model.version:  # two good models may agree on the answers, and not on how sure
        then = {name: parts for name, parts in then.items() if name == "prediction"}
    if then:  # a link's score has no scale that two models share
        _act(run, guard.reference, SCORES, changes(then, measure_scores(scored, run.cluster.pool)))


def _champions_reference(run: Run, champion: Registered, graph: StoredGraph) -> Reference | None:
    """A task with other examples stores its graph in another way, and its predictions mean something else."""
    model = ModelOutcome(champion.name, int(champion.version))
    try:
        card, asked = ModelCard.open(champion.folder), run.job.target and run.job.target.type
        if example_unit(card.target.task) != graph.unit:
            _unguarded(run, f"{model} was trained for {card.target.task}")
        elif card.types and asked and card.types.target != asked:
            _unguarded(run, f"{model} was trained for the type {card.types.target!r}")
        else:
            return _reference(run, model, champion.folder)
    except (InputError, KeyError, TypeError, ValueError) as error:  # the last three: a card that is not one
        _unguarded(run, f"the champion cannot be used: {str(error).rstrip('.')}")
    return None


def _reference(run: Run, model: ModelOutcome, folder: Path) -> Reference | None:
    if profile := DataProfile.open(folder):
        return Reference(model, profile)
    _unguarded(run, f"{model} is from a release that stored no profile of its data")
    return None


def _unguarded(run: Run, reason: str) -> None:
    """Only a job that asks to be stopped relies on the guard."""
    if run.job.drift.action == "stop":
        run.monitor.warn(f"This run goes without the check for drift, as {reason}.")


def _checked(run: Run, guard: DriftGuard) -> DriftGuard:
    if guard.reference and guard.features:
        watched = {
            name: parts for name, parts in guard.reference.profile.features.items() if not run.job.drift.ignores(name)
        }
        _act(run, guard.reference, "features", changes(watched, guard.features))
    return guard


def _act(run: Run, reference: Reference, what: str, found: dict[str, Change]) -> None:
    settings = run.job.drift
    ranked = sorted(found.items(), key=lambda item: -item[1].drift)
    drifted = [(name, change) for name, change in ranked if change.drift > settings.limit]
    largest = ranked[0][1].drift if ranked else 0.0
    run.tracker.metrics({f"drift/{what}": largest, f"drift/{what}_over_limit": len(drifted)})
    figures = {"against": str(reference.model), "columns": {name: asdict(change) for name, change in ranked}}
    records.log_json(run.tracker, run.folder / f"drift-{what}.json", figures)
    if not drifted:
        return
    sentences = [
        f"The {what} have drifted since {reference.model} was trained, beyond drift.limit ({settings.limit:g})."
    ]
    for name, change in drifted[:_NAMED]:
        column = f"{name!r}, {change.part}," if change.part else repr(name)
        sentences.append(f"{column} had {change.then}, and now has {change.now}: drift {change.drift:.2f}.")
    if more := len(drifted[_NAMED:]):
        sentences.append(f"MLflow has {more:,} more in drift-{what}.json.")
    ignoring = f"add {SCORES if what == SCORES else 'the column'} to drift.ignore"
    if settings.action == "stop":
        raise InputError(
            f"{' '.join(sentences)} Nothing is published or promoted, and the earlier scores stay. If the change is "
            f"meant, run once with --set drift.action=warn, and a new champion's data becomes the standard. "
            f"Or {ignoring}."
        )
    run.monitor.warn(f"{' '.join(sentences)} To stop such a run, set drift.action to stop. If it is meant, {ignoring}.")
