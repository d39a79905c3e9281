"""From files to partitions against pandas with DGL, and halo rows against METIS on the whole graph.

python -m benchmarks.scale_partition --edges 10M
python -m benchmarks.scale_partition --halo $HALOGRAPH_DATA/graphs/cnr-2000/edges.parquet
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.machine import summary
from benchmarks.scale import add_graph_options, job_for, run_halograph
from benchmarks.scale_graph import count
from benchmarks.scale_memory import watch
from halograph.tasks.map.adjacency import Adjacency
from halograph.tasks.map.coarsen import Level
from halograph.tasks.map.metis import metis
from halograph.tasks.map.multilevel import cut
from halograph.tasks.map.quotas import Quotas


class Edges:
    """A Parquet edge table, numbered by the order of `ids` or else by sorted id."""

    def __init__(self, path, ids=None):
        table = pd.read_parquet(path, columns=["src", "dst"])
        index = pd.Index(np.union1d(table["src"], table["dst"]) if ids is None else ids)
        self.nodes, self.src, self.dst = len(index), index.get_indexer(table["src"]), index.get_indexer(table["dst"])
        matrix = sparse.csr_array((np.ones(len(table), bool), (self.dst, self.src)), (self.nodes, self.nodes))
        matrix = matrix + matrix.T
        self.undirected = Adjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))

    def halo_rows(self, owner):
        remote = owner[self.src] != owner[self.dst]
        return len(np.unique(self.src[remote] * (owner.max() + 1) + owner[self.dst[remote]]))

    def baselines(self, parts, scratch):
        """The halo rows of plain METIS and of random owners."""
        plain = metis(self.undirected, np.ones(self.nodes, np.int64), np.ones(parts), scratch)
        return self.halo_rows(plain), self.halo_rows(np.random.default_rng(0).integers(0, parts, self.nodes))


def compare_halo(path, scratch):
    edges = Edges(path)
    level = Level(edges.undirected, np.ones((edges.nodes, 1), np.int64))
    print(f"{'parts':>5}{'random':>12}{'plain METIS':>13}{'Halograph':>12}{'ratio':>7}  coarsened")
    for parts in (2, 4, 8, 16, 64):
        folder = scratch / str(parts)
        ours = edges.halo_rows(cut(level, Quotas.of(np.ones(parts), edges.nodes), made(folder)))
        plain, random = edges.baselines(parts, scratch)
        coarsened = (folder / "level-1").exists()
        print(f"{parts:5}{random:12,}{plain:13,}{ours:12,}{ours / max(plain, 1):7.2f}  {coarsened}", flush=True)


def compare_with_dgl(job, parts, scratch):
    # The peer neither reorders nor weighs its workers. Ours still pays for the profile and for its services.
    run = run_halograph("plan", job, parts, "--set", "mapping.strategy=equal", "--set", "reorder=none")
    peer = watch([sys.executable, "-m", "benchmarks.scale_dgl", job.parent, parts, scratch])
    started, ended = json.loads((scratch / "span.json").read_text())
    edges = Edges(job.parent / "edges", pd.read_parquet(job.parent / "nodes", columns=["id"])["id"])
    ours = run.seconds("ingest", "partition"), run.peak("ingest", "partition"), run.partition["quality"]["halo_rows"]
    theirs = ended - started, peer.peak(started, ended), edges.halo_rows(np.load(scratch / "owner.npy"))
    print(f"{'':14}{'seconds':>9}{'peak GB':>9}{'halo rows':>11}{'with start-up, s':>18}")
    for name, (seconds, peak, halo), whole in [("Halograph", ours, run.watched), ("pandas + DGL", theirs, peer)]:
        print(f"{name:14}{seconds:9.1f}{peak / 1e9:9.2f}{halo:11,}{whole.seconds:18.1f}")
    print(f"{'ratio':14}{ours[0] / theirs[0]:9.2f}{ours[1] / theirs[1]:9.2f}{ours[2] / theirs[2]:11.2f}")
    stages = (f"{name} {run.seconds(name, name):.1f} s, {run.peak(name, name) / 1e9:.2f} GB" for name in run.spans)
    print("Halograph by stage:", "; ".join(stages))
    plain, random = edges.baselines(parts, scratch)
    print(f"Halo rows: random {random:,}, plain METIS {plain:,}; Halograph has {ours[2] / plain:.2f}x METIS's")


def made(folder):
    folder.mkdir()
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=count, default=10**7, help="the size of the generated graph")
    parser.add_argument("--halo", type=Path, help="compare halo rows only, on this Parquet table of src and dst")
    add_graph_options(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.halo:
            print(summary("halograph", "pymetis"))
            compare_halo(arguments.halo, Path(name))
        else:
            print(summary("halograph", "pymetis", "pandas", "dgl"))
            job = job_for(arguments.edges, arguments.folder or Path(name))
            compare_with_dgl(job, arguments.workers, made(Path(name) / "peer"))


if __name__ == "__main__":
    main()
