"""Orders from a benchmark to its long-lived ranks, as numbered files. They cross no shaped link."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from halograph.storage.files import read_json, write_json

POLL_SECONDS = 0.02


class Orders:
    def __init__(self, folder: Path, ranks: int, check: Callable[[], None]) -> None:
        """`check` raises if the ranks have failed."""
        self._folder, self._ranks, self._check, self._numbers = folder, ranks, check, count()

    def order(self, action: str, **arguments: Any) -> list[Any]:
        """Each rank's answer."""
        number = next(self._numbers)
        write_json(self._folder / f"{number}.json", [action, arguments])
        answers = [self._folder / f"{number}-{rank}.json" for rank in range(self._ranks)]
        while not all(answer.exists() for answer in answers):
            self._check()
            time.sleep(POLL_SECONDS)
        return [read_json(answer) for answer in answers]

    def stop(self) -> None:
        write_json(self._folder / f"{next(self._numbers)}.json", ["stop", {}])


def obey(folder: Path, rank: int, actions: Mapping[str, Callable[..., Any]], idle: Callable[[], None]) -> None:
    """Carry out the orders that appear, until one says to stop."""
    for number in count():
        while not (folder / f"{number}.json").exists():
            idle()
            time.sleep(POLL_SECONDS)
        action, arguments = read_json(folder / f"{number}.json")
        if action == "stop":
            return
        write_json(folder / f"{number}-{rank}.json", actions[action](**arguments))
