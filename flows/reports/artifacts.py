"""What a run shows in the Prefect UI beside its tasks."""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from uuid import UUID

from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

PROGRESS_SECONDS = 2.0


class Artifacts:
    """Posts from a thread of its own, and lets a post fail: the ranks must be polled whatever Prefect is doing."""

    def __init__(self, job_name: str) -> None:
        self._prefix = re.sub(r"[^a-z0-9]+", "-", job_name.lower()).strip("-") or "job"  # all that a key may hold
        self._poster = ThreadPoolExecutor(1, thread_name_prefix="artifacts")
        self._flow_context = copy_context()
        self._bar: UUID | None = None
        self._moving: Future[None] | None = None
        self._moved_at = 0.0

    def markdown(self, kind: str, text: str, description: str | None = None) -> None:
        """The run's page shows about 30 characters of `description`."""
        key = f"{self._prefix}-{kind}"
        self._poster.submit(self._flow_context.run, create_markdown_artifact, text, key, description)

    def link(self, kind: str, url: str, text: str) -> None:
        self._poster.submit(self._flow_context.run, create_link_artifact, url, text, f"{self._prefix}-{kind}", text)

    def progress(self, share: float, note: str | None) -> None:
        idle = self._moving is None or self._moving.done()
        if share >= 1 or (idle and time.monotonic() - self._moved_at >= PROGRESS_SECONDS):
            self._moved_at = time.monotonic()
            self._moving = self._poster.submit(self._flow_context.run, self._move_bar, 100 * share, note)

    def close(self) -> None:
        self._poster.shutdown()

    def _move_bar(self, percent: float, note: str | None) -> None:
        with suppress(Exception):
            if self._bar is None:
                self._bar = create_progress_artifact(percent, f"{self._prefix}-progress", note)  # type: ignore[assignment]
            else:
                update_progress_artifact(self._bar, percent, note)
