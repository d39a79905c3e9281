"""What it costs to verify a stage, against only reading it, and against SHA-256.

python -m benchmarks.checksums [--gigabytes N] [--folder DIR]

The stage holds random bytes, in files as large as those of a graph of 100 million edges.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.machine import summary
from halograph.storage.checksums import READERS
from halograph.storage.stages import StageStore, verify_stage

PIECE_BYTES, EDGE_PIECES = 64_000_000, 6  # features come in pieces, and the edges are one file of six times that


def write_stage(folder: Path, pieces: int) -> dict[str, Any]:
    piece = np.random.default_rng(0).bytes(PIECE_BYTES)
    for number in range(pieces):
        with (folder / ("edges" if number < EDGE_PIECES else f"features-{number}")).open("ab") as file:
            file.write(piece)
    return {}


def read(path: Path) -> None:
    buffer = bytearray(1 << 18)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def sha256(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        hashlib.file_digest(file, "sha256")


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--folder", help="on the file system to measure; default: the temporary one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    pieces = max(1, round(options.gigabytes * 1e9 / PIECE_BYTES))
    gigabytes = pieces * PIECE_BYTES / 1e9
    print(f"{summary('xxhash')}; {gigabytes:.2f} GB\n")
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as scratch,
        StageStore(Path(scratch)) as store,
        ThreadPoolExecutor(READERS) as threads,
    ):
        folder = store.build("partition", {}, lambda draft: write_stage(draft, pieces)).folder
        files = sorted(folder.iterdir())
        ways: dict[str, Callable[[], object]] = {
            "Reading only": lambda: list(threads.map(read, files)),
            "Verifying": lambda: verify_stage(folder),
            "SHA-256": lambda: list(threads.map(sha256, files)),
        }
        print("| way | GB/s from disk | GB/s from memory | CPU seconds a GB, from memory |\n|---|---|---|---|")
        for name, work in ways.items():
            cold, warm = [], []
            for _ in range(options.repeats):
                list(map(evict, files))
                cold.append(timed(work)[0])
                warm.append(timed(work))
            wall, cpu = map(statistics.median, zip(*warm, strict=True))
            rates = f"{gigabytes / statistics.median(cold):.1f} | {gigabytes / wall:.1f}"
            print(f"| {name} | {rates} | {cpu / gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
