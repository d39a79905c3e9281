"""The rule by which the alias `champion` moves."""

from dataclasses import dataclass
from pathlib import Path

from halograph.storage.assignment import Metrics
from halograph.storage.checksums import Damaged
from halograph.storage.model import verify_package
from halograph.storage.pairs import NODES, Unit
from halograph.storage.settings.registry import RegistrySettings
from halograph.trainer.objectives.base import Score


@dataclass(frozen=True)
class Champion:
    """How the champion fares on a new model's validation examples."""

    version: str | None  # None if MLflow could not say
    val: Metrics
    error: str | None = None  # why it could not be scored


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    against: str | None  # the champion's version when the verdict was reached


def decide(
    new: Metrics,
    score: Score | str,
    champion: Champion | None,
    settings: RegistrySettings,
    weakness: str | None = None,
    unit: Unit = NODES,
) -> Verdict:
    """Compare a new model's validation metrics with the champion's. `score` is what to go by, or why none can tell."""
    if weakness and settings.weak_model == "withhold":
        return Verdict(
            False, f"{weakness}, and registry.weak_model is withhold", champion.version if champion else None
        )
    if champion is None:
        return Verdict(True, "there was no champion", None)
    against, tolerance = champion.version, settings.tolerance
    if champion.error:
        # Without a version the fault may be MLflow's, and the champion sound.
        replace = settings.unscorable_champion == "replace" and against is not None
        return Verdict(replace, f"the champion could not be rescored: {champion.error}", against)
    if isinstance(score, str):
        return Verdict(False, score, against)
    ours, theirs = (score.text(metrics[score.name]) for metrics in (new, champion.val))
    reason = f"val_{score.name} {ours} against {theirs} for version {against} on the same {unit}"
    reason += f", with tolerance {tolerance:g}" if tolerance else ""
    return Verdict(score.merit(new) >= score.merit(champion.val) - tolerance, reason, against)


def unless_damaged(verdict: Verdict, package: Path) -> Verdict:
    """The verdict as it is to be carried out. After an outage of MLflow, the model may have lain on disk for days."""
    try:
        verify_package(package)
    except Damaged as damage:
        return Verdict(False, str(damage), verdict.against)
    return verdict
