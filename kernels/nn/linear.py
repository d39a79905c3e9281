"""The dense part of the layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import dense
from halograph.kernels.activation import Activation, activate
from halograph.kernels.compact import is_compact
from halograph.kernels.cpu import combine
from halograph.kernels.graph import Graph
from halograph.kernels.tensors import plain


def glorot_(weight: Tensor) -> None:
    """Uniform, scaled by the last two dimensions only, as in PyG."""
    bound = math.sqrt(6 / (weight.shape[-2] + weight.shape[-1]))
    torch.nn.init.uniform_(weight, -bound, bound)


def projects_first(inputs: int, outputs: int, graph: Graph) -> bool:
    """For a product that commutes with aggregation.

    Narrowing first makes each edge cheaper, but on a block it multiplies many more rows. Gathering an element costs
    about as much as eight multiply-adds of a dense product.
    """
    if torch.compiler.is_compiling():  # a choice by size would compile again as blocks change
        return inputs >= outputs
    more_rows = graph.num_src - graph.num_dst
    return inputs >= outputs and 8 * graph.num_edges * (inputs - outputs) >= more_rows * inputs * outputs


class Linear(torch.nn.Linear):
    """torch's layer, with PyG's choice of initial values and errors that name the cause."""

    glorot = False

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.glorot:
            glorot_(self.weight)

    def check(self, x: Tensor) -> None:
        if type(self.weight) is torch.nn.Parameter:  # a quantised weight, say, is left to torch's product
            plain("the layer's weight", self.weight)
        if x.shape[-1] != self.weight.shape[1]:
            raise ValueError(f"the layer was built for {self.weight.shape[1]} input channels but got {x.shape[-1]}")
        if x.device != self.weight.device:
            raise ValueError(f"the layer is on {self.weight.device} but its input is on {x.device}: use .to(device)")
        if x.dtype != self.weight.dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(f"the layer is {self.weight.dtype} but its input is {x.dtype}: convert one with .to(dtype)")

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return dense.linear(x, self.weight, self.bias)

    def without_bias(self, x: Tensor) -> Tensor:
        self.check(x)
        return dense.linear(x, self.weight)


class _LazyLinear(torch.nn.LazyLinear, Linear):
    """Learns its input width from the first call or from a state_dict, and then becomes a `Linear`."""

    cls_to_become = Linear


def linear(in_channels: int, out_channels: int, *, bias: bool, glorot: bool = False) -> Linear:
    """A layer that is lazy if `in_channels` is -1. Its owner must call `reset_parameters`."""
    if not isinstance(in_channels, int) or in_channels == 0 or in_channels < -1:
        raise ValueError(f"the input channels must be a positive integer, or -1 to infer them, not {in_channels!r}")
    layer = _LazyLinear(out_channels, bias) if in_channels == -1 else Linear(in_channels, out_channels, bias)
    layer.glorot = glorot
    return layer


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_unchanged(module: torch.nn.Module) -> bool:
    """Whether a call to it only runs its class's `forward`."""
    return not has_hooks(module) and "forward" not in module.__dict__


def is_bare(layer: Any) -> bool:
    """Whether calling `layer`, ours or PyG's, only applies its weight and bias, so that the call may be rearranged.

    That is not so while it is lazy, or once it has been pruned, wrapped or given a hook.
    """
    kind = type(layer)
    known = kind is Linear or (kind.__name__ == "Linear" and kind.__module__ == "torch_geometric.nn.dense.linear")
    return known and is_unchanged(layer)


def project(layer: Any, x: Tensor, addend: Tensor | None = None) -> Tensor:
    """addend + layer(x), on our dense kernels where that makes no other difference."""
    if not is_bare(layer):
        x = x.dense() if is_compact(x) else x
        return layer(x) if addend is None else dense.add(addend, layer(x))
    check_input(layer, x)
    return dense.linear(x, layer.weight, layer.bias, addend)


def project_each(layers: Sequence[Any], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`project` for each layer and its input, in order. It is cheaper where all the inputs are one tensor."""
    if not all(is_bare(layer) and x is inputs[0] for layer, x in zip(layers, inputs, strict=True)):
        return [project(layer, x) for layer, x in zip(layers, inputs, strict=True)]
    for layer in layers:
        check_input(layer, inputs[0])
    return dense.linears(inputs[0], [(layer.weight, layer.bias) for layer in layers])


def combined(terms: Sequence[tuple[Any, Tensor]], bias: Tensor | None, activation: Activation) -> Tensor:
    """The activation of `bias` plus one or two bare layers' products with their inputs, without their own biases."""
    for layer, x in terms:
        check_input(layer, x)
    products = [(x, layer.weight) for layer, x in terms]
    if combine.suits(products, bias):
        return combine.combine(products, bias, activation)
    out = dense.linear(*products[0], bias)
    for x, weight in products[1:]:
        out = dense.linear(x, weight, None, out)
    return activate(out, activation, spare=True)


def check_input(layer: Any, x: Tensor) -> None:
    """For a bare layer whose weight is about to be used without calling it."""
    if isinstance(layer, Linear):
        layer.check(x)
