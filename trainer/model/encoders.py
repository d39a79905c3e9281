"""The built-in models, and the loading of a user's. A model knows nothing of how it is distributed."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halograph.kernels import Graph, functional
from halograph.kernels import nn as convs
from halograph.kernels.activation import Activation, activate
from halograph.kernels.nn.activated import activated
from halograph.kernels.nn.linear import Linear
from halograph.kernels.nn.typed import EDGE_VECTOR_WIDTH, TypedGATConv, TypedSAGEConv, TypedSizes, WithEdgeTypes
from halograph.storage.errors import InputError
from halograph.storage.model import FEATURES_ALONE, Inputs
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, ModelSettings
from halograph.trainer.cost.workload import head_inputs

# Among the encoder's modules, under names that a user's class is unlikely to have.
PROJECTION, OUTPUT_NETWORK, FIRST_ROWS = "feature_projection", "output_network", "first_rows"

UNSEEN = "(unseen)"  # the name of the last message type, which stands for all that training did not see


class TypeNames(NamedTuple):
    """What a user's class gets as `types`, in the numbering of `graph.node_types` and `graph.edge_types`."""

    nodes: tuple[str, ...]
    edges: tuple[str, ...]


def make_conv(settings: ModelSettings, inputs: int, outputs: int, heads: int, edge_width: int = 0) -> nn.Module:
    """A convolution of the settings' type, from `inputs` channels to `heads * outputs`."""
    attention: dict[str, Any] = {"heads": heads, "dropout": settings.dropout, "edge_dim": edge_width or None}
    match settings.type:
        case "gcn":
            return convs.GCNConv(inputs, outputs)
        case "sage":
            return convs.SAGEConv(inputs, outputs, aggr=settings.aggr or "mean")
        case "gin":
            mlp = nn.Sequential(nn.Linear(inputs, settings.hidden), nn.ReLU(), nn.Linear(settings.hidden, outputs))
            return convs.GINConv(mlp, aggr=settings.aggr or "sum")
        case "gat":
            return convs.GATConv(inputs, outputs, **attention)
        case "gatv2":
            return convs.GATv2Conv(inputs, outputs, **attention)
        case "transformer":
            return convs.TransformerConv(inputs, outputs, **attention)
    raise ValueError(f"{settings.type} is not a built-in model type")


class WithEdgeFeatures(nn.Module):
    """Hands an attention layer the features of the graph's edges."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        return self.conv(x, graph, edge_attr=graph.edge_features)


def _typed_conv(
    settings: ModelSettings, inputs: int, outputs: int, heads: int, given: Inputs, has_skip: bool
) -> nn.Module:
    sizes = TypedSizes(max(1, len(given.type_widths)), given.message_types, given.edge_width, given.degrees)
    if settings.type == "sage":
        # A model in time is scored from samples too, so it has no exact sum to agree with.
        return TypedSAGEConv(inputs, outputs, sizes, settings.aggr or "mean", scale_sums=not given.timed)
    if settings.type == "gat":
        return TypedGATConv(inputs, outputs, sizes, heads, settings.dropout, residual=not has_skip)
    conv = make_conv(settings, inputs, outputs, heads, given.edge_width + EDGE_VECTOR_WIDTH)
    return WithEdgeTypes(conv, inputs, heads * outputs, sizes)


def _conv(
    settings: ModelSettings, inputs: int, outputs: int, heads: int, given: Inputs, has_skip: bool = False
) -> nn.Module:
    """`has_skip` says that the caller adds a residual."""
    if given.message_types and settings.type in ("sage", *ATTENTION_TYPES):
        return _typed_conv(settings, inputs, outputs, heads, given, has_skip)
    conv = make_conv(settings, inputs, outputs, heads, given.edge_width)
    return WithEdgeFeatures(conv) if given.edge_width else conv


class LightConv(nn.Module):
    """LightGCN's layer (He et al. 2020): the neighbours' rows, scaled by both ends' degrees. It has no weights."""

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        return functional.spmm(graph, x[0], "gcn_light")


class OwnRow(nn.Module):
    """The one layer of `layers: 0`."""

    def __init__(self, mapping: nn.Module) -> None:
        super().__init__()
        self.mapping = mapping

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        return self.mapping(x[1])


class HiddenLayer(nn.Module):
    """Convolution, then optionally a residual and layer normalisation, then the activation."""

    def __init__(self, inputs: int, settings: ModelSettings, given: Inputs = FEATURES_ALONE) -> None:
        super().__init__()
        width = settings.hidden * settings.heads
        self.conv = _conv(settings, inputs, settings.hidden, settings.heads, given, settings.residual)
        self.skip: nn.Module | None = None
        if settings.residual:
            self.skip = nn.Identity() if inputs == width else Linear(inputs, width, bias=False)
        self.norm = nn.LayerNorm(width) if settings.layer_norm else nn.Identity()
        self.activation: Activation = "elu" if settings.type in ATTENTION_TYPES else "relu"

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        if self.skip is None and isinstance(self.norm, nn.Identity):
            return activated(self.conv, x, graph, self.activation)
        return self.finish(self.conv(x, graph), x[1])

    def finish(self, out: Tensor, x_dst: Tensor) -> Tensor:
        """All that follows the convolution."""
        if self.skip is not None:
            out = out + self.skip(x_dst)
        return activate(self.norm(out), self.activation)


class Stack(nn.Module):
    """Hidden layers, and a last convolution with one head that gives the embeddings. Before a head, all are hidden."""

    def __init__(self, in_features: int, width: int, settings: ModelSettings, given: Inputs = FEATURES_ALONE) -> None:
        super().__init__()
        widths = [in_features] + [settings.hidden * settings.heads] * (settings.layers - 1)
        layers: list[nn.Module] = [HiddenLayer(x, settings, given) for x in (widths if settings.head else widths[:-1])]
        if not settings.head:
            layers.append(_conv(settings, widths[-1], width, 1, given))
        self.layers = nn.ModuleList(layers)


class Shallow(nn.Module):
    """`lightgcn`, or `layers: 0`. Both map a node's inputs linearly, but for learned rows of the right width."""

    def __init__(self, in_features: int, width: int, settings: ModelSettings, inputs: Inputs) -> None:
        super().__init__()
        are_learned = bool(inputs.type_widths) or not (inputs.features or settings.projection)
        mapping = nn.Identity() if are_learned and in_features == width else Linear(in_features, width)
        if settings.layers:
            self.add_module(FIRST_ROWS, mapping)
        self.layers = nn.ModuleList([LightConv() for _ in range(settings.layers)] or [OwnRow(mapping)])


class OutputNetwork(nn.Module):
    """The head of `model.head`: a linear map, which learns quickly, beside one hidden layer."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.direct = Linear(inputs, outputs)
        self.deep = nn.Sequential(Linear(inputs, hidden), nn.ReLU(), Linear(hidden, outputs, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.direct(x) + self.deep(x)


def build_encoder(
    features: int,
    width: int,
    settings: ModelSettings,
    seed: int = 0,
    inputs: Inputs = FEATURES_ALONE,
    names: tuple[Sequence[str], Sequence[str]] | None = None,
) -> nn.Module:
    """On the CPU. Its `layers` are each called as `layer((x_src, x_dst), graph)`, and it gives `width` outputs.

    The modules named `PROJECTION` and `OUTPUT_NETWORK` come before and after the layers, if the settings ask for them.
    On a typed graph the types' encoders stand in for the projection, and give rows of `settings.width`.
    `names` are those of the node types and the message types, for a user's class.
    """
    model_class: Callable[[int, int, ModelSettings], nn.Module]
    if settings.type not in MODEL_TYPES:
        model_class = _with_types(_import_class(settings.type), inputs, names)
    elif settings.type == "lightgcn" or settings.layers == 0:
        model_class = partial(Shallow, inputs=inputs)
    else:
        model_class = partial(Stack, given=inputs)
    in_features = settings.width if inputs.type_widths else inputs.width(features)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            first = settings.width if settings.projection else in_features
            model = model_class(first, settings.width if settings.head else width, settings)
        except Exception as error:
            raise InputError(
                f"model.type: {settings.type}(in_features, classes, settings) raised {type(error).__name__}: {error}"
            ) from error
        if settings.projection and not inputs.type_widths:
            model.add_module(PROJECTION, nn.Sequential(Linear(in_features, settings.width), nn.ReLU()))
        if settings.head:
            model.add_module(OUTPUT_NETWORK, OutputNetwork(head_inputs(settings, width), settings.width, width))
    layers = getattr(model, "layers", None)
    if not isinstance(layers, nn.ModuleList | nn.Sequential):
        raise InputError(f"model.type: {settings.type} needs a `layers` attribute that is a torch.nn.ModuleList.")
    if len(layers) != settings.depth:
        raise InputError(
            f"model.type: {settings.type} has {len(layers)} layers, but model.layers is {settings.layers}."
        )
    return model


def partition_warnings(model: nn.Module) -> list[str]:
    """A warning for each module whose output depends on which nodes share a worker."""
    advice = {
        nn.modules.batchnorm._BatchNorm: "takes statistics over one worker's nodes. Use LayerNorm",
        nn.modules.dropout._DropoutNd: "draws other masks on each worker. Use model.dropout",
    }
    return [
        f"The model's `{name}` ({type(module).__name__}) makes results depend on the cluster, as it {reason}."
        for name, module in model.named_modules()
        for kind, reason in advice.items()
        if isinstance(module, kind)
    ]


def _with_types(
    model_class: type[nn.Module], inputs: Inputs, names: tuple[Sequence[str], Sequence[str]] | None
) -> Callable[..., nn.Module]:
    """Only a constructor that names `types` gets it. Without names, as when it is only timed, they are numbers."""
    if "types" not in inspect.signature(model_class).parameters:
        return model_class
    if names is None and not inputs.message_types:
        return partial(model_class, types=None)
    counts = max(1, len(inputs.type_widths)), inputs.message_types - 1
    nodes, edges = names or [[str(number) for number in range(count)] for count in counts]
    spare = [UNSEEN] * (inputs.message_types - len(edges))
    return partial(model_class, types=TypeNames(tuple(nodes), (*edges, *spare)))


def _import_class(name: str) -> type[nn.Module]:
    module_name, _, class_name = name.partition(":")
    try:
        found = getattr(importlib.import_module(module_name), class_name)
    except Exception as error:
        raise InputError(
            f"model.type: cannot load {name} ({type(error).__name__}: {error}). "
            "Install the module on every worker, or keep it beside the job file."
        ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"model.type: {name} is not a subclass of torch.nn.Module.")
    return found
