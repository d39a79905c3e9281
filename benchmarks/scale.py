"""The whole pipeline on generated graphs of growing size: time and peak memory by stage.

python -m benchmarks.scale 1M 10M 100M --release --folder /tmp/graphs
python -m benchmarks.scale 500M --memory 2GB --folder /tmp/graphs
"""

import argparse
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.commands import HALOGRAPH, compile_sources
from benchmarks.machine import summary
from benchmarks.release import release_python
from benchmarks.scale_graph import DISK_PER_EDGE, FEATURES, count, generate
from benchmarks.scale_memory import Watched, watch

BEFORE_TRAINING = ("ingest", "reorder", "profile", "map", "partition", "cache")
# Bytes for each edge: 21 ingested, 8 undirected, 18 in the partition, up to 15 in mapped rows, and 5 in scores.
WORKSPACE_PER_EDGE = 70
# Sections of the job that the release lacks. This one turns off the trees, which the release does not fit either.
ADDED_SECTIONS = ("baselines",)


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


def run_halograph(command, job, workers, *options, program=HALOGRAPH):
    """Run in a new workspace beside the job, so that no stage is reused."""
    with tempfile.TemporaryDirectory(dir=job.parent) as name:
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


def check_disk(edges, folder):
    needed = edges * (WORKSPACE_PER_EDGE + (0 if (folder / str(edges) / "job.yaml").exists() else DISK_PER_EDGE))
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SystemExit(
            f"{edges:,} edges need about {needed / 1e9:,.0f} GB of disk, and {folder} has {free / 1e9:,.0f} GB free. "
            "Name another --folder."
        )


def run_job(job, workers, memory=None, program=HALOGRAPH):
    """Every run starts alike: with the tables just read, and nothing left to write back to the disk."""
    for table in job.parent.glob("*/*.parquet"):
        with table.open("rb") as file:
            while file.read(1 << 20):
                pass
    os.sync()
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site.yaml")
        site.write_text(yaml.safe_dump({"memory": memory}))
        return run_halograph("run", job, workers, *(["--site", site] if memory else []), program=program)


def run_release(job, workers):
    settings = yaml.safe_load(job.read_text())
    released = job.with_name("release.yaml")
    released.write_text(yaml.safe_dump({key: value for key, value in settings.items() if key not in ADDED_SECTIONS}))
    return run_job(released, workers, program=release_python().with_name("halograph"))


def add_graph_options(parser):
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keep the generated graphs here, and reuse those that are there")


def print_stages(edges, run):
    print(f"\n{edges:,} edges, {run.result['graph']['nodes']:,} nodes")
    print(f"{'':16}{'seconds':>9}{'peak GB':>9}{'without mapped files':>22}")
    spans = run.spans | {"before training": (run.spans[BEFORE_TRAINING[0]][0], run.spans[BEFORE_TRAINING[-1]][1])}
    rows = [(name, end - start, (start, end)) for name, (start, end) in spans.items()]
    for name, seconds, span in [*rows, ("whole command", run.watched.seconds, ())]:
        peak, unmapped = run.watched.peak(*span), run.watched.peak(*span, files=False)
        print(f"{name:16}{seconds:9.1f}{peak / 1e9:9.2f}{unmapped / 1e9:22.2f}")


def report(edges, run):
    if run.result["graph"]["edges"] != edges:
        raise SystemExit(f"{edges:,} edges were written, but {run.result['graph']['edges']:,} were read")
    print_stages(edges, run)
    quality = run.partition["quality"]
    print(
        f"order {run.partition['order']}, halo rows {quality['halo_rows']:,}, edge cut {quality['edge_cut']:.1%}, "
        f"test accuracy {run.result['metrics']['test_accuracy']:.3f}",
        flush=True,
    )


def report_cap(run, memory):
    sizes = " and ".join(f"{4 * FEATURES * part['nodes'] / 1e9:.2f}" for part in run.partition["quality"]["parts"])
    mapped = ", ".join(run.result["plan"].get("mapped", ())) or "no worker"
    print(f"The workers' features take {sizes} GB. With {memory} for each worker, {mapped} mapped them from a file.")


def report_ratios(today, release):
    print(f"\n{'':16}{'release, s':>11}{'today, s':>10}{'ratio':>7}{'release, GB':>13}{'today, GB':>11}{'ratio':>7}")
    runs, stages = (release, today), [stage for stage in today.spans if stage in release.spans]
    rows = {stage: [(run.seconds(stage, stage), run.peak(stage, stage) / 1e9) for run in runs] for stage in stages}
    rows["whole command"] = [(run.watched.seconds, run.watched.peak() / 1e9) for run in runs]
    for name, ((then, held), (now, holds)) in rows.items():
        print(f"{name:16}{then:11.1f}{now:10.1f}{now / then:7.2f}{held:13.2f}{holds:11.2f}{holds / held:7.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", type=count, nargs="*", default=[10**6, 10**7, 10**8])
    add_graph_options(parser)
    either = parser.add_mutually_exclusive_group()  # the release cannot train on more than a worker holds
    either.add_argument("--release", action="store_true", help="also run the first release on the same files")
    either.add_argument("--memory", metavar="SIZE", help="cap each worker's tensors, as `memory` in a site file does")
    arguments = parser.parse_args()
    print(summary("halograph", "torch", "dask", "pyarrow", "pymetis"))
    compile_sources()
    seconds = {}
    for edges in arguments.edges:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.folder or Path(scratch)).absolute()
            check_disk(edges, folder)
            job = job_for(edges, folder)
            run = run_job(job, arguments.workers, arguments.memory)
            report(edges, run)
            if arguments.memory:
                report_cap(run, arguments.memory)
            if arguments.release:
                release = run_release(job, arguments.workers)
                print("\nThe release:", end="")
                report(edges, release)
                report_ratios(run, release)
        seconds[edges] = run.seconds(BEFORE_TRAINING[0], BEFORE_TRAINING[-1])
    for small, large in pairwise(seconds):
        print(f"\nFrom {small:,} to {large:,} edges, {seconds[large] / seconds[small]:.1f}x the time before training")


if __name__ == "__main__":
    main()
