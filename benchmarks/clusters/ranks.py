"""What the benchmark's ranks do. One group serves every run, since starting one takes longer than most of them."""

from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.clusters.orders import obey
from halograph.kernels.cpu import buffers
from halograph.storage.assignment import Assignment
from halograph.storage.graph import VAL
from halograph.trainer.cost.workload import Workload
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.loop import train_epoch
from halograph.trainer.measure.compute_probe import Timer, measure_worker
from halograph.trainer.measure.link_probe import measure_links
from halograph.trainer.optimiser import Optimiser
from halograph.trainer.work import prepare

WARM_EPOCHS = 2


class Training:
    """The trainer's own epochs, without the validation between them, which `epoch_seconds` leaves out too."""

    def __init__(self, assignment: Assignment, transport: Transport) -> None:
        assert assignment.train is not None
        self._part = Part(assignment, transport)
        model, self._mode = prepare(assignment, assignment.train, self._part)
        self._optimiser = Optimiser(model, self._part, assignment.train)
        self._done = count()

    def epochs(self, number: int) -> list[dict[str, Any]]:
        self._part.transport.barrier()
        return [train_epoch(self._part, self._mode, self._optimiser, next(self._done)) for _ in range(number)]

    def score(self) -> None:
        self._mode.finish()
        deque(self._mode.embed(self._part.owned_in(VAL)), maxlen=0)
        deque(self._mode.embed_all()[0], maxlen=0)


def peak_tensor_bytes(assignment: Assignment, transport: Transport) -> int:
    """The most that torch's allocator had handed out at once, from loading the features to the final scores."""

    def work() -> None:
        training = Training(assignment, transport)
        training.epochs(WARM_EPOCHS)
        training.score()

    return peak_during(work)


def peak_during(work: Callable[[], object]) -> int:
    """Of the bytes in tensors."""
    # The kernels' pool of large results is turned off, as the profiler would not see what comes from it.
    with patch.object(buffers, "LARGEST_BYTES", 0), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(np.cumsum([size for _, size in changes]).max())


def probes(transport: Transport) -> dict[str, Callable[..., Any]]:
    """The orders that measure a cluster."""

    def speeds(workload: dict[str, Any], labels: list[str]) -> dict[str, Any]:
        timer = Timer(Workload.from_json(workload), transport.device)
        return measure_worker(timer, transport, labels)

    return {"speeds": speeds, "network": lambda: measure_links(transport), "ready": transport.barrier}


def serve(request: dict[str, Any], transport: Transport) -> dict[str, Any]:
    running: list[Training] = []

    @cache
    def among(ranks: tuple[int, ...]) -> Transport | None:
        group = dist.new_group(list(ranks))
        return Transport(transport.device, transport.events, group) if transport.rank in ranks else None

    def start(assignment: dict[str, Any], ranks: list[int]) -> Any:
        running.clear()
        if team := among(tuple(ranks)):
            running.append(Training(Assignment.from_json(assignment), team))
            return running[0].epochs(WARM_EPOCHS)[-1]["loss"]

    def memory(assignment: dict[str, Any], ranks: list[int]) -> int | None:
        running.clear()
        team = among(tuple(ranks))
        return team and peak_tensor_bytes(Assignment.from_json(assignment), team)

    def epochs(number: int) -> list[dict[str, Any]] | None:
        return running[0].epochs(number) if running else None

    actions = {"start": start, "epochs": epochs, "memory": memory, **probes(transport)}
    obey(Path(request["orders"]), transport.rank, actions, transport.events.advance)
    return {}
