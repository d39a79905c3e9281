"""What a model keeps of a typed graph: how each table is coded, its message types, and how it looks back in time."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.schema import Schema
from halograph.storage.transform import FeatureTransform

AGE_WIDTH = 16  # the inputs that an age is coded as


@dataclass(frozen=True)
class Timing:
    """An example with a time is scored from a sample of its past, so how that is drawn belongs to the model."""

    fanouts: tuple[int, ...]  # of each message type, from the example outwards
    neighbours: str  # `latest` or `uniform`
    batch_size: int  # the most examples that are scored at once
    span: float  # what ages are divided by
    are_dates: bool
    edge_ages: bool  # whether edges have times of their own, and so carry their ages among their features
    given_times: bool = False  # whether target.path said when the examples are, and not their own rows


@dataclass(frozen=True)
class ModelTypes:
    nodes: dict[str, FeatureTransform]  # for each node type, in the graph's order. It may have no columns
    edges: dict[str, FeatureTransform]  # for each edge type whose features the messages carry
    messages: tuple[str, ...]  # in the order of the layers' weights
    target: str
    timing: Timing | None = None

    def message_numbers(self, schema: Schema) -> NDArray[np.int16]:
        """The model's number for each of `schema`'s message types. All that it has not seen share the next one."""
        known = {name: number for number, name in enumerate(self.messages)}
        return np.array([known.get(each.name, len(known)) for each in schema.messages], np.int16)

    def to_json(self) -> dict[str, Any]:
        """Lists of pairs, as their order matters."""
        nodes, edges = ([[name, x.to_json()] for name, x in by_name.items()] for by_name in (self.nodes, self.edges))
        timing = self.timing and asdict(self.timing)
        return {"nodes": nodes, "edges": edges, "messages": self.messages, "target": self.target, "timing": timing}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        nodes, edges = ({name: FeatureTransform.from_json(x) for name, x in stored[key]} for key in ("nodes", "edges"))
        timing = stored["timing"] and Timing(**{**stored["timing"], "fanouts": tuple(stored["timing"]["fanouts"])})
        return cls(nodes, edges, tuple(stored["messages"]), stored["target"], timing)
