"""The whole pipeline on generated graphs of growing size: time and peak memory by stage.

python -m benchmarks.scale 1M 10M 100M
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.machine import summary
from benchmarks.scale_graph import count, generate
from benchmarks.scale_memory import Watched, watch

BEFORE_TRAINING = ("ingest", "reorder", "profile", "map", "partition", "cache")


@dataclass(frozen=True)
class Run:
    result: dict  # what `--json` printed
    spans: dict[str, tuple[float, float]]  # each stage's start and end
    partition: dict  # that stage's manifest
    watched: Watched

    def seconds(self, first, last):
        return self.spans[last][1] - self.spans[first][0]

    def peak(self, first, last):
        return self.watched.peak(self.spans[first][0], self.spans[last][1])


def run_halograph(command, job, workers, *options):
    """Run in a new workspace beside the job, so that no stage is reused."""
    with tempfile.TemporaryDirectory(dir=job.parent) as name:
        program = Path(sys.executable).with_name("halograph")
        watched = watch([program, command, job, "--workspace", name, "--workers", workers, "--json", *options])
        (log,) = Path(name).glob("runs/*/stages.jsonl")
        events = [json.loads(line) for line in log.read_text().splitlines()]
        (manifest,) = Path(name).glob("stages/partition/*/manifest.json")
        partition = json.loads(manifest.read_text())
    times = {(event["stage"], event["event"]): event["time"] for event in events}
    spans = {stage: (start, times[stage, "end"]) for (stage, event), start in times.items() if event == "start"}
    return Run(json.loads(watched.output), spans, partition, watched)


def job_for(edges, folder):
    job = folder / str(edges) / "job.yaml"
    return job if job.exists() else generate(edges, job.parent)


def add_graph_options(parser):
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keep the generated graphs here, and reuse those that are there")


def print_stages(edges, run):
    print(f"\n{edges:,} edges, {run.result['graph']['nodes']:,} nodes\n{'':16}{'seconds':>9}{'peak GB':>9}")
    rows = [(stage, stage, stage) for stage in run.spans]
    for name, first, last in [*rows, ("before training", BEFORE_TRAINING[0], BEFORE_TRAINING[-1])]:
        print(f"{name:16}{run.seconds(first, last):9.1f}{run.peak(first, last) / 1e9:9.2f}")
    print(f"{'whole command':16}{run.watched.seconds:9.1f}{run.watched.peak() / 1e9:9.2f}")


def report(edges, run):
    print_stages(edges, run)
    quality = run.partition["quality"]
    print(
        f"order {run.partition['order']}, halo rows {quality['halo_rows']:,}, edge cut {quality['edge_cut']:.1%}, "
        f"test accuracy {run.result['metrics']['test_accuracy']:.3f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", type=count, nargs="*", default=[10**6, 10**7, 10**8])
    add_graph_options(parser)
    arguments = parser.parse_args()
    print(summary("halograph", "torch", "dask", "pyarrow", "pymetis"))
    seconds = {}
    for edges in arguments.edges:
        with tempfile.TemporaryDirectory() as scratch:
            run = run_halograph("run", job_for(edges, arguments.folder or Path(scratch)), arguments.workers)
        if run.result["graph"]["edges"] != edges:
            raise SystemExit(f"{edges:,} edges were written, but {run.result['graph']['edges']:,} were read")
        report(edges, run)
        seconds[edges] = run.seconds(BEFORE_TRAINING[0], BEFORE_TRAINING[-1])
    for small, large in pairwise(seconds):
        print(f"\nFrom {small:,} to {large:,} edges, {seconds[large] / seconds[small]:.1f}x the time before training")


if __name__ == "__main__":
    main()
