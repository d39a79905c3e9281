"""What is known of the workers: what each says it is, and what was measured."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from halograph.storage.stages import read_manifest


@dataclass(frozen=True)
class Worker:
    name: str
    machine: str  # host name
    processor: str
    device: str  # `cpu`, or `cuda:N`
    threads: int
    versions: dict[str, str]


@dataclass(frozen=True)
class WorkerProfile:
    """One hidden layer, forward and backward, takes `node_seconds * nodes + edge_seconds * edges + fixed_seconds`."""

    name: str
    node_seconds: float
    edge_seconds: float
    fixed_seconds: float
    memory_bytes: int  # of its device, divided among the workers that share it
    check_seconds: float  # time of the quick check, by which a later run tells whether this profile still stands

    def layer_seconds(self, nodes: float, edges: float) -> float:
        return self.node_seconds * nodes + self.edge_seconds * edges + self.fixed_seconds


@dataclass(frozen=True)
class Link:
    """A message between two ranks takes `latency_seconds + bytes / bytes_per_second`, either way."""

    first: int
    second: int
    latency_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class ClusterProfile:
    workers: tuple[WorkerProfile, ...]  # in rank order
    links: tuple[Link, ...]

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        workers = tuple(WorkerProfile(**worker) for worker in manifest["workers"])
        return cls(workers, tuple(Link(**link) for link in manifest["links"]))
