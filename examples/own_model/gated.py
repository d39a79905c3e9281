"""A model of your own: each node learns how much to trust its neighbours over itself."""

import torch
from torch import Tensor, nn

from halograph.kernels import Graph
from halograph.kernels.nn import SAGEConv
from halograph.storage.settings import ModelSettings


class GatedLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, last: bool) -> None:
        super().__init__()
        self.neighbours = SAGEConv(inputs, outputs, root_weight=False)
        self.own = nn.Linear(inputs, outputs)
        self.gate = nn.Linear(2 * outputs, 1)
        # LayerNorm, not BatchNorm, whose statistics would depend on which nodes share a worker.
        self.finish = nn.Identity() if last else nn.Sequential(nn.LayerNorm(outputs), nn.ReLU())

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        """`x` is the rows of the graph's sources and of its destinations. Returns a row for each destination."""
        heard, own = self.neighbours(x, graph), self.own(x[1])
        trust = self.gate(torch.cat([heard, own], dim=1)).sigmoid()
        return self.finish(trust * heard + (1 - trust) * own)


class GatedSage(nn.Module):
    """Halograph calls `layers` one by one. Between them it applies dropout and brings rows from other workers."""

    def __init__(self, in_features: int, classes: int, settings: ModelSettings) -> None:
        super().__init__()
        widths = [in_features, *[settings.hidden] * (settings.layers - 1), classes]
        self.layers = nn.ModuleList(
            GatedLayer(widths[index], widths[index + 1], last=index == settings.layers - 1)
            for index in range(settings.layers)
        )
