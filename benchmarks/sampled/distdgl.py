"""One DistDGL process, a server or a trainer as its environment says: `python -m benchmarks.sampled.distdgl ORDERS`."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.clusters.orders import obey
from benchmarks.sampled.dgl_models import Model, dgl, with_loops
from benchmarks.sampled.readings import reading

QUEUE_STEPS = 4  # what DistDataLoader keeps under way for each sampler process


class Loader:
    """Samples a step and fetches its features, so that a sampler process does both while the trainer computes."""

    def __init__(self, graph: Any, batches: list[list[int]], fanouts: list[int], loops: bool) -> None:
        self._graph, self._batches, self._fanouts, self._loops = graph, batches, fanouts, loops

    def __call__(self, numbers: list[int]) -> tuple[list[Any], Tensor, Tensor]:
        nodes, blocks = torch.tensor(self._batches[numbers[0]]), []
        for fanout in self._fanouts:
            block = dgl.to_block(dgl.distributed.sample_neighbors(self._graph, nodes, fanout), nodes)
            nodes = block.srcdata[dgl.NID]
            blocks.insert(0, with_loops(block) if self._loops else block)
        return blocks, nodes, self._graph.ndata["x"][nodes]


class Trainer:
    def __init__(self) -> None:
        self._graph = graph = dgl.distributed.DistGraph("graph", part_config=os.environ["DGL_CONF_PATH"])
        self._seeds = dgl.distributed.node_split(graph.ndata["train"], graph.get_partition_book(), force_even=True)
        everyone = torch.arange(graph.num_nodes())  # as Halograph's ranks do, each holds all labels and degrees
        self._labels, self._degrees = graph.ndata["label"][everyone], graph.ndata["degree"][everyone]

    def train(
        self, kind: str, weights: str, train: dict[str, Any], steps: int, epochs: int, saved: str | None = None
    ) -> dict[str, Any]:
        """One loader serves all epochs and some steps more, so that its queue never runs dry while it is timed."""
        torch.manual_seed(train["seed"])
        model = Model(kind, load_file(weights))
        shared = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        adam = torch.optim.Adam(model.parameters(), train["lr"], weight_decay=train["weight_decay"])
        shuffles = (self._seeds[torch.randperm(len(self._seeds))] for _ in range(epochs + QUEUE_STEPS))
        batches = [batch.tolist() for seeds in shuffles for batch in seeds.tensor_split(steps)]
        batches = batches[: epochs * steps + QUEUE_STEPS * int(os.environ["DGL_NUM_SAMPLER"])]
        collate = Loader(self._graph, batches, train["fanouts"], kind == "gat")
        loader = dgl.distributed.DistDataLoader(torch.arange(len(batches)), 1, collate_fn=collate)
        dist.barrier()
        readings = [reading()]
        for done, (blocks, nodes, x) in enumerate(loader, start=1):
            if done > epochs * steps:
                continue
            logits = shared(blocks, x, self._degrees[nodes])
            adam.zero_grad()
            torch.nn.functional.cross_entropy(logits, self._labels[nodes[: len(logits)]]).backward()
            adam.step()
            if done % steps == 0:
                readings.append(reading())
                if saved and dist.get_rank() == 0:
                    save_file(model.state_dict(), f"{saved}/{done // steps - 1}.safetensors")
        return {"readings": readings}


def main() -> None:
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"], net_type="socket")  # a server never returns from this
    dist.init_process_group("gloo")
    obey(Path(sys.argv[1]), dist.get_rank(), {"train": Trainer().train, "ready": dist.barrier}, lambda: None)


if __name__ == "__main__":
    main()
