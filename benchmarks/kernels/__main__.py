"""Halograph's CPU layers against DGL and PyG, with equal threads. Writes kernels.md and kernels.png.

Results are merged into those already in the output folder, a cell (one study, graph, layer and width) at a time,
and all libraries of a cell are always measured in the same run.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.kernels import graphs, report
from benchmarks.kernels.cases import (
    LARGE_EDGES,
    LAYERS,
    STUDIES,
    TARGET_WIDTH,
    Case,
    Limits,
    contenders_of,
    measure_here,
)

CELL = ("study", "graph", "layer", "width", "threads", "huge_pages")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--graphs", nargs="+", help="names under $HALOGRAPH_DATA (default: all), or Parquet or CSV edge files")
    add("--studies", nargs="*", choices=STUDIES, default=list(STUDIES), help="name none to only write the report")
    add("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    add("--widths", nargs="+", type=int, default=[64, 256], help="of the `layers` study; the others use 64")
    add("--libraries", nargs="+", choices=["halograph", "dgl", "pyg", "torch"], help="for tuning; nothing is saved")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=0.5, help="how long to repeat each measurement")
    add("--memory-gb", type=float, default=12, help="a library that needs more is reported as out of memory")
    add("--compiled", nargs="*", choices=LAYERS[3:], default=["gatv2"], help="also try PyG's under torch.compile")
    add("--huge-pages", action="store_true", help="run every library with torch's THP_MEM_ALLOC_ENABLE=1")
    add("--compile-only", action="store_true", help="fill torch.compile's cache for a later run; nothing is timed")
    add("--resume", action="store_true", help="skip the cells that the output folder already has")
    add("--minutes", type=float, default=math.inf, help="start no cell after this long; go on with --resume")
    add("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.graphs = options.graphs or graphs.known_graphs()
    if not options.graphs and options.studies:
        parser.error("set HALOGRAPH_DATA to the folder of real graphs, or name edge files with --graphs")
    if options.compile_only:
        options.libraries, options.seconds = ["pyg"], 0
    return options


def measure_apart(case, limits):
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure_here, args=(case, limits, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode > 0:
            raise SystemExit(f"{case} raised the error above") from None
        return {"failure": "far behind" if process.exitcode == -signal.SIGALRM else "crashed"}
    finally:
        process.join()


def agrees(sample, expected):
    """Rounding flips a few maxima and leaky ReLU signs."""
    return np.linalg.norm(sample - expected) < 1e-2 * np.linalg.norm(expected)


def measure_cell(cases, limits):
    """`cases` maps a label to a case, ours first.

    A peer's time counts only if it computed what we did. If it did not, another peer must show that we are right.
    """
    runs, expected, verdicts = [], None, []
    for label, case in cases.items():
        result = measure_apart(case, limits)
        sample = result.pop("sample", None)
        if case.library == "halograph":
            expected = sample
        elif sample is not None:
            verdicts.append(expected is None or agrees(sample, expected))
            if verdicts[-1]:
                limits = limits.behind(result)
            else:
                result = {"failure": "wrong result"}
        runs.append({"library": case.library, "config": label[1], **result})
    if verdicts and not any(verdicts):
        raise SystemExit(f"No peer agrees with Halograph's result in {case}")
    return runs


def cells_of(name, options, scratch):
    """Yields each cell's description and its cases."""
    edges_file, nodes = graphs.save_edges(name, scratch)
    edges, table_shape = np.load(edges_file, mmap_mode="r").shape[1], graphs.node_table_shape(name)
    for study in options.studies:
        if study in ("epochs", "accelerate") and table_shape is None:
            continue
        if study not in ("layers", "epochs") and edges < LARGE_EDGES:
            continue
        files = graphs.save_orderings(edges_file, nodes, scratch) if study == "orderings" else {None: edges_file}
        for width, layer in itertools.product(options.widths if study == "layers" else [TARGET_WIDTH], options.layers):
            # Compiling takes a while, so it is tried only in the cells that the targets are about.
            compiled = layer in options.compiled and width == TARGET_WIDTH and edges >= LARGE_EDGES
            cases = {
                (library, ordering or config): Case(study, layer, width, library, config, file, nodes, table_shape)
                for library, config in contenders_of(study, layer, compiled)
                for ordering, file in files.items()
                if options.libraries is None or library in options.libraries
                if config == "compiled" or not options.compile_only
            }
            if cases:
                yield (
                    {"study": study, "graph": name, "layer": layer, "width": width, "nodes": nodes, "edges": edges},
                    cases,
                )


def all_cells(options):
    for name in options.graphs if options.studies else ():
        with tempfile.TemporaryDirectory() as scratch:
            yield from cells_of(name, options, Path(scratch))


def main():
    options = parse_arguments()
    deadline = time.monotonic() + 60 * options.minutes
    # The measuring processes are forked from one that has imported the libraries but has started no threads.
    os.environ.update(OMP_NUM_THREADS=str(options.threads), THP_MEM_ALLOC_ENABLE=str(int(options.huge_pages)))
    multiprocessing.set_forkserver_preload(["benchmarks.kernels.measure", "torch._dynamo"])
    limits = Limits(options.threads, options.seconds, options.memory_gb)
    shared = {
        "threads": options.threads,
        "huge_pages": options.huge_pages,
        "machine": machine.summary("halograph", "torch", "dgl", "torch-geometric"),
    }
    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / "kernels.json"
    cells = {tuple(cell[key] for key in CELL): cell for cell in json.loads(saved.read_text())} if saved.exists() else {}

    for description, cases in all_cells(options):
        cell = description | shared
        key = tuple(cell[name] for name in CELL)
        if options.resume and key in cells:
            continue
        if time.monotonic() > deadline:
            print("Out of time: run again with --resume for the remaining cells.", file=sys.stderr)
            break
        cell["runs"] = measure_cell(cases, limits)
        print(report.progress_line(cell), file=sys.stderr, flush=True)
        if options.libraries is None:
            cells[key] = cell
            saved.write_text(json.dumps(list(cells.values()), indent=1))
    if options.libraries is None:
        print(report.write(list(cells.values()), options.out))


if __name__ == "__main__":
    main()
