"""What keeps a call off the kernels, apart from its arguments. Each function gives the reason in words, or None.

They are asked at every call, because explainers, hooks and settings come and go after `accelerate`.
"""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch.nn.modules import module as modules

from halograph.kernels import checks
from halograph.kernels.nn.linear import has_hooks

REDUCTIONS = {
    pyg.aggr.SumAggregation: "sum",
    pyg.aggr.MeanAggregation: "mean",
    pyg.aggr.MinAggregation: "min",
    pyg.aggr.MaxAggregation: "max",
}
_ATTENTION = (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv)
_ONLY_SUMS = (pyg.GCNConv, pyg.LGConv, *_ATTENTION)
_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple((step, f"_{step}_forward_pre_hooks", f"_{step}_forward_hooks") for step in _STEPS)
_METHODS = (*_STEPS, "update", "edge_updater")
_ORDINARY = (torch.nn.Parameter, torch.nn.UninitializedParameter, torch.Tensor)


def in_context() -> str | None:
    if context := checks.unsupported_context():
        return f"it ran under {context}"
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or modules._global_backward_hooks:
        return "a hook is registered for all modules"
    if torch.compiler.is_compiling():
        return None
    if torch._C._len_torch_dispatch_stack():
        return "it ran under a dispatch mode, which would not see inside the kernels"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "it ran while a CUDA graph was being captured"
    return None


def _in_aggregation(layer: Any) -> str | None:
    reduce = REDUCTIONS.get(type(layer.aggr_module))
    if reduce is None or (reduce != "sum" and isinstance(layer, _ONLY_SUMS)):
        return f"it aggregates with {type(layer.aggr_module).__name__}"
    if layer.fuse and reduce != ("sum" if layer.aggr == "add" else layer.aggr):
        return "its aggr and aggr_module disagree"
    return "its aggr_module has a hook" if has_hooks(layer.aggr_module) else None


def _is_replaced(layer: Any, method: str) -> bool:
    if method not in layer.__dict__:
        return False
    # PyG itself moves a layer between its two versions of `propagate`, as an explainer starts and ends.
    function, kind = getattr(layer.__dict__[method], "__func__", None), type(layer)
    return method != "propagate" or not (function is kind._jinja_propagate or function is kind._orig_propagate)


def in_layer(layer: Any) -> str | None:
    if layer.explain:
        return "an explainer has set a mask on its messages"
    for step, before, after in _HOOKS:
        if getattr(layer, before) or getattr(layer, after):
            return f"it has a hook on {step}"
    for method in _METHODS:
        if _is_replaced(layer, method):
            return f"its {method} method has been replaced"
    if layer.flow != "source_to_target":
        return f"its flow is {layer.flow}"
    if layer.node_dim != (0 if isinstance(layer, (*_ATTENTION, pyg.RGCNConv)) else -2):
        return f"its node_dim is {layer.node_dim}"
    # Elsewhere that setting only saves the memory of messages, which the kernels never store.
    if layer.decomposed_layers != 1 and isinstance(layer, (*_ATTENTION, pyg.GINEConv)):
        return "it has decomposed_layers"
    for parameter in layer.parameters():
        if type(parameter) not in _ORDINARY:
            return f"it has a parameter of type {type(parameter).__name__}"
    return _in_aggregation(layer)
