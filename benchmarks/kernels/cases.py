"""What is measured. This imports no library under test, so the process that directs a run stays small."""

from dataclasses import dataclass
from pathlib import Path

# The targets are for graphs of at least this size, at this width.
LARGE_EDGES = 1_000_000
TARGET_WIDTH = 64
LAYERS = ("sum", "gcn", "sage-max", "gat", "gatv2", "transformer")
STUDIES = {
    "layers": "Whole layers on a prepared graph, forward and backward",
    "plain": "The plain call conv(x, edge_index), forward and backward",
    "epochs": "Whole epochs of a two-layer model",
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


def configurations(layer, compiled):
    """(library, configuration) pairs. A peer's time is that of its fastest."""
    ours = [("halograph", "graph")]
    sparse = [("dgl", "int32"), ("dgl", "int32, no libxsmm"), ("dgl", "int64")]
    if layer == "sum":
        return [*ours, *sparse, ("torch", "cached transpose"), ("torch", "reduce")]
    if layer == "gcn":
        return [*ours, *sparse, ("pyg", "csr"), ("pyg", "csr, cached transpose")]
    if layer == "sage-max":
        return [*ours, *sparse, ("pyg", "csr")]
    return [*ours, ("dgl", "int32"), ("pyg", "sorted edges"), *([("pyg", "compiled")] if compiled else [])]


def contenders_of(study, layer, compiled):
    if study == "layers":
        return configurations(layer, compiled)
    if study == "epochs" and layer != "sum":
        return configurations(layer, compiled=False)
    if study == "plain" and layer != "sum":
        return [("halograph", "plain"), ("pyg", "plain")]
    if study == "orderings" or (study == "floor" and layer != "gcn"):  # GCN's operator is the sum
        return [("halograph", "graph")]
    return []


def measure_here(case, limits):
    from benchmarks.kernels.measure import measure

    return measure(case, limits)
