"""Time the GPU kernels: each layer against PyG, sums against cuSPARSE, tiles on and off, and each ordering.

python -m benchmarks.gpu [--out FOLDER]

Every time is of a forward and a backward pass in float32, and results are compared before they are timed. The exit
status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch_geometric.nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from benchmarks import gpu_graphs, machine
from halograph.kernels import Graph, nn
from halograph.kernels.backend import Attention
from halograph.kernels.csr import Matrix
from halograph.kernels.gpu import (
    attention,
    backend,
    cusparse,
    extreme,
    guard,
    launch,
    spmm,
    tile_attention,
    tile_spmm,
    tiles,
)

ATTENTION_TARGET = 2.0  # times PyG, as each layer's geometric mean over the graphs
ATTENTION = ("GATConv", "GATv2Conv", "TransformerConv")
LAYERS = ("GCNConv", "SAGEConv", *ATTENTION)
LAYOUTS = ("neighbours", "features")
WIDTHS = (16, 47, 64, 256)
NO_GPU = "torch sees no CUDA GPU, and this needs one. Check nvidia-smi, and that {} has a CUDA build of torch, not {}."


def require_gpu():
    if not torch.cuda.is_available():
        sys.exit(NO_GPU.format(sys.executable, torch.__version__))
    return torch.device("cuda", torch.cuda.current_device())


def milliseconds(step, device, *, device_time=False):
    """The median of five rounds of five steps. On the CPU, where this only shows that the benchmark runs, one step.

    With `device_time` a round of three steps queues behind a busy GPU, so that Python's time to launch it is hidden.
    """
    if device.type == "cpu":
        started = time.perf_counter()
        step()
        return 1000 * (time.perf_counter() - started)
    for _ in range(3):  # compiles, self-checks and fills the caches
        step()
    rounds, steps = [], 3 if device_time else 5
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        if device_time:
            torch.cuda._sleep(50_000_000)  # clock cycles
        start.record()
        for _ in range(steps):
            step()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / steps)
    return statistics.median(rounds)


def costs(step, device):
    """A step's milliseconds with Python's time and without, and its peak megabytes beyond what was already held."""
    wall = milliseconds(step, device)
    if device.type == "cpu":
        return wall, wall, None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    return wall, milliseconds(step, device, device_time=True), round(peak / 1e6)


def require_close(got, expected, what):
    """By the norm: among millions of edges a few ties and kinks fall the other way, and change single gradients."""
    for ours, theirs in zip(got, expected, strict=True):
        if not (ours - theirs).norm() <= 5e-3 * theirs.norm():
            raise ArithmeticError(f"{what} disagree, so their times would mean nothing")


def _layer(library, name, shape):
    """Neither side adds self loops, which PyG would do again on every call."""
    (heads, channels), kind = shape, getattr(library, name)
    options = {"GCNConv": {"add_self_loops": False}, "SAGEConv": {"aggr": "max"}, "TransformerConv": {"heads": heads}}
    out_channels = channels if name in ATTENTION else heads * channels
    return kind(heads * channels, out_channels, **options.get(name, {"heads": heads, "add_self_loops": False}))


def _pyg_inputs(conv, edges, device):
    """PyG's ways to take a graph, prepared beforehand. On CUDA only its sums take a sparse matrix."""
    edge_index = edges.edge_index(device)
    if not isinstance(conv, pyg.GCNConv):
        return [(edge_index,)]
    conv.normalize, csr = False, edges.csr(device)
    weights = gcn_norm(edge_index, num_nodes=edges.nodes, add_self_loops=False)[1]
    matrix = torch.sparse_csr_tensor(csr.offsets, edge_index[0], weights, edges.matrix.shape, check_invariants=False)
    return [(edge_index, weights), (matrix,)]


def _training_step(conv, x, grad, *graph):
    def step():
        out = conv(x, *graph)
        return out.detach(), torch.autograd.grad(out, [x, *conv.parameters()], grad)[0]

    return step


def compare_layers(graphs, device, shape, names=LAYERS):
    for edges in graphs.values():
        graph = Graph.from_edge_index(edges.edge_index(device), edges.nodes).with_backend("gpu")
        x, grad = torch.randn(2, edges.nodes, shape[0] * shape[1], device=device)
        x = x.clone().requires_grad_()
        for name in names:
            theirs, ours = _layer(pyg, name, shape).to(device), _layer(nn, name, shape).to(device)
            ours.load_state_dict(theirs.state_dict())
            step, peers = _training_step(ours, x, grad, graph), []
            (ours_ms, ours_device_ms, ours_mb), results = costs(step, device), step()
            for inputs in _pyg_inputs(theirs, edges, device):
                try:
                    peer = _training_step(theirs, x, grad, *inputs)
                    require_close(results, peer(), f"our {name} and PyG's on {edges.name}")
                    peers.append(costs(peer, device))
                except torch.OutOfMemoryError:
                    continue
            # PyG gets its best of each cost, whichever input gave it.
            best = [None if None in cost else min(cost) for cost in zip(*peers, strict=True)]
            pyg_ms, pyg_device_ms, pyg_mb = best or ("out of memory", None, None)
            yield {
                "graph": edges.name,
                "layer": name,
                "ours ms": ours_ms,
                "PyG ms": pyg_ms,
                "speed-up": pyg_ms / ours_ms if peers else None,
                "ours device ms": ours_device_ms,
                "PyG device ms": pyg_device_ms,
                "device speed-up": pyg_device_ms / ours_device_ms if peers else None,
                "ours MB": ours_mb,
                "PyG MB": pyg_mb,
            }


def operators(csr, shape):
    """operator -> kernel -> a function that runs it forward and backward on the same numbers."""
    device, generator = csr.offsets.device, torch.Generator(csr.offsets.device).manual_seed(0)
    value, key, query, grad = (torch.randn(csr.num_rows, *shape, generator=generator, device=device) for _ in range(4))
    x, flat_grad, problem = value.flatten(1), grad.flatten(1), Attention("dot", value, key, query)
    scale = csr.degrees().clamp(min=1).float().rsqrt()
    matrix = Matrix(csr, None, scale, scale)

    def product(kernel, *layout):
        return lambda: (kernel.spmm(matrix, x, None, *layout), kernel.spmm(matrix.transposed, flat_grad, None, *layout))

    def maximum(layout):
        out, winners = extreme.extreme(csr, x, True, layout)
        return out, extreme.extreme_backward(csr, flat_grad, winners, layout)

    def attend(kernel, *layout):
        out, log_sum = kernel.attention(csr, problem, *layout)
        return out, *kernel.attention_backward(csr, problem, out, log_sum, grad, *layout, *layout)[:3]

    return {
        "SpMM": {
            **{layout: product(spmm, layout) for layout in LAYOUTS},
            "cuSPARSE": product(cusparse),
            "tiles": product(tile_spmm),
        },
        "max": {layout: lambda layout=layout: maximum(layout) for layout in LAYOUTS},
        "Transformer": {
            **{layout: lambda layout=layout: attend(attention, layout) for layout in LAYOUTS},
            "tiles": lambda: attend(tile_attention),
        },
    }


def _time_kernels(steps, device, what):
    expected = steps["neighbours"]()
    for name, step in steps.items():
        if name != "neighbours":
            require_close(step(), expected, f"the kernels {name} and neighbours for {what}")
    return {f"{name} ms": milliseconds(step, device, device_time=True) for name, step in steps.items()}


def compare_widths(graphs, device, widths):
    """The untiled sum, in the layout that the back end chooses, against cuSPARSE on a matrix assembled beforehand."""
    for edges in graphs.values():
        csr = edges.csr(device)
        layout = launch.layout_for(csr.num_rows, csr.num_edges)
        for width in widths:
            steps = operators(csr, (1, width))["SpMM"]
            require_close(steps[layout](), steps["cuSPARSE"](), f"Triton and cuSPARSE on {edges.name}")
            ours, theirs = (milliseconds(steps[name], device, device_time=True) for name in (layout, "cuSPARSE"))
            yield {
                "graph": edges.name,
                "width": width,
                "Triton ms": ours,
                "cuSPARSE ms": theirs,
                "speed-up": theirs / ours,
            }


def compare_tiles(graphs, device, shape):
    """Tiles are forced on every graph, which shows where the density threshold belongs."""
    if not backend.has_tf32(device):
        return
    for edges in graphs.values():
        csr = edges.csr(device)
        facts = {"graph": edges.name, "density": tiles.tiles_of(csr).density, "chosen": tiles.is_dense(csr)}
        for operator, steps in operators(csr, shape).items():
            if "tiles" in steps:
                times = _time_kernels(steps, device, f"{operator} on {edges.name}")
                untiled = min(ms for name, ms in times.items() if name != "tiles ms")
                yield {**facts, "operator": operator, **times, "speed-up": untiled / times["tiles ms"]}


def compare_orderings(edges, device, shape):
    for ordering, ordered in gpu_graphs.orderings(edges).items():
        for operator, steps in operators(ordered.csr(device), shape).items():
            steps.pop("tiles", None)
            times = _time_kernels(steps, device, f"{operator} in the order {ordering}")
            yield {"graph": edges.name, "ordering": ordering, "operator": operator, **times}


def targets(layers, tiled):
    """A target that could not be measured is missed."""
    for name in ATTENTION:
        ratios = [row["speed-up"] for row in layers if row["layer"] == name and row["speed-up"]]
        mean = statistics.geometric_mean(ratios) if ratios else None
        met = mean is not None and mean >= ATTENTION_TARGET
        yield {"target": f"{name} at least {ATTENTION_TARGET:g}x PyG", "speed-up": mean, "met": met}
    for operator in ("SpMM", "Transformer"):
        rows = [row for row in tiled if row["operator"] == operator and row["graph"].endswith(gpu_graphs.DENSE)]
        row = rows[0] if rows else {"graph": gpu_graphs.DENSE, "chosen": False, "speed-up": None}
        target = f"{operator} tiles are chosen and beat every untiled kernel on {row['graph']}"
        yield {"target": target, "speed-up": row["speed-up"], "met": row["chosen"] and row["speed-up"] > 1}


def table(title, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name) for name in names] for row in rows]
    text = [["" if c is None else f"{c:.3f}" if isinstance(c, float) else str(c) for c in line] for line in cells]
    lines = ["| " + " | ".join(line) + " |" for line in (names, ["---"] * len(names), *text)]
    return "\n".join([f"## {title}", "", *(lines if rows else ["Not run: this GPU has no tf32 tensor cores."]), ""])


def run(graphs, device, shape, folder, layers=LAYERS, widths=WIDTHS):
    """Prints each table as it is done, writes them all to `folder`, and returns whether every target was met."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU: these times mean nothing"
    sizes = "; ".join(f"{edges.name}: {edges.nodes:,} nodes, {edges.matrix.nnz:,} edges" for edges in graphs.values())
    header = [f"{name}; {machine.summary('torch', 'triton', 'torch-geometric')}", sizes]
    if any(edges.name != key for key, edges in graphs.items()):
        header.append("Generated graphs stand in for real ones: set HALOGRAPH_DATA to measure on those.")
    results, report = {"header": header}, ["\n\n".join(header) + "\n"]
    print(report[0], flush=True)
    folder.mkdir(parents=True, exist_ok=True)

    def record(title, rows):
        results[title] = list(rows)
        report.append(table(title, results[title]))
        print(report[-1], flush=True)
        (folder / "gpu.md").write_text("\n".join(report))
        (folder / "gpu.json").write_text(json.dumps(results, indent=1))
        return results[title]

    torch.manual_seed(0)
    against_pyg = record("Layers", compare_layers(graphs, device, shape, layers))
    record("Sums, device time", compare_widths(graphs, device, widths))
    tiled = record("Tiles, device time", compare_tiles(graphs, device, shape))
    record("Orderings, device time", compare_orderings(graphs[gpu_graphs.WEB], device, shape))
    return all(row["met"] for row in record("Targets", targets(against_pyg, tiled)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="where gpu.md and gpu.json go")
    folder = parser.parse_args().out
    warnings.simplefilter("error", guard.KernelFallbackWarning)
    device = require_gpu()
    if not run(gpu_graphs.load(), device, (4, 16), folder):
        sys.exit("A target was missed: see the last table.")


if __name__ == "__main__":
    main()
