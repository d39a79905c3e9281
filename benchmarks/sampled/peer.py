"""DistDGL on the emulated cluster: its partition, its processes, and the scores of the weights that it trains."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from scipy.stats import rankdata

from benchmarks.clusters.emulation import Emulation, address_of, emulate
from benchmarks.clusters.orders import Orders
from benchmarks.clusters.session import WORKERS
from benchmarks.sampled.dgl_models import Model, dgl, with_loops


class Peer:
    def __init__(self, tables: Path, folder: Path) -> None:
        """Reads the tables, whose ids are 0 to n - 1, and partitions them into `folder`."""
        began = time.perf_counter()
        nodes, edges = pq.read_table(tables / "nodes.parquet").sort_by("id"), pq.read_table(tables / "edges.parquet")
        self._graph = graph = dgl.graph((edges["src"].to_numpy(), edges["dst"].to_numpy()), num_nodes=len(nodes))
        self._splits = np.array(nodes["split"].to_pylist())
        features = nodes["features"].combine_chunks().flatten().to_numpy().reshape(len(nodes), -1)
        graph.ndata["x"] = torch.tensor(features, dtype=torch.float32)
        graph.ndata["label"] = torch.tensor(nodes["label"].fill_null(0).to_numpy()).long()
        graph.ndata["degree"] = graph.in_degrees().float()
        graph.ndata["train"] = torch.tensor(self._splits == "train")
        with redirect_stdout(sys.stderr):
            balance = {"balance_ntypes": graph.ndata["train"], "balance_edges": True}
            dgl.distributed.partition_graph(graph, "graph", WORKERS, str(folder), **balance)
        self._folder, self.planning_seconds = folder, time.perf_counter() - began

    @contextmanager
    def running(self, samplers: int) -> Iterator[tuple[Emulation, Orders]]:
        """A server, a trainer and this many sampler processes on each host."""
        hosts = self._folder / "hosts.txt"
        hosts.write_text("".join(f"{address_of(number)} 30050\n" for number in range(WORKERS)))
        with tempfile.TemporaryDirectory(dir=self._folder) as folder, emulate(WORKERS) as emulation:
            program = shlex.join([sys.executable, "-m", "benchmarks.sampled.distdgl", folder])
            script = f"DGL_ROLE=server {program} & DGL_ROLE=client {program}"
            env = {
                **os.environ,
                "PYTHONPATH": str(Path(__file__).parents[2]),
                "OMP_NUM_THREADS": "1",
                "THP_MEM_ALLOC_ENABLE": "1",  # as Halograph's ranks have it
                "DGL_DIST_MODE": "distributed",
                "DGL_IP_CONFIG": str(hosts),
                "DGL_CONF_PATH": str(self._folder / "graph.json"),
                "DGL_NUM_SERVER": "1",
                "DGL_NUM_CLIENT": str(WORKERS * (1 + samplers)),
                "DGL_NUM_SAMPLER": str(samplers),
                "DGL_GRAPH_FORMAT": "csc",
                "MASTER_ADDR": address_of(0),
                "MASTER_PORT": "29500",
                "WORLD_SIZE": str(WORKERS),
                "GLOO_SOCKET_IFNAME": "eth0",
            }
            logs = [self._folder / f"host-{number}.log" for number in range(WORKERS)]
            shells = [
                emulation.start_on(number, script, env | dict.fromkeys(("RANK", "DGL_SERVER_ID"), str(number)), log)
                for number, log in enumerate(logs)
            ]

            def check() -> None:
                for shell, log in zip(shells, logs, strict=True):
                    if shell.poll() is not None or "Traceback" in log.read_text():
                        raise RuntimeError(f"DistDGL has failed: see {log}")

            orders = Orders(Path(folder), WORKERS, check)
            orders.order("ready")
            yield emulation, orders

    @torch.no_grad()
    def scores(self, kind: str, first: Path, trained: Path) -> dict[str, float]:
        """On all neighbours: accuracy, or ROC-AUC for two classes."""
        model, data = Model(kind, load_file(first)), self._graph.ndata
        model.load_state_dict(load_file(trained))
        block = dgl.create_block(self._graph.edges(), *[self._graph.num_nodes()] * 2)
        logits = model([with_loops(block) if kind == "gat" else block] * 3, data["x"], data["degree"]).numpy()
        chosen = {name: self._splits == name for name in ("val", "test")}
        return {name: _score(logits[rows], data["label"].numpy()[rows]) for name, rows in chosen.items()}


def _score(logits: np.ndarray, labels: np.ndarray) -> float:
    if logits.shape[1] > 2:
        return float(np.mean(logits.argmax(1) == labels))
    positives = labels.sum()
    return float(
        (rankdata(logits[:, 1] - logits[:, 0])[labels == 1].mean() - (positives + 1) / 2) / (len(labels) - positives)
    )
