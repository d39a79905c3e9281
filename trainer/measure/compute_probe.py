"""Measurements that need a rank: the job's model on this device, and the candidate orderings."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from halograph.kernels import Graph
from halograph.kernels.backend import is_gpu
from halograph.kernels.graph import GraphTypes, WholeGraph
from halograph.kernels.nn.arguments import block_rows
from halograph.kernels.noise import dropout
from halograph.storage.graph import StoredGraph
from halograph.storage.model import Inputs
from halograph.storage.settings.job import MODEL_TYPES, ModelSettings
from halograph.storage.topology import Topology
from halograph.trainer.cost.load import LayerLoad
from halograph.trainer.cost.probes import BLOCK_NARROWING, BLOCK_SHAPES, SHAPES, timed_nodes
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import CopyStream, now, plannable_memory, staging
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.model.encoders import PROJECTION, build_encoder
from halograph.trainer.sampled.sampler import Block, Sampler

TIMED_EDGES = 8 << 20  # the most that an ordering is timed on
RUN_NODES = 4096
UPLOADED_BYTES = 32 << 20
# Its layers are all calls and no work, as the trainer's own fixed costs are, whatever the job's model.
PLAIN = Workload(ModelSettings(type="gcn", layers=2, hidden=16, dropout=0.0), 16, 16, "float32", "native")


@dataclass(frozen=True)
class Timer:
    """Times the job's model, forward and backward. A user's class may do anything, so GraphSAGE stands in for it."""

    workload: Workload
    device: torch.device

    def step(self, blocks: Sequence[Block]) -> Callable[[], None]:
        """One pass of all layers, over a block each."""
        workload, settings = self.workload, self.workload.model
        dtype, inputs = getattr(torch, workload.precision), workload.inputs
        made = {id(block): self._graph(block) for block in blocks}  # layers on one graph share its transpose
        graphs, num_src = [made[id(block)] for block in blocks], len(blocks[0].nodes)
        exact_dtype = torch.promote_types(dtype, torch.float32)
        if settings.type not in MODEL_TYPES:
            around = {"dropout": settings.dropout, "projection": settings.projection, "head": settings.head}
            settings = ModelSettings(type="sage", layers=settings.layers, hidden=settings.width, **around)  # type: ignore[arg-type]
            inputs = replace(inputs, edge_width=0)
        model = build_encoder(workload.features, workload.outputs, settings, 0, inputs).to(self.device, exact_dtype)
        features = torch.randn(num_src, workload.first_width, device=self.device, dtype=dtype)
        are_learned = inputs.vector_width > 0 or workload.is_typed
        features.requires_grad_(are_learned or (settings.layers == 1 and not settings.projection))

        def forward_and_backward() -> None:
            x = features
            projection = [model.get_submodule(PROJECTION)] if settings.projection and not workload.is_typed else []
            layers = [*projection, *cast(nn.ModuleList, model.layers)]
            for layer, graph in zip(layers, graphs[: len(projection)] + graphs, strict=True):
                x = dropout(x, graph.keys, settings.dropout, 0, backend=graph.backend)
                with torch.autocast(self.device.type, dtype, enabled=dtype != exact_dtype):
                    x = layer(x) if layer in projection else layer(block_rows(x, graph), graph.with_stream(0))
                x = x.to(dtype)
            x.square().sum().backward()  # giving `backward` a gradient would import SymPy
            model.zero_grad()
            features.grad = None

        return forward_and_backward

    def _graph(self, block: Block) -> Graph:
        inputs, edges, dtype = self.workload.inputs, len(block.sources), getattr(torch, self.workload.precision)
        of_edges = torch.randn(edges, inputs.edge_width, dtype=dtype) if inputs.edge_width else None
        types = _random_types(inputs, len(block.nodes), edges) if inputs.message_types else None
        return _graph(block, of_edges, types).to(self.device).with_backend(self.workload.backend)


def measure_worker(timer: Timer, transport: Transport, machines: Sequence[str]) -> dict[str, Any]:
    """This rank's speeds, and its memory if it has a GPU. `machines` names each rank's host. A collective."""
    device, workload = timer.device, timer.workload
    largest = timed_nodes(workload, is_gpu(device))
    shapes, sampled = BLOCK_SHAPES if workload.on_blocks else SHAPES, largest // 2
    trials = [random_blocks(workload, int(largest * share), degree) for share, degree in shapes]
    steps = [timer.step(blocks) for blocks in trials]
    steps += [_sampling_step(sampled), Timer(PLAIN, device).step(random_blocks(PLAIN, 64, 4))]
    for step in steps:
        step()  # builds the graph's transpose, and on a GPU compiles

    # Workers on one machine take turns, or the scheduler's luck would pass for a difference in speed.
    turns = [machines[:rank].count(machine) for rank, machine in enumerate(machines)]
    transport.barrier()
    for turn in range(max(turns) + 1):
        if turn == turns[transport.rank]:
            seconds = _typical_seconds(steps, device, least=0.1 if max(turns) else 0.25)
        transport.barrier()
    # In training they run together, and share the machine's cores, caches and memory bus.
    crowding = _typical_seconds(steps[3:4], device, least=0.3)[0] / seconds[3] if max(turns) else 1.0
    by_rank = transport.gather(torch.tensor([crowding])).numpy()
    mine = [machine == machines[transport.rank] for machine in machines]
    crowding = max(1.0, float(by_rank[mine].mean())) if sum(mine) > 1 else 1.0

    is_fused = workload.backend == "native" and not is_gpu(device)
    sizes = [(*_work(workload, blocks, is_fused), len(workload.layers)) for blocks in trials]
    costs = np.array(fit_costs(sizes, seconds[:4]))
    # A kind of work too slight to show in the timings is not free on a graph that has far more of it.
    dense, sparse, fixed = np.maximum(costs, 0.02 * (np.array(seconds[:4])[:, None] / sizes).min(axis=0)) * crowding
    speed = {
        "dense_speed": 1 / dense,
        "sparse_speed": 1 / sparse,
        "sample_speed": sampled * 10 / seconds[4] / crowding,
        "fixed_seconds": fixed,
        "plain_seconds": seconds[5] / PLAIN.model.layers * crowding,
    }
    if not is_gpu(device):
        return {"speed": speed, "gpu_bytes": None}
    upload_speed = UPLOADED_BYTES / _typical_seconds([_uploading_step(device)], device, least=0.1)[0]
    return {"speed": {**speed, "upload_speed": upload_speed}, "gpu_bytes": plannable_memory(device)}


def measure_orderings(timer: Timer, graph: Path, orders: dict[str, NDArray[np.int32]]) -> dict[str, float]:
    """Seconds of a hidden layer on the whole graph under each ordering; on a large graph, scaled up from samples."""
    stored, model = StoredGraph.open(graph), timer.workload.model
    width = model.hidden * model.heads
    bare = replace(model, layers=1, dropout=0.0, projection=False, head=False, label_inputs=False)
    one_layer = replace(timer.workload, model=bare, features=width, outputs=width)
    sampler = Sampler(stored.topology(), stored.keys())
    sampled_runs = np.arange(stored.num_nodes) // RUN_NODES % (stored.num_edges // TIMED_EDGES + 1) == 0
    seconds = {}
    for method, order in orders.items():
        block = sampler.block(order[sampled_runs])
        position_of = np.empty_like(order)
        position_of[order] = np.arange(len(order))
        block = replace(block, nodes=position_of[block.nodes]).with_sorted_sources()
        step = Timer(one_layer, timer.device).step([block])
        step()
        [taken] = _typical_seconds([step], timer.device, least=0.3)
        seconds[method] = taken * (stored.num_edges + stored.num_nodes) / (len(block.sources) + block.num_dst)
    return seconds


def fit_costs(sizes: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[float]:
    """The non-negative cost of each kind of unit, with the least relative error in `sizes @ costs = seconds`."""
    relative = np.array(sizes, np.float64) / np.array(seconds)[:, None]
    scale = relative.max(axis=0)
    # With three kinds, trying each set of them is exact, and spares every rank the 50 MB that SciPy takes.
    masks = itertools.product((0, 1), repeat=len(scale))
    fits = (np.linalg.lstsq(relative / scale * mask, np.ones(len(seconds)))[0] * mask / scale for mask in masks)
    return min((fit for fit in fits if (fit >= 0).all()), key=lambda fit: np.square(relative @ fit - 1).sum()).tolist()


def _graph(block: Block, edge_features: torch.Tensor | None = None, types: GraphTypes | None = None) -> Graph:
    whole = WholeGraph(torch.full((len(block.nodes),), 2.0, dtype=torch.float64))
    csr = torch.from_numpy(block.offsets), torch.from_numpy(block.sources), len(block.nodes)
    return Graph.from_csr(*csr, whole=whole, edge_features=edge_features, types=types)


def _random_types(inputs: Inputs, nodes: int, edges: int) -> GraphTypes:
    """Of all message types but the last, which is for unseen ones. `Layer.runs` expects that."""
    draw = np.random.default_rng(0).integers
    of_nodes, of_edges = (
        draw(max(len(inputs.type_widths), 1), size=nodes),
        draw(max(inputs.message_types - 1, 1), size=edges),
    )
    return GraphTypes(torch.from_numpy(of_nodes), torch.from_numpy(of_edges))


def random_blocks(workload: Workload, nodes: int, degree: int) -> list[Block]:
    """One for each layer, the first of which has so many sources."""
    if not workload.on_blocks:
        return [_random_block(nodes, nodes, degree)] * len(workload.layers)
    sizes = [max(nodes // BLOCK_NARROWING**layer, 1) for layer in range(len(workload.layers) + 1)]
    return [_random_block(sources, targets, degree) for sources, targets in itertools.pairwise(sizes)]


def _random_block(num_src: int, num_dst: int, degree: int) -> Block:
    sources = np.random.default_rng(0).integers(num_src, size=num_dst * degree, dtype=np.int32)
    return Block(np.arange(num_src, dtype=np.int32), np.arange(num_dst + 1) * degree, sources, None, None)


def _sampling_step(nodes: int) -> Callable[[], None]:
    """Ten neighbours for each node, as far as a graph that a layer could take."""
    whole = _random_block(nodes, nodes, 96)
    sampler = Sampler(Topology(whole.offsets, whole.sources), np.arange(nodes))

    def sample() -> None:
        _graph(sampler.block(whole.nodes, 10))

    return sample


def _uploading_step(device: torch.device) -> Callable[[], None]:
    """Gathers rows of 512 bytes in host memory, and sends them to the GPU."""
    table, copies = torch.ones(UPLOADED_BYTES // 512, 128), CopyStream(device)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(table)))

    def gather_and_upload() -> None:
        copies.upload(torch.index_select(table, 0, order, out=staging(device, table.shape, table.dtype)))

    return gather_and_upload


def _work(workload: Workload, blocks: Sequence[Block], is_fused: bool) -> tuple[float, float]:
    """Dense and sparse, of one step."""
    total = np.zeros(2)
    for layer, block in zip(workload.layers, blocks, strict=True):
        sources, targets, edges = np.array([[len(block.nodes)], [block.num_dst], [len(block.sources)]], np.float64)
        work, counts = layer.work(layer.projects_first(sources, targets, edges)), LayerLoad(sources, targets, edges)
        dense = sources * work.source + targets * work.target + edges * work.edge_dense + layer.runs(counts) * work.run
        total += np.concatenate([dense, edges * work.edge]) * (layer.share_on_block(counts) if is_fused else 1.0)
    return float(total[0]), float(total[1])


def _typical_seconds(steps: Sequence[Callable[[], None]], device: torch.device, least: float) -> list[float]:
    """For each step the median of three windows' means. A window spans several periods of a CPU quota.

    The steps take turns, so that a passing disturbance spoils one window of each rather than all of one.
    """
    means: list[list[float]] = [[] for _ in steps]
    for _ in range(3):
        for step, found in zip(steps, means, strict=True):
            start, calls = now(device), 0
            while calls == 0 or now(device) - start < least / 3:
                step()
                calls += 1
            found.append((now(device) - start) / calls)
    return [statistics.median(found) for found in means]
