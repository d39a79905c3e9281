"""How a rank tells its supervisor what it is doing: one JSON object a line."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

HEARTBEAT_SECONDS = 1.0


class Events:
    """Sends events, and counts the progress that heartbeats report. With no sink, events go nowhere."""

    def __init__(self, sink: TextIO | None = None) -> None:
        self._sink = sink
        self._lock = threading.Lock()
        self._progress = 0
        self._waiting = False
        self._owes_first_progress = False
        # The host does not wait for NCCL. It goes on, and comes to a halt later, wherever it next needs the device.
        self.device_is_waiting: Callable[[], bool] = lambda: False

    def send(self, kind: str, **details: Any) -> None:
        if self._sink is not None:
            with self._lock:
                print(json.dumps({"kind": kind, **details}), file=self._sink, flush=True)

    def advance(self) -> None:
        self._progress += 1
        if self._owes_first_progress:  # the job's timeout holds from then, and a rank may freeze before its next beat
            self._owes_first_progress = False
            self._beat()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark time spent waiting for peers: when all ranks stand still, the one not waiting is the cause."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False
            self.advance()

    def is_waiting(self) -> bool:
        return self._waiting or self.device_is_waiting()

    def start_heartbeat(self) -> None:
        def keep_beating() -> None:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self._beat()

        self._owes_first_progress = True
        self._beat()
        threading.Thread(target=keep_beating, name="heartbeat", daemon=True).start()

    def _beat(self) -> None:
        self.send("beat", progress=self._progress, waiting=self.is_waiting())
