"""Measurements that need a rank: the job's layer on this device, the links, and the candidate orderings."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls

from halograph.kernels import Graph
from halograph.kernels.graph import WholeGraph
from halograph.storage.graph import StoredGraph
from halograph.storage.settings import MODEL_TYPES, ModelSettings
from halograph.trainer.meter import now
from halograph.trainer.models import build_model
from halograph.trainer.sampler import Sampler
from halograph.trainer.transport import Transport

# (nodes, in-degree): far enough apart to tell the cost of a node from that of an edge. A GPU needs more to fill it.
SHAPES = ((512, 4), (8192, 2), (2048, 48), (8192, 16))
GPU_SCALE = 32
MESSAGE_BYTES = (1 << 10, 1 << 20, 8 << 20)  # small messages fit a link's burst allowance and overstate its rate
TIMED_EDGES = 8 << 20  # the most that an ordering is timed on
RUN_NODES = 4096


@dataclass(frozen=True)
class LayerTimer:
    """Times a hidden layer of the job's model, forward and backward."""

    settings: ModelSettings
    precision: str
    backend: str
    device: torch.device

    def seconds(self, offsets: NDArray[np.int64], sources: NDArray[np.int32], num_src: int, least: float) -> float:
        whole = WholeGraph(torch.full((num_src,), 2.0, dtype=torch.float64))
        graph = Graph.from_csr(torch.from_numpy(offsets), torch.from_numpy(sources), num_src, whole=whole)
        graph = graph.to(self.device).with_backend(self.backend)
        width, dtype = self.settings.hidden * self.settings.heads, getattr(torch, self.precision)
        exact_dtype = torch.promote_types(dtype, torch.float32)
        # A user's class may fix its own depth and input width, so its stand-in is the commonest built-in layer.
        settings = self.settings if self.settings.type in MODEL_TYPES else ModelSettings(type="sage", hidden=width)
        layer = build_model(width, width, replace(settings, layers=2)).get_submodule("layers.0")
        layer.to(self.device, exact_dtype)
        x = torch.randn(num_src, width, device=self.device, dtype=dtype, requires_grad=True)

        def forward_and_backward() -> None:
            with torch.autocast(self.device.type, dtype, enabled=dtype != exact_dtype):
                out = layer((x, x[: graph.num_dst]), graph)
            out.backward(torch.ones_like(out))
            x.grad = None

        return _typical_seconds(forward_and_backward, self.device, least)


def measure_cluster(timer: LayerTimer, transport: Transport, machines: Sequence[str]) -> dict[str, Any]:
    """This rank's speed and memory, and its links to later ranks. `machines` names each rank's host. A collective."""
    # Workers on one machine take turns, or the scheduler's luck would pass for a difference in speed.
    turns = [machines[:rank].count(machine) for rank, machine in enumerate(machines)]
    speed: dict[str, float] = {}
    for turn in range(max(turns) + 1):
        if turn == turns[transport.rank]:
            speed = _measure_speed(timer)
        transport.barrier()
    links = []
    for pair in itertools.combinations(range(transport.size), 2):
        if transport.rank in pair:
            link = _measure_link(transport, peer=sum(pair) - transport.rank)
            links += [{"first": pair[0], "second": pair[1], **link}] if transport.rank == pair[0] else []
        transport.barrier()  # pairs go alone, as they may share an uplink
    on_gpu = timer.device.type == "cuda"
    return {"speed": speed, "links": links, "gpu_bytes": torch.cuda.mem_get_info(timer.device)[1] if on_gpu else None}


def measure_orderings(timer: LayerTimer, graph: Path, orders: dict[str, NDArray[np.int32]]) -> dict[str, float]:
    """Seconds of one layer on the whole graph under each ordering; on a large graph, scaled up from even samples."""
    stored = StoredGraph.open(graph)
    sampler = Sampler(stored.topology(), stored.keys())
    sampled_runs = np.arange(stored.num_nodes) // RUN_NODES % (stored.num_edges // TIMED_EDGES + 1) == 0
    seconds = {}
    for method, order in orders.items():
        block = sampler.block(order[sampled_runs])
        position_of = np.empty_like(order)
        position_of[order] = np.arange(len(order))
        block = replace(block, nodes=position_of[block.nodes]).with_sorted_sources()
        taken = timer.seconds(block.offsets, block.sources, len(block.nodes), least=0.3)
        seconds[method] = taken * (stored.num_edges + stored.num_nodes) / (len(block.sources) + block.num_dst)
    return seconds


def _measure_speed(timer: LayerTimer) -> dict[str, float]:
    random = np.random.default_rng(0)
    scale = GPU_SCALE if timer.device.type == "cuda" else 1
    sizes, seconds = [], []
    for nodes, degree in ((nodes * scale, degree) for nodes, degree in SHAPES):
        sources = random.integers(nodes, size=nodes * degree, dtype=np.int32)
        seconds.append(timer.seconds(np.arange(nodes + 1) * degree, sources, nodes, least=0.1))
        sizes.append((nodes, nodes * degree, 1))
    return dict(zip(("node_seconds", "edge_seconds", "fixed_seconds"), fit_costs(sizes, seconds), strict=True))


def _measure_link(transport: Transport, peer: int) -> dict[str, float]:
    transport.round_trip(peer, MESSAGE_BYTES[0])  # the first message opens the connection
    one_way = []
    for size in MESSAGE_BYTES:
        times = []
        for _ in range(3):
            start = now(transport.device)
            transport.round_trip(peer, size)
            times.append((now(transport.device) - start) / 2)
        one_way.append(statistics.median(times))
    # The largest message is mostly bandwidth and the smallest mostly latency, however noisy the rest is.
    latency, per_byte = fit_costs([(1, size) for size in MESSAGE_BYTES], one_way)
    return {"latency_seconds": latency, "bytes_per_second": 1 / (per_byte or one_way[-1] / MESSAGE_BYTES[-1])}


def fit_costs(sizes: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[float]:
    """The non-negative cost of each kind of unit, with the least relative error in `sizes @ costs = seconds`."""
    relative = np.array(sizes, np.float64) / np.array(seconds)[:, None]
    scale = relative.max(axis=0)
    return (nnls(relative / scale, np.ones(len(seconds)))[0] / scale).tolist()


def _typical_seconds(work: Callable[[], None], device: torch.device, least: float) -> float:
    """The median of three windows' means. A window spans several periods of a CPU quota, where one call may not."""
    work()  # builds the graph's transpose, and on a GPU compiles
    means = []
    for _ in range(3):
        start, calls = now(device), 0
        while calls == 0 or now(device) - start < least / 3:
            work()
            calls += 1
        means.append((now(device) - start) / calls)
    return statistics.median(means)
