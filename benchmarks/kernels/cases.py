"""What is measured. This imports no library under test, so the process that directs a run stays small."""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

# The targets are for graphs of at least this size, at this width.
LARGE_EDGES = 200_000
TARGET_WIDTH = 64
LAYERS = ("sum", "gcn", "sage-max", "gat", "gatv2", "transformer")
STUDIES = {
    "layers": "Whole layers on a prepared graph, forward and backward",
    "plain": "The plain call conv(x, edge_index), forward and backward",
    "epochs": "Whole epochs of a two-layer model",
    "accelerate": "Whole epochs of a PyG model on an edge_index, with accelerate and without",
    "orderings": "Our layers under each ordering of the nodes",
    "floor": "Our operators against the memory-bandwidth floor",
}


@dataclass(frozen=True)
class Case:
    study: str
    layer: str
    width: int
    library: str
    config: str
    edges_file: Path
    nodes: int
    table_shape: tuple[int, int] | None = None  # features and classes, for epochs


@dataclass(frozen=True)
class Limits:
    threads: int
    seconds: float  # how long to keep repeating
    memory_gb: float
    # A peer's configuration that is this slow is given up, as another is far ahead.
    first_step_seconds: float = inf
    step_seconds: float = inf

    def behind(self, run):
        """The limits once a peer has made `run`. The added half second is for whatever a first step caches."""
        first = min(self.first_step_seconds, 2 * run["first_seconds"] + 0.5)
        return replace(self, first_step_seconds=first, step_seconds=min(self.step_seconds, 2 * run["seconds"]))


def configurations(layer, compiled):
    """(library, configuration) pairs. A peer's time is that of its fastest. The likely winners come first."""
    ours = [("halograph", "graph")]
    sparse = [("dgl", "int32"), ("dgl", "int32, no libxsmm"), ("dgl", "int64")]
    if layer == "sum":
        return [*ours, *sparse, ("torch", "cached transpose"), ("torch", "reduce")]
    if layer == "gcn":
        return [*ours, *sparse, ("pyg", "csr"), ("pyg", "csr, cached transpose")]
    if layer == "sage-max":
        return [*ours, ("pyg", "csr"), *sparse]
    return [*ours, *([("pyg", "compiled")] if compiled else []), ("dgl", "int32"), ("pyg", "sorted edges")]


def contenders_of(study, layer, compiled):
    if study == "layers":
        return configurations(layer, compiled)
    if study == "epochs" and layer != "sum":
        return configurations(layer, compiled=False)
    if study == "plain" and layer != "sum":
        return [("halograph", "plain"), ("pyg", "plain")]
    if study == "accelerate" and layer != "sum":
        return [("halograph", "accelerated"), ("pyg", "plain")]
    if study == "orderings" or (study == "floor" and layer != "gcn"):  # GCN's operator is the sum
        return [("halograph", "graph")]
    return []


def measure_here(case, limits, pipe):
    from benchmarks.kernels.measure import measure

    pipe.send(measure(case, limits))
