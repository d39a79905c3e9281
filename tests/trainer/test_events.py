"""What a rank's supervisor hears of its progress."""

import io
import json
import threading
from unittest.mock import Mock

from halograph.trainer import events
from halograph.trainer.events import Events


def progress_told(sink):
    return [json.loads(line)["progress"] for line in sink.getvalue().splitlines()]


def test_the_first_progress_is_told_at_once_and_only_where_there_is_a_heartbeat(monkeypatch):
    monkeypatch.setattr(events, "threading", Mock(Lock=threading.Lock))  # no thread, and so no timed beats
    sinks = io.StringIO(), io.StringIO()
    supervised, alone = map(Events, sinks)
    supervised.start_heartbeat()
    for each in (supervised, alone) * 2:
        each.advance()
    assert list(map(progress_told, sinks)) == [[0, 1], []]
