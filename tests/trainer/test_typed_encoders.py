"""What `build_encoder` makes for a graph with types."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch

from halograph.storage.model import Inputs
from halograph.storage.settings.job import ModelSettings
from halograph.trainer.model.encoders import FIRST_ROWS, PROJECTION, UNSEEN, build_encoder
from support.typed_layers import graph_of, typed_block

TYPED = Inputs(type_widths=(7, 0, 2), vector_types=(False, True, False), vector_width=4, message_types=6)
NAMES = ("item", "order", "user"), ("a", "b", "c", "d", "e")


def outputs(model, width, block):
    x, graph = (
        torch.randn(block.num_src, width, generator=torch.Generator().manual_seed(0)),
        graph_of(block, torch.float32),
    )
    for layer in model.eval().layers:
        x = layer((x, x), graph)
    return x


def sees_types(model, width):
    block = typed_block(num_dst=14)
    before = outputs(model, width, block)
    assert before.shape == (14, 3)
    block.edges = (block.edges + 1) % 5
    return not torch.allclose(before, outputs(model, width, block))


@pytest.mark.parametrize("kind", ["sage", "gat", "gatv2", "transformer", "gcn", "gin"])
def test_layers_take_the_rows_of_the_types_encoders(kind):
    model = build_encoder(0, 3, ModelSettings(type=kind, hidden=8, projection=True), 0, TYPED)
    assert not hasattr(model, PROJECTION)
    assert sees_types(model, 8) == (kind not in ("gcn", "gin"))


@pytest.mark.parametrize("kind", ["sage", "gat", "gatv2", "transformer"])
def test_a_plain_graph_with_relations_keeps_its_own_width(kind):
    inputs = Inputs(message_types=6, edge_width=2, degrees=True)
    model, block = build_encoder(5, 3, ModelSettings(type=kind, hidden=8), 0, inputs), typed_block(num_dst=14)
    block.nodes.zero_()
    before = outputs(model, 5, block)
    block.features += 1
    assert not torch.allclose(before, outputs(model, 5, block))


@pytest.mark.parametrize("residual", [False, True])
def test_attention_has_one_residual_in_each_layer(residual):
    hidden, last = build_encoder(0, 3, ModelSettings(type="gat", residual=residual), 0, TYPED).layers
    assert (hidden.skip is None) != (hidden.conv.res is None) and last.res is not None


@pytest.mark.parametrize("timed", [False, True])
def test_sums_are_scaled_only_where_scoring_is_exact(timed):
    model = build_encoder(0, 3, ModelSettings(type="sage", aggr="sum"), 0, replace(TYPED, timed=timed))
    assert model.layers[1].scale_sums != timed


@pytest.mark.parametrize(("width", "parameters"), [(8, 0), (3, 9 * 3)])
def test_shallow_models_map_rows_only_to_another_width(width, parameters):
    light = build_encoder(0, width, ModelSettings(type="lightgcn", hidden=8), 0, TYPED).get_submodule(FIRST_ROWS)
    alone = build_encoder(0, width, ModelSettings(type="sage", hidden=8, layers=0), 0, TYPED)
    assert [sum(x.numel() for x in model.parameters()) for model in (light, alone)] == [parameters] * 2


@pytest.fixture
def own(monkeypatch):
    """A module with the guide's example, and with classes that keep what they are given."""
    guide = (Path(__file__).parents[2] / "docs/guides/models.md").read_text()
    module = ModuleType("own")
    exec(re.search(r"### Types in your own model.*?```python\n(.*?)```", guide, re.S)[1], vars(module))

    class Three(torch.nn.Module):
        def __init__(self, in_features, outputs, settings, **others):
            super().__init__()
            self.layers, self.given = torch.nn.ModuleList([torch.nn.Identity()] * 2), others

    class Four(Three):
        def __init__(self, in_features, outputs, settings, types):
            super().__init__(in_features, outputs, settings, types=types)

    module.Three, module.Four = Three, Four
    monkeypatch.setitem(sys.modules, "own", module)
    return lambda name, *given: build_encoder(5, 3, ModelSettings(type=f"own:{name}", hidden=8), 0, *given)


def test_a_class_gets_the_types_only_if_it_names_them(own):
    assert own("Three", TYPED, NAMES).given == {}
    assert own("Four").given == {"types": None}
    types = own("Four", TYPED, NAMES).given["types"]
    assert (types.nodes, types.edges) == (NAMES[0], (*NAMES[1], UNSEEN))
    unnamed = own("Four", TYPED).given["types"]
    assert (len(unnamed.nodes), len(unnamed.edges)) == (3, 6)


def test_the_guides_example_learns_a_weight_for_each_type_that_it_meets(own):
    model = own("Weighed", TYPED, NAMES)
    outputs(model, 8, typed_block(num_dst=14)).square().sum().backward()
    assert (model.layers[0].weights.grad != 0).tolist() == [True, True, False, True, True, True]
