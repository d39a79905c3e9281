"""What a job's model asks of a worker, in units that are the same on every machine.

Dense work is in floating-point operations, and sparse work in channels moved along an edge. A worker's two speeds are
fitted on the whole model, so the constants here only divide its time among layers and kinds of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.model import FEATURES_ALONE, Inputs
from halograph.storage.model_types import AGE_WIDTH
from halograph.storage.settings.fields import setting
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job, ModelSettings
from halograph.trainer.cost.load import Counts, LayerLoad

ELEMENT_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
PASS = 16  # reading or writing an element takes as long as about this many operations of a matrix product
LEAST_CHANNELS = 24  # below this width an edge costs what its index does
ONE_KERNEL_SHARE = 0.5  # of a GAT layer's work, if it projects first and one kernel does the rest
OWN_ROW = "own row"  # the kind of the one layer of `layers: 0`
TYPE_VECTOR_WIDTH = 16  # of a message type, among each edge's features in GATv2 and the transformer
TYPE_SCORE_WIDTH = 64  # of a message type in GAT, which makes one score of it


def aggregation_of(settings: ModelSettings) -> str:
    return settings.aggr or ("mean" if settings.type == "sage" else "sum")


def is_linear(settings: ModelSettings, backend: str, inputs: Inputs) -> bool:
    """Whether aggregation is a constant matrix that we may take apart. DGL's operators get their layers whole."""
    return (
        settings.type in ("gcn", "sage", "gin", "lightgcn")
        and aggregation_of(settings) in ("sum", "mean")
        and backend != "dgl"
        and not (settings.type == "sage" and inputs.message_types)  # each type of message has weights of its own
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
    edge_dense: int = 0  # for each edge, where its features are projected
    run: float = 0  # dense, for the edges of one message type into one output row


@dataclass(frozen=True, kw_only=True)
class PairWork:
    """A step on links or edges, from the nodes' embeddings to the loss and back. Counts are of all ranks together."""

    steps: int  # in an epoch
    examples: int  # in a step
    parameters: int  # of the head
    example_work: int  # dense
    example_elements: int  # the most that one holds at once
    scoring_elements: int  # that validation and prediction take at once, if a chunk holds so many
    scoring_chunks: float = 1.0  # how many such chunks they hold
    embedding_tables: int = 1  # the most copies of all nodes' embeddings that those make
    hides: bool = False  # whether the step's own edges are left out of its graph
    draws: int = 0  # the step's negatives, of which every rank takes all
    draw_elements: int = 0
    by_popularity: bool = False
    score_elements: int = 0  # what an example's negatives take while they are scored, which is done in pieces
    chunks: int = 1  # of examples that share their negatives; a piece has at least one
    own_negatives: int = setting(0, doc="In time: of each query, embedded at its moment.", added=True)
    embedded_types: tuple[int, ...] = setting((), doc="In time: the node types whose embeddings are kept.", added=True)


@dataclass(frozen=True)
class CompactRow:
    """A node table's features in their exact compact form."""

    row_bytes: int  # held, cached and sent
    product_share: float  # the work of its first product, as a share of a dense row's


@dataclass(frozen=True)
class Layer:
    kind: str
    inputs: int
    outputs: int
    hidden: int  # of GIN's inner layer
    first: bool  # its input needs no gradient, as it would if it held learned vectors
    linear: bool
    extreme: bool  # min or max aggregation
    dropout: bool
    features: int = 0  # the width of the rows that it first projects to `inputs`, if it does
    edge_width: int = 0  # of each edge's features
    weightless: bool = False  # LightGCN's, and that of `layers: 0` where vectors are the embeddings
    message_types: int = 0  # that it tells apart
    node_types: int = 1
    type_width: int = 0  # how much of `edge_width` is a vector for the edge's type
    heads: int = 1

    @property
    def by_relation(self) -> bool:
        """Whether it aggregates and projects each run: the edges of one message type into one destination."""
        return self.kind == "sage" and self.message_types > 0

    @property
    def has_runs(self) -> bool:
        """Attention has them too, for the terms of its edges' mean features."""
        return self.by_relation or bool(self.message_types and self.edge_width > self.type_width)

    def runs(self, counts: LayerLoad) -> Counts | float:
        """Where they were not counted, each edge is taken to be of any type but the last, which is for unseen ones."""
        if not self.has_runs:
            return 0.0
        if counts.runs is not None:
            return counts.runs
        kinds, degrees = max(self.message_types - 1, 1), counts.edges / np.maximum(counts.targets, 1)
        return np.minimum(counts.targets * kinds * (1 - (1 - 1 / kinds) ** degrees), counts.edges)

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
        if self.weightless:
            return 0, 0
        if self.kind in ("gcn", "gin", OWN_ROW) or self.by_relation:
            return 0, 1
        return {"gat": (1, 1), "gatv2": (1, 1), "transformer": (2, 2)}.get(self.kind, (0, 2))

    @property
    def edge_outputs(self) -> int:
        """What an edge's features are projected to. GAT makes only a score of them."""
        return (self.edge_width > 0 and not self.by_relation) * (1 if self.kind == "gat" else self.outputs)

    @property
    def product_work(self) -> int:
        """Of one row's product, with those for the gradients of the weights and, but in the first layer, the row."""
        widths = (self.inputs, self.hidden, self.outputs) if self.kind == "gin" else (self.inputs, self.outputs)
        works = [2 * inputs * outputs + PASS * (inputs + outputs) for inputs, outputs in pairwise(widths)]
        return 3 * sum(works) - self.first * works[0]

    @property
    def parameters(self) -> int:
        inputs, outputs = self.inputs, self.outputs
        if self.weightless:
            return 0
        if self.kind == "gin":
            return (inputs + 1) * self.hidden + (self.hidden + 1) * outputs
        of_run = (self.edge_width - self.type_width) * outputs + self.type_width
        of_types = bool(self.message_types) * self.node_types * outputs + self.message_types * of_run
        if self.by_relation:
            return (self.message_types + self.node_types) * inputs * outputs + of_types
        if self.kind == "gat" and self.message_types:  # with its residual
            scores = TYPE_SCORE_WIDTH + self.message_types * (TYPE_SCORE_WIDTH + self.edge_width)
            return ((1 + (inputs != outputs)) * inputs + 2) * outputs + of_types + scores
        sizes = {"gcn": (1, 1), OWN_ROW: (1, 1), "gat": (1, 3), "gatv2": (2, 4), "transformer": (4, 4)}
        matrices, vectors = sizes.get(self.kind, (2, 1))
        for_edges = self.edge_width + (self.edge_width > 0 and self.kind == "gat")
        return (matrices * inputs + vectors + for_edges) * outputs + of_types

    def projects_first(self, sources: Counts, targets: Counts, edges: Counts, share: Any = 1.0) -> NDArray[np.bool_]:
        """The order that the whole layer takes on a block, as `kernels.nn` decides it. `share` is as in `work`."""
        if self.kind in ("gcn", "sage") and not self.features and np.any(share < 1):
            return (share < 1) | self.projects_first(sources, targets, edges)
        narrower = self.inputs - self.outputs
        may = narrower >= 0 if self.kind == "gcn" else self.kind == "sage" and not self.extreme and narrower > 0
        may = may and not self.by_relation
        return may & (8 * edges * narrower >= (sources - targets) * self.inputs * self.outputs)

    def share_on_block(self, counts: LayerLoad, is_compact: Any = False) -> Counts | float:
        """Of `work`. On a CPU, plain GAT is `kernels.cpu.block_gat`, which aggregates first where that is cheaper."""
        if self.kind != "gat" or self.edge_width or self.message_types or self.features:
            return 1.0
        sources, targets, edges = counts.sources, counts.targets, counts.edges + counts.targets
        inputs, outputs, slots = self.inputs, self.outputs, 4 * -(-self.heads // 4)
        aggregating = 3 * targets * inputs * outputs + edges * slots * (10 * inputs + 200)
        projecting = sources * (outputs * (3 * inputs + 250) + 100 * inputs) + 30 * edges * outputs
        may = (targets < sources) & (2 * edges * slots <= sources * max(inputs, outputs))
        share = np.where(is_compact, 1.0, aggregating / np.maximum(projecting, 1))
        return np.where(may, np.minimum(share, ONE_KERNEL_SHARE), 1.0)

    def work(self, projected: Any, share: Any = 1.0) -> Work:
        """`share` is the work of a product on its input rows, if they are compact, as a share of that on dense ones."""
        inputs, outputs, ways = self.inputs, self.outputs, 1 if self.first else 2
        on_source, on_target = self.products
        of_inputs = 1.0 if self.features else share
        product = self.product_work - (1 - of_inputs) * 2 * (2 * outputs + PASS) * inputs
        width = np.where(projected, outputs, inputs)
        sweeps = np.where(projected, 2, ways) * (2 if self.extreme else 1)
        if self.kind in ATTENTION_TYPES:
            width, sweeps = np.array(outputs), np.array(6)
        projecting = bool(self.features) * 4 * (share * self.features * (inputs + PASS) + PASS * inputs)
        dropping = 2 * ways * inputs * self.dropout * of_inputs
        on_run = self.by_relation * product + self.has_runs * (4 * self.edge_width + 8 * PASS) * outputs
        return Work(
            projecting + (on_source + projected) * product + PASS * (dropping + sweeps * width),
            (on_target - projected) * product + PASS * (8 * outputs + sweeps * width),
            sweeps * np.maximum(width, LEAST_CHANNELS),
            4 * self.edge_width * self.edge_outputs + 6 * PASS * (self.edge_width + self.edge_outputs),
            on_run + self.by_relation * 4 * PASS * inputs,
        )


@dataclass(frozen=True)
class Workload:
    """All of a job that its speed and memory depend on, and so nothing like the learning rate or the seed."""

    model: ModelSettings
    features: int
    outputs: int  # of the last layer, or of the head that follows it
    precision: str
    backend: str
    inputs: Inputs = setting(FEATURES_ALONE, doc="What the layers take beside node features.", added=True)
    pairs: PairWork | None = setting(None, doc="The rest of a step, where the examples are pairs.", added=True)
    compact: tuple[CompactRow | None, ...] = setting((), doc="For each node table; None if it is dense.", added=True)
    on_blocks: bool = setting(False, doc="For the profile: whether to time it as sampled mode runs it.", added=True)

    @classmethod
    def of(cls, job: Job, features: int, outputs: int) -> Self:
        """For nodes and their features alone. `tasks.workload` adds what other jobs have."""
        dropped = job.model.dropout or job.model.input_dropout  # every rate but 0 costs about the same
        model = replace(job.model, dropout=0.5 if dropped else 0.0, input_dropout=None)
        return cls(model, max(features, 1), outputs, job.train.precision, job.train.backend)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        model, inputs = ModelSettings(**stored["model"]), Inputs.from_json(stored.get("inputs", {}))
        work = stored.get("pairs")
        pairs = PairWork(**{**work, "embedded_types": tuple(work.get("embedded_types", ()))}) if work else None
        compact = tuple(CompactRow(**row) if row else None for row in stored.get("compact", ()))
        return cls(**{**stored, "model": model, "inputs": inputs, "pairs": pairs, "compact": compact})

    @property
    def feature_width(self) -> int:
        """Of the rows that are loaded, fetched and cached. It is 0 where learned vectors stand alone."""
        return max(self.feature_widths)

    @property
    def feature_widths(self) -> tuple[int, ...]:
        """The same for each node type. `feature_width` is the widest."""
        return self.inputs.type_widths or (self.features * self.inputs.features,)

    @property
    def feature_bytes(self) -> tuple[int, ...]:
        """For each node type, of a row as it is held, cached and sent."""
        compact = self.compact or (None,) * len(self.feature_widths)
        return tuple(
            row.row_bytes if row else width * self.element_bytes
            for row, width in zip(compact, self.feature_widths, strict=True)
        )

    @property
    def stored_widths(self) -> tuple[int, ...]:
        """For each node type, how many of the model's numbers take the bytes of a row."""
        return tuple(-(-size // self.element_bytes) for size in self.feature_bytes)

    @property
    def is_compact(self) -> NDArray[np.bool_]:
        """By node type."""
        return np.array([row is not None for row in self.compact] or [False] * len(self.feature_widths))

    def compact_share(self, counts: Sequence[int]) -> float | None:
        """The bytes of so many nodes of each type, as a share of their dense rows'. None if all are dense."""
        dense = np.dot(counts, self.feature_widths) * self.element_bytes
        return float(np.dot(counts, self.feature_bytes) / dense) if self.is_compact.any() and dense else None

    def product_shares(self, is_gpu: NDArray[np.bool_]) -> NDArray[np.float64]:
        """[types, ranks], as in `CompactRow`. A GPU makes every row dense before it multiplies."""
        shares = [row.product_share if row else 1.0 for row in self.compact] or [1.0] * len(self.feature_widths)
        return np.where(is_gpu, 1.0, np.array(shares)[:, None])

    @property
    def vector_types(self) -> tuple[bool, ...]:
        """For each node type, whether its nodes have learned vectors."""
        return self.inputs.vector_types or (self.inputs.vector_width > 0,)

    @property
    def is_typed(self) -> bool:
        """Whether each node type has an encoder, which gives rows of `model.width`."""
        return bool(self.inputs.type_widths)

    @property
    def first_width(self) -> int:
        """Of a node's first row."""
        return self.model.width if self.is_typed else self.inputs.width(self.features)

    def encoder_work(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        """Dense, [types, ranks] as `product_shares` are: for one node's first row, forward and backward."""
        own, width, vector = np.array(self.feature_widths)[:, None] * shares, self.model.width, self.inputs.vector_width
        of_vector = (vector not in (0, width)) * 6 * vector * width + 3 * PASS * vector  # zeros are mapped too
        return 4 * own * width + PASS * (4 * own + 10 * width) + of_vector

    @property
    def age_work(self) -> int:
        """Dense, in time: for a node's first row at one moment."""
        return self.inputs.timed * (4 * AGE_WIDTH * self.model.width + PASS * (8 * self.model.width + 4 * AGE_WIDTH))

    @property
    def vector_bytes(self) -> int:
        """Of one node's learned vector."""
        return self.inputs.vector_width * self.parameter_bytes

    @property
    def is_shallow(self) -> bool:
        """Whether its only weights are those that map a node's own inputs."""
        return self.model.type == "lightgcn" or self.model.layers == 0

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.precision]

    @property
    def linear(self) -> bool:
        return is_linear(self.model, self.backend, self.inputs)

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
        return not (self.model.head or self.pairs) and self.outputs > self.layers[-1].inputs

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
        row = self.first_width
        first, last = model.width if model.projection else row, model.width if model.head else self.outputs
        is_ready = first == last and (self.is_typed or not (self.inputs.features or model.projection))
        if model.type == "lightgcn" and model.layers:
            light = Layer(model.type, last, last, model.hidden, False, self.linear, False, False, weightless=True)
            return replace(light, features=0 if is_ready else row), *[light] * (model.layers - 1)
        widths = [first, *[model.width] * (model.layers - 1), last]
        kind = model.type if model.type in MODEL_TYPES else "sage"  # the stand-in for a user's class
        extreme = model.aggr in ("min", "max")
        hidden = Layer(kind, 0, 0, model.hidden, False, self.linear, extreme, model.dropout > 0)
        kinds = self.inputs.message_types
        of_type = TYPE_VECTOR_WIDTH * (kinds > 0 and kind in ("gatv2", "transformer"))
        hidden = replace(hidden, edge_width=self.inputs.edge_width + of_type, type_width=of_type)
        hidden = replace(hidden, message_types=kinds, node_types=len(self.feature_widths), heads=model.heads)
        layers = [replace(hidden, inputs=inputs, outputs=outputs) for inputs, outputs in pairwise(widths)]
        layers[0] = replace(layers[0], first=not (self.inputs.vector_width or self.is_typed))
        if not model.layers:
            layers[0] = replace(layers[0], kind=OWN_ROW, extreme=False, weightless=is_ready)
        if model.projection and not self.is_typed:
            layers[0] = replace(layers[0], first=False, features=row)
        return tuple(layers)

    @cached_property
    def parameters(self) -> int:
        """Those that every rank holds, and whose gradients are summed. The nodes' vectors are not among them."""
        model, hidden = self.model, self.layers if self.model.head else self.layers[:-1]
        hidden = () if self.is_shallow else hidden
        norms = sum(2 * layer.outputs for layer in hidden if model.layer_norm)
        skips = sum(x.inputs * x.outputs for x in hidden if model.residual and x.inputs != x.outputs)
        first = self.layers[0]
        before = bool(first.features) * (first.features + 1) * first.inputs
        before += self.encoder_parameters + (len(self.inputs.type_widths) or 2) * self.inputs.vector_width  # fallbacks
        after = self.head_parameters + (self.pairs.parameters if self.pairs else 0)
        return before + sum(layer.parameters for layer in self.layers) + norms + skips + after

    @property
    def encoder_parameters(self) -> int:
        inputs, width = self.inputs, self.model.width
        rows = sum(own + bool(own) + 1 for own in inputs.type_widths) + inputs.timed * AGE_WIDTH
        return self.is_typed * (rows + (inputs.vector_width != width) * inputs.vector_width) * width

    @property
    def parameter_bytes(self) -> int:
        """Of one parameter or output: the 16-bit types keep both in float32."""
        return max(self.element_bytes, 4)
