"""Time the trainer's whole epochs on one GPU, in both modes, beside the same model in PyG.

python -m benchmarks.gpu_epochs [--out FOLDER] [--tiny]

An epoch is its training steps and then validation. Before any time is taken, PyG gets our weights and must give our
outputs. `--tiny` runs on the CPU, and only shows that the benchmark runs.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch.nn import functional

from benchmarks import machine
from benchmarks.gpu import require_close, require_gpu
from halograph.kernels.gpu.guard import KernelFallbackWarning
from halograph.storage.graph import TRAIN, VAL
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings
from halograph.trainer.device import now
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.loop import fit
from halograph.trainer.sampled.batches import Batches
from halograph.trainer.work import prepare
from tests.support.planned import job_on, plan, write_tables

MODELS = {"gcn": {"hidden": 128}, "sage": {"hidden": 128}, "gat": {"hidden": 32, "heads": 4}}
CASES = [*(("full", name) for name in MODELS), ("sampled", "sage"), ("sampled", "gat")]
LAYERS, DROPOUT = 3, 0.5
BATCHES = {"batch_size": 1024, "fanouts": (15, 10, 5)}
WARM_EPOCHS, TIMED_EPOCHS = 2, {"full": 20, "sampled": 3}
REAL_GRAPHS = ("amazon-photo", "tolokers")
GENERATED = {"nodes": 500_000, "degree": 20, "width": 128, "classes": 16, "training": 0.1}


class EpochClock(Events):
    """Notes when each epoch ends."""

    def __init__(self):
        super().__init__()
        self.ends = []

    def send(self, kind, **details):
        if kind == "epoch":
            self.ends.append(time.perf_counter())


class PygModel(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.activation = functional.elu if ours.card.settings.type == "gat" else functional.relu
        self.convs = torch.nn.ModuleList()
        for layer in ours.layers:
            conv = getattr(layer, "conv", layer)
            options = {
                "gcn": {"cached": True},
                "sage": {},
                "gat": {"heads": getattr(conv, "heads", 1), "dropout": DROPOUT, "add_self_loops": False},
            }[ours.card.settings.type]
            self.convs.append(getattr(pyg, type(conv).__name__)(conv.in_channels, conv.out_channels, **options))
            self.convs[-1].load_state_dict(conv.state_dict())

    def forward(self, x, edges, targets=None):
        """`edges` has an entry for each layer, and on blocks `targets` says how many rows each layer gives."""
        for index, conv in enumerate(self.convs):
            x = functional.dropout(x, DROPOUT, self.training)
            x = conv(x if targets is None else (x, x[: targets[index]]), edges[index])
            x = self.activation(x) if index < len(self.convs) - 1 else x
        return x


def edge_index_of(block, with_loops):
    """GAT's loops are added here, as PyG would add them again in every call."""
    sources, targets = block.sources, np.repeat(np.arange(block.num_dst), np.diff(block.offsets))
    if with_loops:
        others, loops = sources != targets, np.arange(block.num_dst)
        sources, targets = np.concatenate([sources[others], loops]), np.concatenate([targets[others], loops])
    return torch.from_numpy(np.stack([sources, targets]))


def pyg_forms(part, name):
    """The whole graph in each form that PyG's layer takes. GCN caches its own normalisation, loops included."""
    edge_index = edge_index_of(part.sampler.block(part.owned), name == "gat").to(part.device)
    yield edge_index
    if name != "gat":
        ones, size = torch.ones(edge_index.shape[1], device=part.device), (len(part.owned),) * 2
        # On a sparse matrix, PyG's GCN would add a second loop to a node that has one.
        kept = edge_index[0] != edge_index[1] if name == "gcn" else ones.bool()
        yield torch.sparse_coo_tensor(edge_index.flip(0)[:, kept], ones[kept], size).coalesce().to_sparse_csr()


def pyg_blocks(part, train, name, epoch, ahead):
    """Our sampler's blocks, made on another thread. PyG's own loader needs packages that PyPI does not have."""
    batches = Batches(part, train, LAYERS)

    def sample(step):
        drawn = batches.sample(step)
        tensors = [torch.from_numpy(drawn.blocks[0].nodes), torch.from_numpy(drawn.batch.seeds)]
        tensors += [edge_index_of(block, name == "gat") for block in drawn.blocks]
        return [x.pin_memory() if part.device.type == "cuda" else x for x in tensors], [b.num_dst for b in drawn.blocks]

    steps = range(epoch * batches.steps_per_epoch, (epoch + 1) * batches.steps_per_epoch)
    for tensors, targets in ahead.map(sample, steps):
        nodes, seeds, *edges = (tensor.to(part.device, non_blocking=True) for tensor in tensors)
        yield nodes, seeds, edges, targets


def pyg_epochs(part, ours, x, graph, train, expected):
    """Seconds of each epoch's steps, and of the whole. All features, labels and the whole graph are on the GPU."""
    model, name = PygModel(ours).to(part.device), ours.card.settings.type
    labels, training, validation = (
        part.tensor(a.astype(np.int64)) for a in (part.labels, *map(part.owned_in, (TRAIN, VAL)))
    )
    optimiser = torch.optim.Adam(model.parameters(), train.lr, weight_decay=train.weight_decay, fused=True)

    @torch.no_grad()
    def validate():
        return model.eval()(x, [graph] * LAYERS)[validation]

    def update(outputs, seeds):
        optimiser.zero_grad()
        functional.cross_entropy(outputs, labels[seeds]).backward()
        optimiser.step()

    require_close([validate()], [expected], "PyG's outputs and ours")
    with ThreadPoolExecutor(1) as ahead:
        for epoch in range(train.epochs):
            began = now(part.device)
            model.train()
            if train.mode == "full":
                update(model(x, [graph] * LAYERS)[training], training)
            else:
                for nodes, seeds, edges, targets in pyg_blocks(part, train, name, epoch, ahead):
                    update(model(x.index_select(0, nodes), edges, targets), seeds)
            trained = now(part.device)
            (validate().argmax(1) == labels[validation]).sum().item()
            yield trained - began, time.perf_counter() - began


def compare(assignment, device):
    """Median milliseconds. PyG's are those of its faster form of the graph."""
    clock, train = EpochClock(), assignment.train
    part = Part(assignment, Transport(device, clock))
    model, mode = prepare(assignment, train, part)
    history = fit(model, part, mode, train, None, None).history
    ours = [(record["seconds"], whole) for record, whole in zip(history[1:], np.diff(clock.ends), strict=True)]
    expected = torch.cat(list(mode.embed(part.owned_in(VAL))))

    def medians(epochs):
        return (1000 * np.median(list(epochs)[WARM_EPOCHS - train.epochs :], axis=0)).tolist()

    forms = pyg_forms(part, model.card.settings.type)
    theirs = [medians(pyg_epochs(part, model, mode.features.owned, graph, train, expected)) for graph in forms]
    return {"ours": medians(ours), "pyg": np.min(theirs, axis=0).tolist(), "edges": part.topology.num_edges}


def graphs(folder, tiny):
    for name in () if tiny else REAL_GRAPHS:
        source = Path(os.environ.get("HALOGRAPH_DATA", "absent"), "graphs", name)
        if source.is_dir():
            edges = EdgeSettings(path=str(source / "edges.parquet"), undirected=True)
            yield name, DataSettings(edges=edges, nodes=NodeSettings(path=str(source / "nodes.parquet")))
    yield "generated", write_tables(folder / "tables", **{**GENERATED, **({"nodes": 200} if tiny else {})})


def line_of(row):
    (steps, whole), (pyg_steps, pyg_whole) = row["ours"], row["pyg"]
    times = f"{steps:.1f} | {pyg_steps:.1f} | {whole:.1f} | {pyg_whole:.1f} | {pyg_whole / whole:.2f}x"
    return f"| {row['graph']} | {row['edges']:,} | {row['mode']} | {row['model']} | {times} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a folder for epochs.md and epochs.json")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device = torch.device("cpu") if options.tiny else require_gpu()
    warnings.simplefilter("error", KernelFallbackWarning)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    card = "no GPU" if options.tiny else torch.cuda.get_device_name(device)
    lines = [
        f"{card}; {machine.summary('torch', 'triton', 'torch-geometric')}. Milliseconds.\n",
        "| graph | edges | mode | model | steps | PyG's steps | whole epoch | PyG's whole epoch | speed-up |",
        "|---|--:|---|---|--:|--:|--:|--:|--:|",
    ]
    print(*lines, sep="\n")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for graph, data in graphs(Path(scratch), options.tiny):
            for mode, name in CASES:
                model = {"type": name, "layers": LAYERS, "dropout": DROPOUT, **MODELS[name]}
                epochs = WARM_EPOCHS + (1 if options.tiny else TIMED_EPOCHS[mode])
                job = job_on(data, model, {"mode": mode, "epochs": epochs, **BATCHES})
                assignment = plan(job, Path(scratch), 1, gpu=not options.tiny).assignment
                rows.append({"graph": graph, "mode": mode, "model": name, **compare(assignment, device)})
                lines.append(line_of(rows[-1]))
                print(lines[-1], flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "epochs.md").write_text("\n".join(lines) + "\n")
        (options.out / "epochs.json").write_text(json.dumps({"machine": lines[0].strip(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
