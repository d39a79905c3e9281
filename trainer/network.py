"""Runs a model's layers, adding what lies between them: dropout, precision and rows from other ranks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from halograph.kernels import Graph
from halograph.kernels.noise import dropout
from halograph.storage.model import WEIGHTS, ModelCard
from halograph.trainer.models import build_model
from halograph.trainer.streams import stream


class Network:
    def __init__(self, card: ModelCard, device: torch.device, seed: int = 0) -> None:
        self.card = card
        self.dtype: torch.dtype = getattr(torch, card.precision)  # of features and activations
        self.exact_dtype = torch.promote_types(self.dtype, torch.float32)  # of weights, logits and the loss
        model = build_model(card.transform.width, len(card.classes), card.settings, seed)
        self.model = model.to(device, self.exact_dtype)
        self.layers: list[nn.Module] = list(cast(nn.ModuleList, self.model.layers))
        self._device = device
        self._seed = seed

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        network = cls(ModelCard.open(folder), device)
        network.load_weights(folder)
        return network

    def load_weights(self, folder: Path) -> None:
        self.model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's state, on the CPU."""
        return {name: value.to("cpu", copy=True).contiguous() for name, value in self.model.state_dict().items()}

    def layer(self, index: int, x: Tensor, graph: Graph, step: int | None = None) -> Tensor:
        """One layer on the sources' rows `x`: as in training step `step`, or without dropout if that is None."""
        self.layers[index].train(step is not None)
        if step is not None and self.card.settings.dropout > 0:
            masks = stream(self._seed, "dropout", step, index)
            x = dropout(x, graph.keys, self.card.settings.dropout, masks, backend=graph.backend)
        if step is not None:
            graph = graph.with_stream(stream(self._seed, "attention", step, index))
        with torch.autocast(self._device.type, self.dtype, enabled=self.dtype != self.exact_dtype):
            out: Tensor = self.layers[index]((x, x[: graph.num_dst]), graph)
        if index < len(self.layers) - 1:
            return out.to(self.dtype)
        if out.shape != (graph.num_dst, len(self.card.classes)):
            raise ValueError(
                f"the last layer gave shape {tuple(out.shape)}, not one row for each of {graph.num_dst} "
                f"destinations and one column for each of {len(self.card.classes)} classes"
            )
        return out.to(self.exact_dtype)

    def logits(
        self, x: Tensor, graphs: Sequence[Graph], step: int | None, between: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """All layers. `between` turns one layer's output into the next one's sources, where they are not the same."""
        for index, graph in enumerate(graphs):
            x = self.layer(index, between(x) if between and index else x, graph, step)
        return x
