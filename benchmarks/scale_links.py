"""Links on a generated graph: one sampled epoch over 1% of them, and then every node's ten best new ones.

python -m benchmarks.scale_links 10M

The exit status is 1 if the run takes more time or memory than its target.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.machine import summary
from benchmarks.scale import add_graph_options, job_for, print_stages, run_halograph
from benchmarks.scale_graph import count

MOST_SECONDS, MOST_BYTES = 600, 6e9

# Four fifths of the links are for training, so 1.25% of those are 1% of all.
JOB = """\
name: scale-links
task: link_prediction
data:
  edges: {path: edges, src: src, dst: dst}
  nodes: {path: nodes, id: id, features: [features], embedding: 32}
model: {type: sage, layers: 2, hidden: 64, dropout: 0, link_head: cosine}
train: {mode: sampled, epochs: 1, edge_share: 0.0125, batch_size: 1024, fanouts: [10, 10], weight_decay: 0}
predict: {top_k: 10}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", type=count, nargs="?", default=10**7)
    add_graph_options(parser)
    arguments = parser.parse_args()
    print(summary("halograph", "torch", "faiss-cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        job = job_for(arguments.edges, arguments.folder or Path(scratch)).with_name("links.yaml")
        job.write_text(JOB)
        run = run_halograph("run", job, arguments.workers)
    print_stages(arguments.edges, run)
    scores = {"model": run.result["metrics"], **run.result["baselines"]}
    print("test MRR:", ", ".join(f"{name} {metrics['test_mrr']:.4f}" for name, metrics in scores.items()))
    print(f"epoch: {run.result['metrics']['epoch_seconds']:.1f} s\nranking: {run.result['ranking']}")
    print(f"search: {run.result['search']}")
    if run.watched.seconds > MOST_SECONDS or run.watched.peak() > MOST_BYTES:
        sys.exit(f"Missed: the targets are {MOST_SECONDS} s and {MOST_BYTES / 1e9:g} GB.")


if __name__ == "__main__":
    main()
