"""How rows and gradients travel in training. Every choice here changes speed only."""

from dataclasses import dataclass
from typing import Any, Self

GroupLink = tuple[int, int]  # from one group of ranks to another; the same group twice means the links inside it
EVERY_DEGREE = 2**62


@dataclass(frozen=True)
class LayerRoutes:
    """By default a row goes straight from its owner to each rank that needs it."""

    relay: frozenset[GroupLink] = frozenset()  # a row crosses once, and spreads inside the far group
    sums: frozenset[GroupLink] = frozenset()  # partial sums replace rows wherever that takes fewer
    overlap: bool = False  # local edges are aggregated while the rows travel
    # Sampled mode: over these links, from the owner's group to the group that needs it, a node's output of this layer
    # crosses, and its gradient comes back. The owner computes it once for all. Always empty for the last layer.
    at_owner: frozenset[GroupLink] = frozenset()


@dataclass(frozen=True)
class Routes:
    groups: tuple[int, ...]  # [ranks]: the group of well-linked workers that each is in, numbered from 0
    layers: tuple[LayerRoutes, ...]
    # Remote nodes with fewer in-edges than this have their first layer computed by the receiver as well.
    recompute: frozenset[tuple[GroupLink, int]] = frozenset()
    # Here the first layer's projected rows cross in every step, where otherwise the receiver holds the features.
    project: frozenset[GroupLink] = frozenset()
    # [ranks]: gradients are summed inside these groups first. None leaves it to the library's all-reduce.
    reduction: tuple[int, ...] | None = None

    @classmethod
    def direct(cls, ranks: int, layers: int) -> Self:
        return cls(tuple(range(ranks)), (LayerRoutes(),) * layers)

    def techniques(self) -> list[str]:
        used = {
            "recomputation": self.recompute,
            "relays": any(layer.relay for layer in self.layers),
            "partial sums": any(layer.sums for layer in self.layers),
            "projection at the owner": self.project,
            "overlap": any(layer.overlap for layer in self.layers),
            "nodes computed at their owners": any(layer.at_owner for layer in self.layers),
            "grouped gradient sums": self.reduction,
        }
        return [name for name, chosen in used.items() if chosen]

    def to_json(self) -> dict[str, Any]:
        layers = [
            {"relay": sorted(x.relay), "sums": sorted(x.sums), "overlap": x.overlap, "at_owner": sorted(x.at_owner)}
            for x in self.layers
        ]
        return {**vars(self), "layers": layers, "recompute": sorted(self.recompute), "project": sorted(self.project)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        def links(pairs: list[list[int]]) -> frozenset[GroupLink]:
            return frozenset((first, second) for first, second in pairs)

        return cls(
            tuple(stored["groups"]),
            tuple(
                LayerRoutes(links(x["relay"]), links(x["sums"]), x["overlap"], links(x.get("at_owner", [])))
                for x in stored["layers"]
            ),
            frozenset(((first, second), limit) for (first, second), limit in stored["recompute"]),
            links(stored["project"]),
            stored["reduction"] and tuple(stored["reduction"]),
        )
