"""The one attribute that `accelerate` sets on a layer: a `forward` that chooses between our kernels and PyG's path."""

import functools
import types
from typing import Any

import torch
import torch_geometric

from halograph.kernels.checks import is_exporting
from halograph.kernels.pyg import obstacles
from halograph.kernels.pyg.layers import PLANS, PYG_VERSION

OLDEST_PYG = (2, 7)
_OF_A_METHOD = ("__closure__", "__code__", "__defaults__", "__func__", "__globals__", "__kwdefaults__", "__self__")


class Forward:
    """Pickles of accelerated models name this class.

    To anything that inspects it, it looks like the layer's own method. So `torch.jit.script` compiles PyG's source.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.latest_reason: str | None = None
        functools.update_wrapper(self, type(layer).forward.__get__(layer))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        reason = obstacles.in_context() or obstacles.in_layer(layer)
        if reason is None:
            # A plan only checks and converts. So PyG can still take over, and raises its own errors for bad input.
            try:
                compute = PLANS[type(layer)](layer, *args, **kwargs)
            except (IndexError, TypeError, ValueError) as error:
                reason = error.args[0]
        if not is_exporting():
            self.latest_reason = reason
        return compute() if reason is None else type(layer).forward(layer, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType  # the `inspect` module finds the source only of what passes for a method

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        return getattr(self.__dict__["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.layer,)


def _cannot_attach(layer: torch.nn.Module) -> str | None:
    kind = type(layer)
    if PYG_VERSION < OLDEST_PYG:
        return f"PyG {torch_geometric.__version__} is older than {'.'.join(map(str, OLDEST_PYG))}"
    if kind not in PLANS:
        parent = next((base.__name__ for base in kind.__mro__ if base in PLANS), None)
        return f"a subclass of {parent} may compute something else" if parent else "Halograph has no kernels for it"
    if "forward" in vars(layer) and not isinstance(layer.forward, Forward):
        return "something else has replaced its forward method"
    return None


def attach(layer: torch.nn.Module) -> bool:
    if _cannot_attach(layer):
        return False
    layer.forward = Forward(layer)
    return True


def reason_for_pyg_path(layer: torch.nn.Module) -> str | None:
    if not isinstance(layer.forward, Forward):
        return _cannot_attach(layer) or "accelerate has not been called on it"
    return obstacles.in_layer(layer) or layer.forward.latest_reason
