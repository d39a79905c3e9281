"""A generated shop of growing size, as related tables with times: time and peak memory by stage.

python -m benchmarks.scale_tables 1M 10M

The sizes are order rows. Each run trains one epoch on the same number of examples. The exit status is 1 if time or
memory grows faster than the rows.
"""

import argparse
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.machine import summary
from benchmarks.scale import BEFORE_TRAINING, add_graph_options, print_stages, run_halograph
from benchmarks.scale_graph import count

EXAMPLES = 20_000
ORDERS_A_USER, ORDERS_AN_ITEM, ORDERS_A_FILE = 10, 100, 1_000_000
START, SECONDS = np.datetime64("2024-01-01", "s"), 365 * 86_400
SLACK = 1.25  # over linear growth, for sorts and for tables that outgrow the processor's caches

JOB = """\
name: scale-tables
data:
  node_types:
    user: {path: users.parquet}
    item: {path: items.parquet}
    order: {path: orders, time: ordered_at, references: {user_id: user, item_id: item}}
target: {type: user, path: labels.parquet}
model: {type: sage, layers: 2, hidden: 64, dropout: 0}
train: {epochs: 1, batch_size: 512, fanouts: [10, 10]}
"""


def generate(orders, folder):
    """Users with odd ids spend more on an order, and that is their label. A few items get most of the orders."""
    draw, users, items = np.random.default_rng(0), max(orders // ORDERS_A_USER, 2), max(orders // ORDERS_AN_ITEM, 1)
    (folder / "orders").mkdir(parents=True)

    def write(name, **columns):
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")

    def features(rows, width):
        return pa.FixedSizeListArray.from_arrays(draw.standard_normal(rows * width, np.float32), width)

    write("users", user_id=draw.permutation(users), features=features(users, 8))
    write("items", item_id=draw.permutation(items), features=features(items, 16))
    for at, ids in enumerate(np.array_split(draw.permutation(orders), -(-orders // ORDERS_A_FILE))):
        who, what = draw.integers(users, size=len(ids)), (items * draw.random(len(ids)) ** 3).astype(np.int64)
        amounts = {"amount": who % 2 + draw.normal(size=len(ids)), "quantity": draw.integers(1, 5, len(ids))}
        when = START + draw.integers(SECONDS, size=len(ids))
        write(f"orders/{at:03}", order_id=ids, user_id=who, item_id=what, ordered_at=when, **amounts)
    who = draw.integers(users, size=EXAMPLES)
    write("labels", user_id=who, time=START + np.linspace(SECONDS // 2, SECONDS, EXAMPLES, dtype=int), label=who % 2)
    (folder / "job.yaml").write_text(JOB)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("orders", type=count, nargs="*", default=[10**6, 10**7])
    add_graph_options(parser)
    arguments = parser.parse_args()
    print(summary("halograph", "torch", "dask", "pyarrow"))
    costs = {}
    for orders in sorted(arguments.orders):
        with tempfile.TemporaryDirectory() as scratch:
            job = (arguments.folder or Path(scratch)) / f"shop-{orders}" / "job.yaml"
            if not job.exists():
                generate(orders, job.parent)
            run = run_halograph("run", job, arguments.workers)
        print(f"\n{orders:,} orders", end="")
        print_stages(run.result["graph"]["edges"], run)
        print(f"test accuracy {run.result['metrics']['test_accuracy']:.3f}", flush=True)
        costs[orders] = {"the time": run.watched.seconds, "the memory": run.watched.peak()}
        costs[orders]["the time before training"] = run.seconds(BEFORE_TRAINING[0], BEFORE_TRAINING[-1])
    missed = False
    for small, large in pairwise(costs):
        ratios = {name: costs[large][name] / cost for name, cost in costs[small].items()}
        print(f"\nFrom {small:,} to {large:,} orders:", ", ".join(f"{x:.1f}x {name}" for name, x in ratios.items()))
        missed |= max(ratios.values()) > SLACK * large / small
    if missed:
        sys.exit("Missed: the cost grows faster than the rows.")


if __name__ == "__main__":
    main()
