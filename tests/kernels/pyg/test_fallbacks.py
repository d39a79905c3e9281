"""Calls that the kernels cannot serve exactly take PyG's path, give PyG's result, and say why."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import prune
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import get_num_hops

from halograph.kernels import accelerate, acceleration_report
from support.kernel_cases import assert_same
from support.pyg_cases import (
    DEVICE,
    LAYERS,
    TOLERANCE,
    WIDTH,
    arguments,
    assert_equal_to_pyg,
    layer_twins,
    normal,
    outcome,
    reasons,
    twins,
)


def test_an_explainer_finds_the_same_masks_and_then_the_kernels_return():
    torch.manual_seed(0)
    layers = [(pyg.GCNConv(WIDTH, 4), "x, e -> x"), (pyg.GATConv(4, 3), "x, e -> x")]
    pair, (x, edge_index) = twins(pyg.Sequential("x, e", layers)), arguments("gcn")
    x, masks = x.detach().float(), []
    for model in pair:
        task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model.float(), GNNExplainer(epochs=3), "model", task, "attributes", "object")
        torch.manual_seed(0)
        explanation = explainer(x, edge_index, index=2)
        masks.append((explanation.edge_mask, explanation.node_mask))
    torch.testing.assert_close(*masks, rtol=0, atol=1e-3)
    assert masks[0][0].std() > 0 and get_num_hops(pair[0]) == 2
    assert_equal_to_pyg(pair, x, edge_index, tolerance=1e-4)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "rgcn"])  # PyG cannot mask RGCNConv's edges
def test_an_edge_mask_for_as_long_as_it_is_there(name):
    pair, given = layer_twins(name), arguments(name, "parallel edges")
    for layer in pair:
        set_masks(layer, normal(given[1].shape[1]), given[1])
    assert_equal_to_pyg(pair, *given, reason="an explainer")
    for layer in pair:
        clear_masks(layer)
    assert_equal_to_pyg(pair, *given)


@pytest.mark.parametrize("name", LAYERS)
def test_a_reversed_flow_for_as_long_as_it_is_set(name):
    pair = layer_twins(name)
    assert get_num_hops(pair[0]) == 1
    for flow, reason in (("target_to_source", "its flow"), ("source_to_target", None)):
        for layer in pair:
            layer.flow = flow
        assert_equal_to_pyg(pair, *arguments(name), reason=reason)


@pytest.mark.parametrize("name", LAYERS)
def test_a_message_hook_for_as_long_as_it_is_there(name):
    pair = layer_twins(name)
    hooks = [layer.register_message_forward_hook(lambda module, inputs, out: 2 * out) for layer in pair]
    assert_equal_to_pyg(pair, *arguments(name), reason="hook on message")
    for hook in hooks:
        hook.remove()
    assert_equal_to_pyg(pair, *arguments(name))


CHANGES = {
    "flow is target_to_source": lambda layer: setattr(layer, "flow", "target_to_source"),
    "aggregates with StdAggregation": lambda layer: setattr(layer, "aggr_module", pyg.aggr.StdAggregation()),
    "disagree": lambda layer: setattr(layer, "aggr", "max"),
    "message method": lambda layer: setattr(layer, "message", lambda x_j: -x_j),
    "hook on propagate": lambda layer: layer.register_propagate_forward_hook(lambda module, inputs, out: -out),
    "hook on aggregate": lambda layer: layer.register_aggregate_forward_hook(lambda module, inputs, out: -out),
    "aggr_module has a hook": lambda layer: layer.aggr_module.register_forward_hook(lambda module, inputs, out: -out),
    "node_dim": lambda layer: setattr(layer, "node_dim", 0),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_accelerate_is_noticed(reason):
    pair = layer_twins("sage")
    assert_equal_to_pyg(pair, *arguments("sage"))
    for layer in pair:
        CHANGES[reason](layer)
    assert_equal_to_pyg(pair, *arguments("sage"), reason=reason)


def test_other_aggregators():
    for layer in (pyg.SAGEConv(WIDTH, 4, ["mean", "max"]), pyg.GCNConv(WIDTH, 4, aggr="mean")):
        assert_equal_to_pyg(twins(layer), *arguments("sage"), reason="aggregates with")
    assert_equal_to_pyg(layer_twins("graph conv max"), *arguments("graph conv"), reason="takes no edge weights")


@pytest.mark.parametrize("name", ["sage", "graph conv", "gin", "gine", "gat"])
def test_an_edge_index_object_that_leaves_the_destinations_to_pygs_guess(name):
    (x_src, x_dst), edge_index, *more = arguments(name, "block")
    call, size = ((x_src, None), EdgeIndex(edge_index), *more), (len(x_src), len(x_dst))
    assert_equal_to_pyg(layer_twins(name), *call, size=size, reason="number of destinations")


def test_self_loops_that_enlarge_an_edge_index_object():
    (x_src, x_dst), edge_index = arguments("gat", "block")
    pair, size = twins(pyg.GATConv(WIDTH, 4)), (len(x_src), len(x_dst))
    edges = EdgeIndex(edge_index, sparse_size=size)
    assert_equal_to_pyg(pair, (x_src, None), edges, reason="add destinations")
    assert_equal_to_pyg(pair, (x_src, None), edges, size=size)
    assert_equal_to_pyg(pair, (x_src, x_dst), edges)


def test_hooks_on_the_layer_and_its_projections_run_on_the_fast_path():
    pair = layer_twins("sage")
    for layer in pair:
        layer.register_forward_pre_hook(lambda module, inputs: (inputs[0].sin(), inputs[1]))
        layer.register_forward_hook(lambda module, inputs, out: out.cos())
        layer.lin_l.register_forward_hook(lambda module, inputs, out: out.square())
        prune.l1_unstructured(layer.lin_r, "weight", 0.5)
    assert_equal_to_pyg(pair, *arguments("sage"))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # from the size checks in PyG
@pytest.mark.parametrize("name", ["gcn", "sage", "graph conv", "gine", "gatv2", "transformer"])
def test_tracing_and_export(name):
    (fast, plain), (x, edge_index, *more) = layer_twins(name), arguments(name)
    traced = torch.jit.trace(fast, (x, edge_index, *more), check_trace=False)
    assert reasons(fast) == ["it ran under torch.jit.trace"]
    exported = torch.export.export(fast, (x, edge_index, *more)).module()
    other = (x, edge_index.flip(0), *more)
    for program in (traced, exported):
        assert_same(outcome(program, *other), outcome(plain, *other), TOLERANCE)
    assert_equal_to_pyg((fast, plain), x, edge_index, *more)


@pytest.mark.parametrize("name", ["gcn", "light gcn", "sage", "graph conv", "gine", "rgcn"])
def test_scripting_a_layer_by_itself(name):
    (fast, plain), given = layer_twins(name), arguments(name)
    assert_equal_to_pyg((fast, plain), *given)  # PyG can script an RGCNConv only after a call
    assert_same(outcome(torch.jit.script(fast), *given), outcome(plain, *given), TOLERANCE)
    assert_equal_to_pyg((fast, plain), *given)


@pytest.mark.parametrize("name", ["sage", "transformer gated"])
def test_scripting_compiles_pygs_source_and_leaves_the_model_accelerated(name):
    (fast, plain), given = layer_twins(name), arguments(name)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = fast

        def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
            return self.conv(x, edge_index)

    model = Model()
    torch.testing.assert_close(torch.jit.script(model)(*given), plain(*given))
    assert_equal_to_pyg((model.conv, plain), *given)


def test_functional_transforms():
    (fast, plain), (x, edge_index) = layer_twins("gat"), arguments("gat")
    torch.testing.assert_close(*(torch.func.grad(lambda x, f=f: f(x, edge_index).sum())(x) for f in (fast, plain)))
    assert reasons(fast) == ["it ran under a torch.func transform"]


@pytest.mark.parametrize("name", ["gcn", "sage", "gine", "rgcn", "gat"])
def test_bad_input_gets_pygs_own_error(name):
    x, edge_index, *more = arguments(name)
    calls = [(x, edge_index.double(), *more), (x, edge_index, *more, None, None, None, None), (x[:, :2], edge_index)]
    if DEVICE.type == "cpu":  # on a GPU, PyG's error is an assertion that ends the process's use of the device
        calls += [(x[:5], edge_index, *more), (x, edge_index - 1, *more)]
    for call in calls:
        errors = []
        for layer in layer_twins(name):
            with pytest.raises(Exception) as caught:
                layer(*call)
            errors.append(caught.type)
        assert errors[0] is errors[1]


class Doubled(pyg.GCNConv):
    def message(self, x_j, edge_weight):
        return 2 * x_j


def test_the_report_names_every_graph_layer():
    model = torch.nn.ModuleDict(
        {"a": pyg.GATConv(2, 2), "b": pyg.ChebConv(2, 2, K=2), "c": Doubled(2, 2), "d": torch.nn.Linear(2, 2)}
    )
    assert reasons(model)[0] == "accelerate has not been called on it"
    report = acceleration_report(accelerate(accelerate(model)))
    assert [status.accelerated for status in report] == [True, False, False]
    assert list(map(str, report)) == [
        "a (GATConv): accelerated",
        "b (ChebConv): on PyG's path: Halograph has no kernels for it",
        "c (Doubled): on PyG's path: a subclass of GCNConv may compute something else",
    ]


def test_a_model_with_nothing_to_accelerate_gets_a_warning():
    with pytest.warns(UserWarning, match="changed nothing"):
        accelerate(pyg.ChebConv(2, 2, K=2))
    with pytest.raises(TypeError, match="Module"):
        accelerate(pyg.GCNConv)
