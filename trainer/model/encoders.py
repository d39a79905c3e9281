"""The built-in models, and the loading of a user's. A model knows nothing of how it is distributed."""

import importlib

import torch
from torch import Tensor, nn

from halograph.kernels import Graph
from halograph.kernels import nn as convs
from halograph.kernels.nn.linear import Linear
from halograph.storage.errors import InputError
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, ModelSettings
from halograph.trainer.cost.workload import head_inputs

# Among the encoder's modules, under names that a user's class is unlikely to have.
PROJECTION, OUTPUT_NETWORK = "feature_projection", "output_network"


def make_conv(settings: ModelSettings, inputs: int, outputs: int, heads: int) -> nn.Module:
    """A convolution of the settings' type, from `inputs` channels to `heads * outputs`."""
    match settings.type:
        case "gcn":
            return convs.GCNConv(inputs, outputs)
        case "sage":
            return convs.SAGEConv(inputs, outputs, aggr=settings.aggr or "mean")
        case "gin":
            mlp = nn.Sequential(nn.Linear(inputs, settings.hidden), nn.ReLU(), nn.Linear(settings.hidden, outputs))
            return convs.GINConv(mlp, aggr=settings.aggr or "sum")
        case "gat":
            return convs.GATConv(inputs, outputs, heads=heads, dropout=settings.dropout)
        case "gatv2":
            return convs.GATv2Conv(inputs, outputs, heads=heads, dropout=settings.dropout)
        case "transformer":
            return convs.TransformerConv(inputs, outputs, heads=heads, dropout=settings.dropout)
    raise ValueError(f"{settings.type} is not a built-in model type")


class HiddenLayer(nn.Module):
    """Convolution, then optionally a residual and layer normalisation, then the activation."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.hidden * settings.heads
        self.conv = make_conv(settings, inputs, settings.hidden, settings.heads)
        self.skip: nn.Module | None = None
        if settings.residual:
            self.skip = nn.Identity() if inputs == width else nn.Linear(inputs, width, bias=False)
        self.norm = nn.LayerNorm(width) if settings.layer_norm else nn.Identity()
        self.activation = nn.ELU() if settings.type in ATTENTION_TYPES else nn.ReLU()

    def forward(self, x: tuple[Tensor, Tensor], graph: Graph) -> Tensor:
        return self.finish(self.conv(x, graph), x[1])

    def finish(self, out: Tensor, x_dst: Tensor) -> Tensor:
        """All that follows the convolution."""
        if self.skip is not None:
            out = out + self.skip(x_dst)
        return self.activation(self.norm(out))


class Stack(nn.Module):
    """Hidden layers, and a last convolution with one head that gives the embeddings. Before a head, all are hidden."""

    def __init__(self, in_features: int, width: int, settings: ModelSettings) -> None:
        super().__init__()
        widths = [in_features] + [settings.hidden * settings.heads] * (settings.layers - 1)
        hidden = [HiddenLayer(inputs, settings) for inputs in widths[:-1]]
        last = HiddenLayer(widths[-1], settings) if settings.head else make_conv(settings, widths[-1], width, heads=1)
        self.layers = nn.ModuleList([*hidden, last])


class OutputNetwork(nn.Module):
    """The head of `model.head`: a linear map, which learns quickly, beside one hidden layer."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.direct = Linear(inputs, outputs)
        self.deep = nn.Sequential(Linear(inputs, hidden), nn.ReLU(), Linear(hidden, outputs, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.direct(x) + self.deep(x)


def build_encoder(in_features: int, width: int, settings: ModelSettings, seed: int = 0) -> nn.Module:
    """On the CPU. Its `layers` are each called as `layer((x_src, x_dst), graph)`, and it gives `width` outputs.

    The modules named `PROJECTION` and `OUTPUT_NETWORK` come before and after the layers, if the settings ask for them.
    """
    model_class = Stack if settings.type in MODEL_TYPES else _import_class(settings.type)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            first = settings.width if settings.projection else in_features
            model = model_class(first, settings.width if settings.head else width, settings)
        except Exception as error:
            raise InputError(
                f"model.type: {settings.type}(in_features, classes, settings) raised {type(error).__name__}: {error}"
            ) from error
        if settings.projection:
            model.add_module(PROJECTION, nn.Sequential(Linear(in_features, settings.width), nn.ReLU()))
        if settings.head:
            model.add_module(OUTPUT_NETWORK, OutputNetwork(head_inputs(settings, width), settings.width, width))
    layers = getattr(model, "layers", None)
    if not isinstance(layers, nn.ModuleList | nn.Sequential):
        raise InputError(f"model.type: {settings.type} needs a `layers` attribute that is a torch.nn.ModuleList.")
    if len(layers) != settings.layers:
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
