"""What planning decided and predicts, as reports and the result show it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from halograph.storage.cache_plan import SizeForecast
from halograph.storage.routes import Routes
from halograph.tasks.map.forecast import Rival
from halograph.trainer.full.routing import links_at_owner


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    name: str
    speed: float  # on this job, the fastest worker's being 1
    memory_bytes: int
    predicted_memory_bytes: int  # its cache included
    predicted_busy_seconds: float
    nodes: int
    edges: int
    halo_rows: int
    share: float  # of all nodes
    cached_rows: int | None  # None in full mode
    host_cached_rows: int | None


@dataclass(frozen=True, kw_only=True)
class TreeBranch:
    """A worker, or a group of workers that are linked alike or run alike."""

    name: str | None  # of a worker
    bytes_per_second: float | None
    used: bool
    share: float
    children: list["TreeBranch"]


@dataclass(frozen=True)
class PairSteps:
    """An epoch on links or edges."""

    unit: str
    count: int
    examples: int  # in each step, as are the others
    negatives: int
    masked: bool


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """The fields are the keys of the result's `plan`, and `workers` its list of that name."""

    workers: list[WorkerPlan]
    profile: str  # `measured`, `declared`, or for a lone CPU worker `assumed`
    ordering: str
    layer_seconds_by_ordering: dict[str, float]
    strategy: str
    left_out: list[str]
    migration: list[str]
    bottleneck: str
    predicted_epoch_seconds: float
    predicted_epoch_bytes: int
    alternatives: dict[str, Rival]
    tree: TreeBranch
    edge_cut: float
    halo_rows: int
    imbalance: float
    cache_policy: str
    predicted_hit_rate: float | None
    cache_by_size: list[SizeForecast]
    cached_embeddings: int
    lossy_links: int
    steps: PairSteps | None = None
    vector_bytes: int | None = None  # of all learned vectors, with their optimiser's state
    at_owner: list[float] = field(default_factory=list)  # by layer: the share of the links that its outputs cross
    compact_share: float | None = None  # the features' bytes, as a share of their dense form's
    mapped: list[str] = field(default_factory=list)  # the workers whose features are in a file

    def to_json(self) -> dict[str, Any]:
        workers = [{key: value for key, value in vars(each).items() if value is not None} for each in self.workers]
        absent = [
            key for key in ("steps", "vector_bytes", "at_owner", "compact_share", "mapped") if not getattr(self, key)
        ]
        return {key: value for key, value in asdict(self).items() if key not in absent} | {"workers": workers}


def shares_at_owner(routes: Routes) -> list[float]:
    """`PlanSummary.at_owner`, which is empty where each rank computes all that it needs."""
    links, ranks = links_at_owner(routes), len(routes.groups)
    return (links.sum(axis=(1, 2)) / (ranks * (ranks - 1))).tolist() if links.any() else []
