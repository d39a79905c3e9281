"""`predict --ids` for ten nodes beside the full `predict`: the same rows, in what share of the time.

python -m benchmarks.few_nodes [--edges 10M] [--servers]

Both are timed as whole commands, in turn, with every stage reused. It exits 1 if the rows differ, or if the ten nodes
take more than a fifth of the time.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.commands import halograph, servers_up
from benchmarks.machine import summary
from benchmarks.scale_graph import count, generate

NODES = 10
MOST_SHARE = 0.2
TOLERANCE = 1e-5  # of a probability: float32 sums in another order


def timed(folder, *arguments):
    start = time.perf_counter()
    output = halograph(*arguments, "--json", folder=folder)
    return time.perf_counter() - start, json.loads(output)


def largest_difference(whole, few, rows):
    """Between the probabilities in `few` and in these `rows` of `whole`; infinite if anything else differs."""
    expected = whole.take(rows)
    if not few.drop_columns("probabilities").equals(expected.drop_columns("probabilities")):
        return float("inf")
    return np.abs(np.subtract(few["probabilities"].to_pylist(), expected["probabilities"].to_pylist())).max()


def compare(folder, repeats):
    """The median seconds of the full command and of the one with ids, and the largest difference in their rows."""
    predict = ("predict", "job.yaml", "--model", "scale@champion")
    timed(folder, *predict)  # makes the stages that scoring needs and training did not
    generator, full_seconds, few_seconds, difference = np.random.default_rng(0), [], [], 0.0
    for _ in range(repeats):
        seconds, full = timed(folder, *predict)
        full_seconds.append(seconds)
        whole = pq.read_table(full["predictions"])
        rows = generator.choice(len(whole), NODES, replace=False)
        seconds, few = timed(folder, *predict, "--ids", ",".join(map(str, whole["id"].take(rows).to_pylist())))
        few_seconds.append(seconds)
        if not (full["stages"]["ingest"]["reused"] and few["stages"]["ingest"]["reused"]):
            sys.exit("The ingest stage was made again.")
        difference = max(difference, largest_difference(whole, pq.read_table(few["predictions"]), rows))
        print(f"all nodes {full_seconds[-1]:.2f} s, {NODES} nodes {few_seconds[-1]:.2f} s", flush=True)
    return statistics.median(full_seconds), statistics.median(few_seconds), difference


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=count, default=10**7)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--servers", action="store_true", help="keep Prefect up, which shortens the full command")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(summary("halograph", "torch", "mlflow", "prefect"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        generate(options.edges, Path(folder))
        with servers_up(folder) if options.servers else nullcontext():
            halograph("run", "job.yaml", folder=folder)
            full, few, difference = compare(folder, options.repeats)
    print(f"\n{options.edges:,} edges: {few:.2f} s of {full:.2f} s, a share of {few / full:.3f} (at most {MOST_SHARE})")
    print(f"Largest difference in a probability: {difference:.1e} (at most {TOLERANCE})")
    sys.exit(0 if few / full < MOST_SHARE and difference <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
