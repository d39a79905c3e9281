"""The rule by which the alias `champion` moves."""

from dataclasses import dataclass

from halograph.storage.assignment import Metrics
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


def decide(new: Metrics, score: Score | None, champion: Champion | None, tolerance: float) -> Verdict:
    """Compare a new model's validation metrics with the champion's, by `score`. Without any there is no score."""
    if champion is None:
        return Verdict(True, "there was no champion", None)
    against = champion.version
    if champion.error:
        return Verdict(False, f"the champion could not be rescored: {champion.error}", against)
    if score is None:
        return Verdict(False, "there are no validation nodes to compare on", against)
    ours, theirs = (score.text(metrics[score.name]) for metrics in (new, champion.val))
    reason = f"val_{score.name} {ours} against {theirs} for version {against} on the same nodes"
    reason += f", with tolerance {tolerance:g}" if tolerance else ""
    return Verdict(score.merit(new) >= score.merit(champion.val) - tolerance, reason, against)
