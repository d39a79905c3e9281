"""Says in a run's result whose scores it published, where `predict.from: champion` leaves that open."""

from dataclasses import dataclass

from halograph.flows.run.result import ModelOutcome


@dataclass(frozen=True, kw_only=True)
class ModelAndScorer(ModelOutcome):
    """The model that a run made, and the version that its predictions are from."""

    scored_by: int

    def __str__(self) -> str:
        return f"{super().__str__()}; the predictions are from version {self.scored_by}"
