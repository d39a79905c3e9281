"""Run a command and sample the memory of all its processes together."""

import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Watched:
    output: str
    seconds: float
    samples: list[tuple[float, int, int]]  # (Unix time, bytes, those of them that are no file's)

    def peak(self, start=0.0, end=float("inf"), *, files=True):
        """The most bytes between two times. A span too short to hold a sample takes the nearest one."""
        inside = [sample for sample in self.samples if start <= sample[0] <= end]
        inside = inside or [min(self.samples, key=lambda sample: abs(sample[0] - end))]
        return max(size if files else unmapped for _, size, unmapped in inside)


def proportional_sizes(process):
    """PSS, in which a page shared by several processes counts once in the sum: with mapped files, and without."""
    sizes = {}
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss"):
                sizes[line.partition(":")[0]] = int(line.split()[1]) * 1024
    return sizes.get("Pss", 0), sizes.get("Pss", 0) - sizes.get("Pss_File", 0)


def watch(command):
    samples, seen = [], set()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.time()
        with psutil.Popen([str(word) for word in command], stdout=output, stderr=errors) as root:
            while root.poll() is None:
                spent = time.process_time()
                with suppress(psutil.Error):
                    seen.update([root, *root.children(recursive=True)])  # kept, in case one outlives its parent
                seen = {process for process in seen if process.is_running()}
                sizes = [proportional_sizes(process) for process in seen]
                samples.append((time.time(), sum(size for size, _ in sizes), sum(size for _, size in sizes)))
                # Reading page tables takes CPU from what is measured, so it gets a tenth of a core at most.
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    root.wait(max(0.1, 9 * (time.process_time() - spent)))
        seconds = time.time() - started
        output.seek(0)
        errors.seek(0)
        if root.returncode:
            raise RuntimeError(f"{command} ended with {root.returncode}:\n{errors.read()[-4000:]}")
        return Watched(output.read(), seconds, samples)
