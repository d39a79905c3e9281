"""What is known of the workers: what each says it is, and what was measured or declared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.settings.fields import setting
from halograph.storage.stages import read_manifest


@dataclass(frozen=True)
class Worker:
    name: str
    machine: str  # host name
    processor: str
    device: str  # `cpu`, or `cuda:N`
    threads: int
    versions: dict[str, str]
    gpu: str | None = None  # its UUID


@dataclass(frozen=True)
class WorkerProfile:
    """Speeds on the job's own model, in the units of `trainer.workload`."""

    name: str
    dense_speed: float  # floating-point operations a second
    sparse_speed: float  # channels moved along an edge, a second
    sample_speed: float  # edges sampled a second
    fixed_seconds: float  # of one layer, forward and backward, however small its graph
    memory_bytes: int  # of its device, divided among the workers that share it; a GPU's free memory, less headroom
    upload_speed: float = setting(0.0, doc="Bytes a second of host rows gathered onto a GPU; 0 on a CPU.", added=True)
    plain_seconds: float = setting(0.0, doc="As `fixed_seconds`, of a narrow GCN layer; 0 if not timed.", added=True)

    @property
    def is_gpu(self) -> bool:
        return self.upload_speed > 0


@dataclass(frozen=True)
class Link:
    """A message between two ranks takes `latency_seconds + bytes / bytes_per_second`, either way."""

    first: int
    second: int
    latency_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class SharedLink:
    """A network card or an uplink: all traffic between two sets of ranks shares this rate, in each direction."""

    first: tuple[int, ...]
    second: tuple[int, ...]
    bytes_per_second: float


@dataclass(frozen=True)
class ClusterProfile:
    workers: tuple[WorkerProfile, ...]  # in rank order
    links: tuple[Link, ...]  # one for each pair
    shared: tuple[SharedLink, ...] = ()
    host_links: tuple[Link, ...] = setting((), doc="Between the hosts' memories, where `links` are NCCL's.", added=True)
    host_shared: tuple[SharedLink, ...] = setting((), doc="Likewise for `shared`.", added=True)

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls.from_json(read_manifest(folder))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def network(prefix: str) -> tuple[tuple[Link, ...], tuple[SharedLink, ...]]:
            links, shared = (stored.get(prefix + name, ()) for name in ("links", "shared"))
            return (
                tuple(Link(**link) for link in links),
                tuple(SharedLink(tuple(s["first"]), tuple(s["second"]), s["bytes_per_second"]) for s in shared),
            )

        return cls(tuple(WorkerProfile(**worker) for worker in stored["workers"]), *network(""), *network("host_"))

    def through_hosts(self) -> "ClusterProfile":
        """The same workers, with the links that rows in host memory take."""
        return ClusterProfile(self.workers, self.host_links, self.host_shared) if self.host_links else self

    @property
    def names(self) -> list[str]:
        return [worker.name for worker in self.workers]

    @cached_property
    def latency(self) -> NDArray[np.float64]:
        """Seconds, [ranks, ranks]."""
        return self._by_pair([link.latency_seconds for link in self.links])

    @cached_property
    def byte_seconds(self) -> NDArray[np.float64]:
        return self._by_pair([1 / link.bytes_per_second for link in self.links])

    def subset(self, ranks: Sequence[int]) -> "ClusterProfile":
        """The cluster of these ranks alone, numbered anew."""
        new = {rank: index for index, rank in enumerate(ranks)}

        def kept(side: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new[rank] for rank in side if rank in new)

        links = [x for x in self.links if x.first in new and x.second in new]
        shared = (SharedLink(kept(x.first), kept(x.second), x.bytes_per_second) for x in self.shared)
        chosen = ClusterProfile(
            tuple(self.workers[rank] for rank in ranks),
            tuple(Link(new[x.first], new[x.second], x.latency_seconds, x.bytes_per_second) for x in links),
            tuple(x for x in shared if x.first and x.second),
        )
        if not self.host_links:
            return chosen
        hosts = self.through_hosts().subset(ranks)
        return replace(chosen, host_links=hosts.links, host_shared=hosts.shared)

    def _by_pair(self, values: list[float]) -> NDArray[np.float64]:
        table = np.zeros((len(self.workers),) * 2)
        table[[link.first for link in self.links], [link.second for link in self.links]] = values
        return table + table.T
