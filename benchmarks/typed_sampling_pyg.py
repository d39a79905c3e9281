"""pyg-lib's side of `benchmarks.typed_sampling`, which runs it with a Python that has pyg-lib and no Halograph.

It reads FOLDER/request.json and FOLDER/arrays.npz, and writes FOLDER/first_hop.npy and FOLDER/result.json.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

STRATEGIES = {"latest": "last", "uniform": "uniform"}


def seconds_and_edges(sample, batches, repeats):
    """For a batch: the seconds in the quickest pass over all of them, and the edges."""
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        edges = sum(sample(batch) for batch in range(batches))
        passes.append(time.perf_counter() - start)
    return min(passes) / batches, edges / batches


def main(folder):
    import pyg_lib  # here, as the other side shares `seconds_and_edges` and lacks it

    request = json.loads((folder / "request.json").read_text())
    arrays = {name: torch.from_numpy(values) for name, values in np.load(folder / "arrays.npz").items()}
    relations, target = [tuple(each) for each in request["relations"]], request["target"]

    def by_relation(name):
        return {each: arrays[f"{name}.{each[1]}"] for each in relations if f"{name}.{each[1]}" in arrays}

    offsets, sources = by_relation("offsets"), by_relation("sources")
    node_times = {name.removeprefix("node_times."): x for name, x in arrays.items() if name.startswith("node_times.")}
    layouts = [{"node_time_dict": node_times}, {"edge_time_dict": by_relation("edge_times")}]
    seeds, bounds = arrays["seeds"], arrays["moments"] - 1  # pyg-lib lets a seed see its own instant

    def sample(batch, fanouts, neighbours, times):
        return pyg_lib.sampler.hetero_neighbor_sample(
            offsets,
            sources,
            {target: seeds[batch]},
            dict.fromkeys(relations, fanouts),
            seed_time_dict={target: bounds[batch]},
            csc=True,
            disjoint=True,
            temporal_strategy=STRATEGIES[neighbours],
            return_edge_id=False,
            **times,
        )

    def first_hop(times):
        """[edges, 3]: the seed's place in the batch, the relation and the source."""
        rows, columns, nodes, *_ = sample(0, [request["checked_fanout"]], "latest", times)
        return np.concatenate(
            [
                np.column_stack([columns[each], np.full(len(rows[each]), number), nodes[each[0]][rows[each], 1]])
                for number, each in enumerate(relations)
                if len(rows[each])
            ]
        )

    def measure(fanouts, neighbours, times):
        def edges_of(batch):
            return sum(map(len, sample(batch, fanouts, neighbours, times)[0].values()))

        return seconds_and_edges(edges_of, len(seeds), request["repeats"])

    np.save(folder / "first_hop.npy", np.stack([first_hop(times) for times in layouts]))
    results = []
    for threads, fanouts, neighbours in request["settings"]:
        torch.set_num_threads(threads)
        results.append(min(measure(fanouts, neighbours, times) for times in layouts))
    versions = f"pyg-lib {pyg_lib.__version__} with torch {torch.__version__}"
    (folder / "result.json").write_text(json.dumps({"versions": versions, "results": results}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
