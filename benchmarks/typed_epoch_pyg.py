"""PyG's side of `benchmarks.typed_epoch`: hgb-acm read from its tables, and `to_hetero(GraphSAGE)` on it."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.nn import functional
from torch_geometric import EdgeIndex
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.utils import coalesce, to_torch_csr_tensor

TARGET = "paper"
NODE_TYPES = ("author", "paper", "subject", "term")
EDGE_TYPES = {"paper_author": "author", "paper_cites_paper": "paper", "paper_subject": "subject", "paper_term": "term"}
FORMS = ("edge_index", "sorted EdgeIndex", "sparse CSR")


def relation(edge_type, is_reverse):
    """PyG's name for one way along an edge type, all of which start at a paper."""
    other = EDGE_TYPES[edge_type]
    return (other, f"rev_{edge_type}", TARGET) if is_reverse else (TARGET, edge_type, other)


class Acm:
    """Each type's nodes are in id order, as Halograph stores them."""

    def __init__(self, folder: Path):
        tables = {name: pq.read_table(folder / f"{name}.parquet").sort_by("id") for name in NODE_TYPES}
        self.sizes = {name: len(table) for name, table in tables.items()}
        self.features = {
            name: torch.from_numpy(np.stack(table["features"].to_numpy(zero_copy_only=False)))
            for name, table in tables.items()
            if "features" in table.column_names
        }
        self.edges = {}
        for name, other in EDGE_TYPES.items():
            table = pq.read_table(folder / f"{name}.parquet")
            ends = {"src": TARGET, "dst": other}
            index = np.stack([np.searchsorted(tables[kind]["id"], table[end]) for end, kind in ends.items()])
            self.edges[relation(name, False)] = torch.from_numpy(index)
            self.edges[relation(name, True)] = torch.from_numpy(index).flip(0)
        papers = tables[TARGET].to_pydict()
        self.train = torch.tensor([row for row, split in enumerate(papers["split"]) if split == "train"])
        self.classes = sorted(set(papers["label"]) - {None})
        self.labels = torch.tensor([self.classes.index(papers["label"][row]) for row in self.train])

    def adjacency(self, form):
        """The edges in one of `FORMS`, sorted by destination, with all that PyG can work out beforehand."""
        result = {}
        for key, index in self.edges.items():
            size, index = (self.sizes[key[0]], self.sizes[key[2]]), coalesce(index, sort_by_row=False)
            if form == "sorted EdgeIndex":
                index = EdgeIndex(index, sparse_size=size, sort_order="col").fill_cache_()
            elif form == "sparse CSR":
                with warnings.catch_warnings(action="ignore"):  # that torch's sparse tensors are in beta
                    index = to_torch_csr_tensor(index.flip(0), size=size[::-1])
            result[key] = index
        return result


def _only_for_target(model):
    """Cuts out of the traced model the last layer's work for the other node types, which no loss needs."""
    (output,) = (node for node in model.graph.nodes if node.op == "output")
    output.args = (output.args[0][TARGET],)
    model.graph.eliminate_dead_code()
    model.recompile()
    return model


class HeteroSage(torch.nn.Module):
    """A linear map of each type's features, or a learned vector for each node, and then the layers."""

    def __init__(self, data: Acm, hidden: int, layers: int, dropout: float):
        super().__init__()
        self.dropout = dropout
        self.maps = torch.nn.ModuleDict(
            {name: torch.nn.Linear(x.shape[1], hidden) for name, x in data.features.items()}
        )
        bare = [name for name in NODE_TYPES if name not in data.features]
        self.vectors = torch.nn.ParameterDict({name: 0.1 * torch.randn(data.sizes[name], hidden) for name in bare})
        sage = GraphSAGE(hidden, hidden, layers, len(data.classes), dropout=dropout)
        self.sage = _only_for_target(to_hetero(sage, (list(NODE_TYPES), list(data.edges))))

    def _dropped(self, x):
        return functional.dropout(x, self.dropout) if self.training and self.dropout else x

    def forward(self, features, adjacency):
        rows = {name: self.maps[name](self._dropped(x)) for name, x in features.items()} | dict(self.vectors.items())
        return self.sage({name: self._dropped(x) for name, x in rows.items()}, adjacency)


def trainer(data: Acm, model: HeteroSage, form: str, lr: float, weight_decay: float):
    """A function that trains one epoch."""
    adjacency = data.adjacency(form)
    adam = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, fused=True)

    def epoch():
        adam.zero_grad()
        loss = functional.cross_entropy(model.train()(data.features, adjacency)[data.train], data.labels)
        loss.backward()
        adam.step()
        return loss.item()

    return epoch
