"""What is behind one score, ranked, in the user's terms. Effects have the score's unit."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

LABELS = "(known labels)"


@dataclass(frozen=True)
class Cause:
    """One of the node's own features, a neighbour with all its features, or the labels around the node."""

    kind: Literal["feature", "neighbour", "labels"]
    id: Any  # of the node itself, or of the neighbour; None for labels
    hops: int | None
    column: str  # for a neighbour, the one that does most in the direction of its effect
    value: Any  # of that column. For labels: the class's share, or the mean, among the direct neighbours that have one
    effect: float
    type: str | None = None  # of that node, in a typed graph

    @property
    def node(self) -> str:
        return _named(self.type, self.id)


@dataclass(frozen=True)
class ColumnEffect:
    column: str
    effect: float  # summed over all neighbours


@dataclass(frozen=True)
class Totals:
    """With the reference score, these add up to the score."""

    features: float
    neighbours: float
    labels: float | None  # None for a model without label inputs
    unexplained: float


@dataclass(frozen=True)
class Explanation:
    id: Any
    prediction: Any
    explained_class: Any  # None where the prediction is a number
    score: float  # that class's probability, or that number
    reference_score: float  # the score if this node and all around it were average
    causes: list[Cause]  # all kinds in one ranking, by the size of the effect, as are the next three
    features: list[Cause]
    neighbours: list[Cause]
    neighbour_features: list[ColumnEffect]
    totals: Totals
    neighbourhood: int  # how many other nodes were looked at
    labelled_neighbours: int | None  # how many direct neighbours have a label that the model is given
    sampled: bool  # whether those are only some of the nodes that reach this one
    type: str | None = None
    time: str | float | None = None  # what the node is seen as of, where examples have times

    @property
    def node(self) -> str:
        return _named(self.type, self.id)

    @property
    def subject(self) -> str:
        return "prediction" if self.explained_class is None else f"probability of {self.explained_class}"

    def to_json(self) -> dict[str, Any]:
        """`type` and `time` are there only where they apply."""

        def entries(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            kept = [(key, value) for key, value in fields if value is not None or key not in ("type", "time")]
            return {"class" if key == "explained_class" else key: value for key, value in kept}

        return asdict(self, dict_factory=entries)


def _named(kind: str | None, node_id: Any) -> str:
    return str(node_id) if kind is None else f"{kind} {node_id}"
