"""Puts PyTorch Geometric models on our kernels. PyG is never imported for a program that has not imported it."""

import sys
import warnings
from dataclasses import dataclass
from typing import TypeVar

from torch.nn import Module

Model = TypeVar("Model", bound=Module)


@dataclass(frozen=True)
class LayerStatus:
    name: str  # as in `named_modules`
    kind: str
    reason: str | None  # why the layer takes PyG's own path

    @property
    def accelerated(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        state = "accelerated" if self.accelerated else f"on PyG's path: {self.reason}"
        return f"{self.name} ({self.kind}): {state}" if self.name else f"{self.kind}: {state}"


def _graph_layers(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    pyg = sys.modules.get("torch_geometric.nn")
    return [(name, layer) for name, layer in model.named_modules() if pyg and isinstance(layer, pyg.MessagePassing)]


def accelerate(model: Model) -> Model:
    """Runs the PyG layers in `model` on Halograph's kernels from now on, and returns `model`.

    The layers keep their classes, parameters and hooks. A call that the kernels cannot serve exactly takes PyG's own
    path, and `acceleration_report` says why.
    """
    attached = []
    for _, layer in _graph_layers(model):
        from halograph.kernels.pyg.forward import attach

        attached.append(attach(layer))
    if not any(attached):
        warnings.warn(
            f"accelerate changed nothing: this {type(model).__name__} has no PyG layer that Halograph has kernels for. "
            "acceleration_report(model) lists its layers",
            stacklevel=2,
        )
    return model


def acceleration_report(model: Module) -> list[LayerStatus]:
    """For each of PyG's message-passing layers in `model`, what its settings and its latest call say of its path."""
    report = []
    for name, layer in _graph_layers(model):
        from halograph.kernels.pyg.forward import reason_for_pyg_path

        report.append(LayerStatus(name, type(layer).__name__, reason_for_pyg_path(layer)))
    return report
