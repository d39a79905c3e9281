"""Runs the installed `halograph` command as a user would."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

HALOGRAPH = str(Path(sys.executable).with_name("halograph"))


class Command:
    """A started command. Every process that it starts inherits a mark, by which leftovers can be found."""

    def __init__(self, *arguments, cwd=None, env=None, program=HALOGRAPH):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [program, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, **(env or {}), "HALOGRAPH_TEST_MARK": self._mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        self.process.wait()
        self._close_pipes()

    def _close_pipes(self):
        self.process.stdout.close()
        self.process.stderr.close()

    def finish(self, status=0, timeout=300):
        self.stdout, self.stderr = self.process.communicate(timeout=timeout)
        assert self.process.returncode == status, f"exit {self.process.returncode}\n{self.stdout}\n{self.stderr}"
        return self

    def json(self):
        return json.loads(self.stdout)

    def processes(self, containing=""):
        found = []
        for process in psutil.process_iter():
            try:
                ours = process.environ().get("HALOGRAPH_TEST_MARK") == self._mark
                if ours and containing in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def assert_nothing_left(self):
        wait_until(lambda: not self.processes(), 30, lambda: f"left: {[p.cmdline() for p in self.processes()]}")


def halograph(*arguments, status=0, **options):
    """Run to the end, with the expected exit status and no process left behind."""
    with Command(*arguments, **options) as command:
        command.finish(status).assert_nothing_left()
    return command


def wait_until(condition, seconds=120, describe=lambda: "timed out"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.1)
    return value
