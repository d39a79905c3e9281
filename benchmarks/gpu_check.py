"""`make gpu-check`: the kernel tests and a short training run side by side, and then the benchmark on an idle GPU.

python -m benchmarks.gpu_check
"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu-check"
# Seconds from the start. Whatever is still running then is ended and counts as failed, which keeps to eight minutes.
CHECKS_END, BENCHMARK_END = 290, 465

_PYTEST = ["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
# Most of the time goes on compiling, on one core for each process, so pytest-xdist is used if it is there.
_FILES = ("test_aggregation", "test_attention", "test_backend", "test_resources")
_WORKERS = min(4, len(os.sched_getaffinity(0)) // len(_FILES))  # for each file; every one takes a CUDA context
if _WORKERS > 1 and importlib.util.find_spec("xdist"):
    _PYTEST += ["-n", str(_WORKERS)]
CHECKS = {
    **{name: [*_PYTEST, f"tests/kernels/gpu/{name}.py"] for name in _FILES},
    "training": ["-m", "benchmarks.gpu_training"],
}
BENCHMARK = {"benchmark": ["-m", "benchmarks.gpu", "--out", str(FOLDER)]}


def run_together(parts, deadline, folder):
    """Runs Python with each part's arguments, prints their output, and returns why each that failed did so."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    processes, failures = {}, {}
    try:
        for name, arguments in parts.items():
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


def main():
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was stopped"))
    try:
        from benchmarks.gpu import require_gpu
    except ImportError as error:
        sys.exit(f"gpu-check needs torch, triton, numpy, scipy, pyarrow, pytest and torch-geometric: {error}")
    require_gpu()
    failures = run_together(CHECKS, started + CHECKS_END, FOLDER)
    failures |= run_together(BENCHMARK, started + BENCHMARK_END, FOLDER)
    for name in (*CHECKS, *BENCHMARK):
        print(f"{name}: {f'FAILED, {failures[name]}' if name in failures else 'passed'}")
    print(f"{time.monotonic() - started:.0f} s; logs and tables are in {FOLDER}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
