"""Child processes that cannot outlive their parent."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",  # MLflow does not accept "1"
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}

# The kernel's signal follows the thread that forked, not the process, so one lasting thread forks for all.
_forker = ThreadPoolExecutor(1, thread_name_prefix="forker")


def spawn_python(
    arguments: Sequence[str], log: Path | None, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start this interpreter in a process group of its own, with its output appended to `log` if one is given."""
    tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("tether.py")), str(os.getpid())]
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") if log else nullcontext() as output:

        def fork() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                [*tether, sys.executable, "-P", *arguments],  # -P: a user's `random.py` must not shadow a module
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **NO_TELEMETRY, **(env or {})},
                pass_fds=pass_fds,
                start_new_session=True,
            )

        return _forker.submit(fork).result()


def end(process: subprocess.Popen[bytes], grace_seconds: float = 0) -> None:
    """End a process from `spawn_python` and whatever it started, asking first if there is a grace period."""
    if grace_seconds and process.poll() is None:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def log_tail(log: Path, lines: int = 12) -> str:
    try:
        return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
