"""Where an epoch's time, bytes and memory went."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

Phase = Literal["sample", "fetch", "compute", "wait"]
PHASES: tuple[Phase, ...] = get_args(Phase)


def now(device: torch.device) -> float:
    """The clock, once the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: tensors on a GPU, the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Meter:
    """Splits time among phases, so that they add up to the whole. Time outside any phase is compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._current: Phase = "compute"
        self.restart()

    def restart(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._since = now(self._device)

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def seconds(self) -> dict[Phase, float]:
        self._switch(self._current)
        return dict(self._seconds)

    def _switch(self, phase: Phase) -> Phase:
        moment, left = now(self._device), self._current
        self._seconds[left] += moment - self._since
        self._current, self._since = phase, moment
        return left
