"""Halograph's three models on DGL's layers and operators, starting from the same weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halograph.kernels.dgl_backend import require_dgl

dgl = require_dgl()
# From our parameters' names to those of DGL's layers.
NAMES = {
    "gcn": {"lin.weight": "lin.weight", "bias": "lin.bias"},
    "sage": {"lin_l.weight": "fc_neigh.weight", "lin_l.bias": "fc_self.bias", "lin_r.weight": "fc_self.weight"},
    "gat": {"lin.weight": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r", "bias": "bias"},
}


class Gcn(nn.Module):
    """DGL's GraphConv would normalise by the block's degrees, which is another model. This also aggregates first."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, outputs)

    def forward(self, block: Any, x: Tensor, degrees: Tensor) -> Tensor:
        targets, scale = block.num_dst_nodes(), (degrees + 1).rsqrt()[:, None]
        x, left_out = x * scale, (degrees[:targets] / block.in_degrees().clamp(min=1))[:, None]
        return self.lin(torch.addcmul(x[:targets], dgl.ops.copy_u_sum(block, x), left_out) * scale[:targets])


class Model(nn.Module):
    def __init__(self, kind: str, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.kind, self.layers = kind, nn.ModuleList()
        for index in range(3):
            prefix = f"layers.{index}.{'conv.' * (index < 2)}"
            state = {theirs: weights[prefix + ours] for ours, theirs in NAMES[kind].items()}
            outputs, inputs = next(iter(state.values())).shape
            if kind == "gat":
                _, heads, width = state["attn_l"].shape
                layer = dgl.nn.GATConv(inputs, width, heads, allow_zero_in_degree=True)
            else:
                layer = Gcn(inputs, outputs) if kind == "gcn" else dgl.nn.SAGEConv(inputs, outputs, "mean")
            layer.load_state_dict(state)
            self.layers.append(layer)

    def forward(self, blocks: Sequence[Any], x: Tensor, degrees: Tensor) -> Tensor:
        for layer, block in zip(self.layers, blocks, strict=True):
            x = layer(block, x, degrees[: len(x)]) if self.kind == "gcn" else layer(block, x).flatten(1)
            if layer is not self.layers[-1]:
                x = nn.functional.elu(x) if self.kind == "gat" else x.relu()
        return x


def with_loops(block: Any) -> Any:
    """GAT attends to each node itself as well."""
    own = torch.arange(block.num_dst_nodes())
    edges = tuple(torch.cat([ends, own]) for ends in block.edges())
    return dgl.create_block(edges, block.num_src_nodes(), block.num_dst_nodes())
