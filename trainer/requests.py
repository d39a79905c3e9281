"""What a group of ranks can be asked to do. Requests travel as JSON, so that `torchrun` can start the ranks too.

The driver makes requests without loading torch, so each imports its work only when a rank carries it out.
"""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from halograph.storage.assignment import Assignment
from halograph.trainer.cost.workload import Workload

if TYPE_CHECKING:
    from halograph.trainer.distributed.transport import Transport

Json = dict[str, Any]


class RankRequest(ABC):
    @abstractmethod
    def carry_out(self, transport: "Transport") -> Json:
        """This rank's answer. A collective."""

    def to_json(self) -> Json:
        return asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(**stored)


@dataclass(frozen=True)
class RunAssignment(RankRequest):
    """Rank 0 answers with the `Account`."""

    assignment: Assignment

    def carry_out(self, transport: "Transport") -> Json:
        from halograph.trainer.work import carry_out

        account = carry_out(self.assignment, transport)
        return vars(account) if transport.rank == 0 else {}

    def to_json(self) -> Json:
        return self.assignment.to_json()

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(Assignment.from_json(stored))


@dataclass(frozen=True)
class TrainTrial(RankRequest):
    """Train as the assignment says, and answer with validation metrics alone. No weights or scores are written."""

    assignment: Assignment

    def carry_out(self, transport: "Transport") -> Json:
        from halograph.trainer.trial import train_trial

        return train_trial(self.assignment, transport)

    def to_json(self) -> Json:
        return self.assignment.to_json()

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(Assignment.from_json(stored))


@dataclass(frozen=True)
class ProfileCluster(RankRequest):
    """Time the model on each worker, and each link."""

    workload: Workload
    machines: list[str]  # each rank's host
    links: bool = True  # false where an earlier measurement of them stands

    def carry_out(self, transport: "Transport") -> Json:
        from halograph.trainer.measure.compute_probe import Timer, measure_worker
        from halograph.trainer.measure.link_probe import measure_links

        speeds = measure_worker(Timer(self.workload, transport.device), transport, self.machines)
        return speeds | measure_links(transport) if self.links else speeds

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(Workload.from_json(stored["workload"]), stored["machines"], stored.get("links", True))


@dataclass(frozen=True)
class TimeOrderings(RankRequest):
    """Time one layer under each ordering of the nodes."""

    workload: Workload
    graph: str  # the ingest stage
    orders: dict[str, str]  # by method, a `.npy` file

    def carry_out(self, transport: "Transport") -> Json:
        from halograph.trainer.measure.compute_probe import Timer, measure_orderings

        orders = {method: np.load(path) for method, path in self.orders.items()}
        return measure_orderings(Timer(self.workload, transport.device), Path(self.graph), orders)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls(Workload.from_json(stored["workload"]), stored["graph"], stored["orders"])


@dataclass(frozen=True)
class SelfCheck(RankRequest):
    """Try one kernel and one collective."""

    def carry_out(self, transport: "Transport") -> Json:
        from halograph.trainer.measure.self_check import self_check

        return self_check(transport)


@dataclass(frozen=True)
class CallFunction(RankRequest):
    """Call `function(arguments, transport)`. A benchmark keeps one group of ranks for many runs this way."""

    function: str  # `module:name`
    arguments: Json

    def carry_out(self, transport: "Transport") -> Json:
        return dict(pkgutil.resolve_name(self.function)(self.arguments, transport))


@dataclass(frozen=True)
class Launch:
    """A request, and how its ranks are to run: the whole of the file that a rank is started with."""

    request: RankRequest
    timeout: float = 600.0  # seconds without progress on any rank
    code_paths: tuple[str, ...] = ()  # where a user's model may be imported from
    collectives: str | None = None  # `nccl` or `gloo`; None chooses by the rank's device

    def to_json(self) -> Json:
        return {**vars(self), "kind": type(self.request).__name__, "request": self.request.to_json()}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        kinds = {kind.__name__: kind for kind in RankRequest.__subclasses__()}
        request = kinds[stored["kind"]].from_json(stored["request"])
        return cls(request, stored["timeout"], tuple(stored["code_paths"]), stored["collectives"])
