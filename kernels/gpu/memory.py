"""The aggregations, and the switch that keeps a graph's GPU memory small. `trainer.cost.gpu_edges` has the bytes."""

from halograph.kernels.csr import Csr

SUMS = ("gcn", "lightgcn", "sum", "mean")
EXTREMES = ("min", "max")
AGGREGATIONS = (*SUMS, *EXTREMES, "gat", "gatv2", "transformer")

_LEAN = "gpu lean"


def keep_lean(csr: Csr) -> None:
    """From now on the pattern gets only the kernels that keep no copy of it: no tiles, and no cuSPARSE."""
    csr.cache.get(_LEAN, lambda: True)


def is_lean(csr: Csr) -> bool:
    return _LEAN in csr.cache


def check_aggregation(aggregation: str) -> None:
    if aggregation not in AGGREGATIONS:
        raise ValueError(f"unknown aggregation {aggregation!r}: choose one of {', '.join(AGGREGATIONS)}")
