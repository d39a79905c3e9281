"""What a job's model asks of a worker, in units that are the same on every machine.

Dense work is in floating-point operations, and sparse work in channels moved along an edge. A worker's two speeds are
fitted on the whole model, so the constants here only divide its time among layers and kinds of rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.model import FEATURES_ALONE, Inputs
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job, ModelSettings
from halograph.trainer.cost.load import Counts

ELEMENT_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
PASS = 16  # reading or writing an element takes as long as about this many operations of a matrix product
LEAST_CHANNELS = 24  # below this width an edge costs what its index does


def aggregation_of(settings: ModelSettings) -> str:
    return settings.aggr or ("mean" if settings.type == "sage" else "sum")


def is_linear(settings: ModelSettings, backend: str) -> bool:
    """Whether aggregation is a constant matrix that we may take apart. DGL's operators get their layers whole."""
    return (
        settings.type in ("gcn", "sage", "gin", "lightgcn")
        and aggregation_of(settings) in ("sum", "mean")
        and backend != "dgl"
    )


def label_input_width(outputs: int) -> int:
    """For each of two hops, a mean label and two codes of a count."""
    return 2 * (outputs + 2)


def head_inputs(settings: ModelSettings, outputs: int) -> int:
    return settings.width + settings.label_inputs * label_input_width(outputs)


@dataclass(frozen=True)
class Work:
    """One layer, forward and backward."""

    source: Any  # dense, for each input row; an array by rank where the layer's order of steps depends on the block
    target: Any  # dense, for each output row
    edge: Any  # sparse, for each edge


@dataclass(frozen=True)
class Layer:
    kind: str
    inputs: int
    outputs: int
    hidden: int  # of GIN's inner layer
    first: bool  # its input needs no gradient
    linear: bool
    extreme: bool  # min or max aggregation
    dropout: bool
    features: int = 0  # the width of the rows that it first projects to `inputs`, if it does

    @property
    def row_width(self) -> int:
        """Of the rows that it is given."""
        return self.features or self.inputs

    @property
    def narrows(self) -> bool:
        """Whether rows are projected before they travel."""
        return self.linear and self.kind != "gin" and self.inputs > self.outputs

    @property
    def sent_width(self) -> int:
        if self.narrows:
            return self.outputs
        return self.inputs if self.linear else self.row_width

    @property
    def products(self) -> tuple[int, int]:
        """How many matrix products each source and each destination goes through, if it aggregates first."""
        return {"gcn": (0, 1), "gin": (0, 1), "gat": (1, 1), "gatv2": (1, 1), "transformer": (2, 2)}.get(
            self.kind, (0, 2)
        )

    @property
    def product_work(self) -> int:
        """Of one row's product, with those for the gradients of the weights and, but in the first layer, the row."""
        widths = (self.inputs, self.hidden, self.outputs) if self.kind == "gin" else (self.inputs, self.outputs)
        works = [2 * inputs * outputs + PASS * (inputs + outputs) for inputs, outputs in pairwise(widths)]
        return 3 * sum(works) - self.first * works[0]

    @property
    def parameters(self) -> int:
        inputs, outputs = self.inputs, self.outputs
        if self.kind == "gin":
            return (inputs + 1) * self.hidden + (self.hidden + 1) * outputs
        matrices, vectors = {"gcn": (1, 1), "gat": (1, 3), "gatv2": (2, 4), "transformer": (4, 4)}.get(
            self.kind, (2, 1)
        )
        return (matrices * inputs + vectors) * outputs

    def projects_first(self, sources: Counts, targets: Counts, edges: Counts) -> NDArray[np.bool_]:
        """The order that the whole layer takes on a block, as `kernels.nn` decides it."""
        narrower = self.inputs - self.outputs
        may = narrower >= 0 if self.kind == "gcn" else self.kind == "sage" and not self.extreme and narrower > 0
        return may & (8 * edges * narrower >= (sources - targets) * self.inputs * self.outputs)

    def work(self, projected: Any) -> Work:
        inputs, outputs, ways = self.inputs, self.outputs, 1 if self.first else 2
        product, (on_source, on_target) = self.product_work, self.products
        width = np.where(projected, outputs, inputs)
        sweeps = np.where(projected, 2, ways) * (2 if self.extreme else 1)
        if self.kind in ATTENTION_TYPES:
            width, sweeps = np.array(outputs), np.array(6)
        projecting = bool(self.features) * (4 * self.features * inputs + PASS * (4 * self.features + 4 * inputs))
        return Work(
            projecting + (on_source + projected) * product + PASS * (2 * ways * inputs * self.dropout + sweeps * width),
            (on_target - projected) * product + PASS * (8 * outputs + sweeps * width),
            sweeps * np.maximum(width, LEAST_CHANNELS),
        )


@dataclass(frozen=True)
class Workload:
    """All of a job that its speed and memory depend on, and so nothing like the learning rate or the seed."""

    model: ModelSettings
    features: int
    outputs: int  # of the last layer, or of the head that follows it
    precision: str
    backend: str
    inputs: Inputs = FEATURES_ALONE

    @classmethod
    def of(cls, job: Job, features: int, outputs: int) -> Self:
        dropped = job.model.dropout or job.model.input_dropout  # every rate but 0 costs about the same
        model = replace(job.model, dropout=0.5 if dropped else 0.0, input_dropout=None)
        return cls(model, max(features, 1), outputs, job.train.precision, job.train.backend)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            **{**stored, "model": ModelSettings(**stored["model"]), "inputs": Inputs(**stored.get("inputs", {}))}
        )

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.precision]

    @property
    def linear(self) -> bool:
        return is_linear(self.model, self.backend)

    @property
    def aggregation(self) -> str:
        """As the GPU kernels name it. GraphSAGE's stands in for that of a user's class."""
        if self.model.layers == 0:
            return "sum"
        if self.model.type in ("sage", "gin"):
            return aggregation_of(self.model)
        return self.model.type if self.model.type in MODEL_TYPES else "mean"

    @property
    def widens(self) -> bool:
        """Whether the last layer gives the outputs, and those are wider than its inputs."""
        return not self.model.head and self.outputs > self.layers[-1].inputs

    @property
    def head_row(self) -> int:
        """The elements that `model.head` makes of one node on the way to its outputs."""
        model = self.model
        return model.head * (head_inputs(model, self.outputs) + 2 * model.width + 2 * self.outputs)

    @property
    def head_parameters(self) -> int:
        model, outputs = self.model, self.outputs
        return model.head * ((head_inputs(model, outputs) + 1) * (model.width + outputs) + model.width * outputs)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        model = self.model
        row = self.inputs.width(self.features)
        first, last = model.width if model.projection else row, model.width if model.head else self.outputs
        widths = [first, *[model.width] * (model.layers - 1), last]
        kind = model.type if model.type in MODEL_TYPES else "sage"  # the stand-in for a user's class
        extreme = model.aggr in ("min", "max")
        layers = [
            Layer(kind, inputs, outputs, model.hidden, index == 0, self.linear, extreme, model.dropout > 0)
            for index, (inputs, outputs) in enumerate(pairwise(widths))
        ]
        if model.projection:
            layers[0] = replace(layers[0], first=False, features=row)
        return tuple(layers)

    @cached_property
    def parameters(self) -> int:
        model, hidden = self.model, self.layers if self.model.head else self.layers[:-1]
        norms = sum(2 * layer.outputs for layer in hidden if model.layer_norm)
        skips = sum(x.inputs * x.outputs for x in hidden if model.residual and x.inputs != x.outputs)
        projection = model.projection * (self.features + 1) * model.width
        return projection + sum(layer.parameters for layer in self.layers) + norms + skips + self.head_parameters

    @property
    def parameter_bytes(self) -> int:
        """Of one parameter or output: the 16-bit types keep both in float32."""
        return max(self.element_bytes, 4)
