"""Train each of the six models briefly on a GPU, and require that it learns, and keeps to the reference's losses.

python -m benchmarks.gpu_training
"""

import copy
import sys
import warnings

import torch
from torch.nn.functional import cross_entropy, elu

from benchmarks.gpu import require_gpu
from halograph.kernels import Graph, nn, noise
from halograph.kernels.gpu.guard import KernelFallbackWarning

CLASSES = 4
DROPOUT = 0.2
MODELS = {
    "gcn": lambda width: nn.GCNConv(width, width),
    "sage": lambda width: nn.SAGEConv(width, width, aggr="max"),
    "gin": lambda width: nn.GINConv(
        torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.LayerNorm(width)), train_eps=True
    ),
    "gat": lambda width: nn.GATConv(width, width // 2, heads=2, dropout=DROPOUT),
    "gatv2": lambda width: nn.GATv2Conv(width, width // 2, heads=2, dropout=DROPOUT),
    "transformer": lambda width: nn.TransformerConv(width, width // 2, heads=2, dropout=DROPOUT),
}
# How far the first five losses may be from the reference's. Later ones drift apart, as any two orders of summing do.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2}


def planted(nodes, width, device):
    """Noisy features, and 30 edges a node, from its own class. Some rows and columns are hubs."""
    labels = torch.arange(nodes) % CLASSES
    src, dst = (torch.rand(2, min(30, nodes // 4) * nodes) ** 2 * nodes).long()
    x = torch.randn(CLASSES, width)[labels] + torch.randn(nodes, width)
    edge_index = torch.stack([src - src % CLASSES + labels[dst], dst])
    return Graph.from_edge_index(edge_index.to(device), nodes), x.to(device), labels.to(device)


def losses(model, graph, x, labels, dtype, steps):
    model, history = copy.deepcopy(model), []
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps):
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            hidden = x.to(dtype)
            for depth, layer in enumerate(model[:-1]):
                stream = step * len(model) + depth
                hidden = noise.dropout(hidden, graph.keys, DROPOUT, stream, backend=graph.backend)
                hidden = elu(layer(hidden, graph.with_stream(stream)))
            loss = cross_entropy(model[-1](hidden).float(), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(loss.item())
    return history


def faults(device, *, names=tuple(MODELS), dtypes=tuple(TOLERANCES), nodes=6000, width=32, layers=2, steps=30):
    """Prints each run, and yields what is wrong with it."""
    torch.manual_seed(0)
    graph, x, labels = planted(nodes, width, device)
    for name in names:
        model = torch.nn.Sequential(*(MODELS[name](width) for _ in range(layers)), torch.nn.Linear(width, CLASSES))
        for dtype in dtypes:
            ours = losses(model.to(device), graph.with_backend("gpu"), x, labels, dtype, steps)
            theirs = losses(model, graph.with_backend("reference"), x, labels, dtype, min(5, steps))
            gap = (torch.tensor(ours[:5]) - torch.tensor(theirs)).abs().max().item()
            print(f"{name}, {dtype}: loss {ours[0]:.3f} to {ours[-1]:.3f}, {gap:.1e} off the reference", flush=True)
            if not gap <= TOLERANCES[dtype]:
                yield f"{name} in {dtype} is {gap:.1e} off the reference's losses"
            if not ours[-1] < ours[0] / 2:
                yield f"{name} in {dtype} did not halve its loss"


if __name__ == "__main__":
    warnings.simplefilter("error", KernelFallbackWarning)
    sys.exit("\n".join(faults(require_gpu())) or None)
