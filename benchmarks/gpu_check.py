"""`make gpu-check`: the checks that need a GPU, in parts of under eight minutes each.

python -m benchmarks.gpu_check [PART ...]
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu-check"
PART_SECONDS = 465  # whatever is still running then is ended, and counts as failed

_PYTEST = ["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
# Most of the time goes on compiling, on one core for each process, so pytest-xdist is used if it is there.
_WORKERS = min(16, len(os.sched_getaffinity(0)))  # each takes a CUDA context
if _WORKERS > 1 and importlib.util.find_spec("xdist"):
    _PYTEST += ["-n", str(_WORKERS), "--dist", "worksteal"]
_FEWER_WORKERS = ["--maxprocesses=8"] if "-n" in _PYTEST else []  # for tests that start two ranks each
_TEST_FILES = ("aggregation", "attention", "backend", "memory", "resources", "typed_upload", "upload")
_KERNEL_TESTS = [f"tests/kernels/gpu/test_{name}.py" for name in _TEST_FILES]

# part -> the name of a log -> Python's arguments. A part's commands run side by side, and the parts one after another,
# so that a part that takes times has the GPU to itself.
PARTS = {
    "build": {"build": ["-m", "benchmarks.build_native"]},
    "kernels": {"tests": [*_PYTEST, *_KERNEL_TESTS], "training": ["-m", "benchmarks.gpu_training"]},
    "benchmark": {"benchmark": ["-m", "benchmarks.gpu", "--out", str(FOLDER)]},
    "trainer": {"trainer": [*_PYTEST, "-rsP", *_FEWER_WORKERS, "tests/rehearsal"]},
    "epochs": {"epochs": ["-m", "benchmarks.gpu_epochs", "--out", str(FOLDER)]},
}
NEED_THE_BUILD = {"trainer", "epochs"}


def run_together(commands, deadline, folder):
    """Runs Python with each command's arguments, prints their output, and returns why each that failed did so."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    processes, failures = {}, {}
    try:
        for name, arguments in commands.items():
            with (folder / f"{name}.log").open("w") as log:
                command = [sys.executable, "-u", *arguments]
                processes[name] = subprocess.Popen(
                    command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
                )
        for name, process in processes.items():
            try:
                if process.wait(max(0, deadline - time.monotonic())):
                    failures[name] = f"exit status {process.returncode}"
            except subprocess.TimeoutExpired:
                failures[name] = "out of time"
            print(f"=== {name}\n{(folder / f'{name}.log').read_text(errors='replace')}", flush=True)
    finally:
        for process in processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
                process.wait()
    return failures


def run_parts(parts, folder):
    """Runs each part, also after one has failed. Prints a line for each, and returns whether all passed."""
    lines, passed = [], True
    for part, commands in parts.items():
        started = time.monotonic()
        failures = run_together(commands, started + PART_SECONDS, folder)
        verdict = "; ".join(f"FAILED in {name}, {reason}" for name, reason in failures.items()) or "passed"
        lines.append(f"{part}: {verdict} ({time.monotonic() - started:.0f} s)")
        passed = passed and not failures
    print(*lines, f"Logs and tables are in {folder}", sep="\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if NEED_THE_BUILD & set(names):
        names = ["build", *names]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was stopped"))
    try:
        from benchmarks.gpu import require_gpu
    except ImportError as error:
        sys.exit(f"gpu-check needs torch, triton, numpy, scipy, pyarrow, pytest and torch-geometric: {error}")
    require_gpu()
    sys.exit(0 if run_parts({name: PARTS[name] for name in names}, FOLDER) else 1)


if __name__ == "__main__":
    main()
