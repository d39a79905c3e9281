"""Where an epoch's time went."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from halograph.trainer.device import Mark, mark

Phase = Literal["sample", "fetch", "compute", "wait"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Meter:
    """Splits time among phases, so that they add up to the whole. Time outside any phase is compute.

    It is the device's time. A GPU spends time in a phase while it runs what was queued in it, NCCL's work included, or
    while it stands idle because the host is in it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restart()

    def restart(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._starts: deque[tuple[Phase, Mark]] = deque([("compute", mark(self._device, timed=True))])

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self._starts[-1][0]
        self._start(phase)
        try:
            yield
        finally:
            self._start(outer)

    def seconds(self) -> dict[Phase, float]:
        """Waits for the device."""
        self._start(self._starts[-1][0])
        self._starts[-1][1].synchronize()
        self._book()
        return dict(self._seconds)

    def _start(self, phase: Phase) -> None:
        self._starts.append((phase, mark(self._device, timed=True)))
        self._book()

    def _book(self) -> None:
        """Adds up the phases that the device has finished."""
        while len(self._starts) > 1 and self._starts[1][1].query():
            phase, start = self._starts.popleft()
            self._seconds[phase] += start.elapsed_time(self._starts[0][1]) / 1000
