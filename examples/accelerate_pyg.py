"""Trains an ordinary PyG model twice, without and with `accelerate`, and prints the time and loss of each."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GATv2Conv

from halograph.kernels import accelerate, acceleration_report

LAYERS = {"gat": GATConv, "gatv2": GATv2Conv}


class Model(torch.nn.Module):
    def __init__(self, layer, features, classes):
        super().__init__()
        self.first = layer(features, 16, heads=4)
        self.second = layer(64, classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def train(data, layer, epochs, accelerated):
    torch.manual_seed(0)
    model = Model(layer, data.num_features, int(data.y.max()) + 1).to(data.x.device)
    if accelerated:
        accelerate(model)  # the one line
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data.x, data.edge_index), data.y, ignore_index=-1)
        loss.backward()
        optimizer.step()
        last_loss = loss.item()
        seconds.append(time.perf_counter() - start)
    return model, statistics.median(seconds), last_loss


def read_graph(folder):
    """The rows of nodes.parquet (features, label) are nodes 0, 1, ... of edges.parquet (src, dst)."""
    nodes, edges = pq.read_table(folder / "nodes.parquet"), pq.read_table(folder / "edges.parquet")
    x = torch.tensor(np.stack(nodes["features"].to_numpy()), dtype=torch.float32)
    edge_index = torch.tensor(np.stack([edges["src"], edges["dst"]]), dtype=torch.int64)
    return Data(x, edge_index, y=torch.tensor(nodes["label"].fill_null(-1).to_numpy(), dtype=torch.int64))


def random_graph(nodes, degree=50, classes=4):
    """Noisy features, and edges that all stay within a class."""
    torch.manual_seed(0)
    y = torch.arange(nodes) % classes
    sources = torch.randint(nodes, (nodes * degree,))
    destinations = torch.randint(nodes // classes, sources.shape) * classes + y[sources]
    return Data(torch.randn(nodes, 32) + 0.2 * torch.randn(classes, 32)[y], torch.stack([sources, destinations]), y=y)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="with nodes.parquet and edges.parquet")
    parser.add_argument("--nodes", type=int, default=5000, help="of the random graph that is used without a folder")
    parser.add_argument("--layer", choices=LAYERS, default="gatv2")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    data = (read_graph(options.folder) if options.folder else random_graph(options.nodes)).to(options.device)
    for name, accelerated in (("plain PyG", False), ("accelerated", True)):
        model, seconds, loss = train(data, LAYERS[options.layer], options.epochs, accelerated)
        print(f"{name}: {seconds * 1000:.0f} ms an epoch, last loss {loss:.4f}")
    print(*acceleration_report(model), sep="\n")


if __name__ == "__main__":
    main()
