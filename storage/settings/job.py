"""A job: everything that a job file says. `flows` checks the types; the ranges are checked here."""

import math
import re
from dataclasses import dataclass, fields
from typing import Literal

from halograph.storage.settings.baselines import BaselinesSettings
from halograph.storage.settings.data import AUTO, DataSettings, TargetSettings
from halograph.storage.settings.drift import DriftSettings
from halograph.storage.settings.fields import parse_bytes, parse_rate, require, setting
from halograph.storage.settings.predict import PredictSettings
from halograph.storage.settings.registry import RegistrySettings
from halograph.storage.settings.tune import TuneSettings

ATTENTION_TYPES = ("gat", "gatv2", "transformer")
MODEL_TYPES = ("gcn", "sage", "gin", *ATTENTION_TYPES, "lightgcn")
ORDERINGS = ("none", "degree", "rcm", "community")
MOST_LAYERS = 10_000  # far beyond any use; lists of this length are made before the plan can refuse a model


@dataclass(frozen=True, kw_only=True)
class MappingSettings:
    strategy: Literal["auto", "equal", "proportional", "random"] = setting(
        "auto",
        doc="How nodes are shared among workers: METIS parts that are `equal` or `proportional` to measured speed, "
        "or `random` owners as a baseline. `auto` searches for the workers and shares with the least predicted time.",
    )
    migration: Literal["auto", "none"] = setting(
        "auto",
        doc="`auto` moves traffic off slow links by relays, partial sums, recomputation and grouped gradient sums, "
        "and overlaps it with work. `none` sends every row from its owner to each consumer.",
    )


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    policy: Literal["auto", "none", "degree", "lru", "affinity", "lookahead"] = setting(
        "auto",
        doc="Which remote feature rows a worker holds in sampled mode. `auto` starts as `lookahead`, and adapts to "
        "the links and stalls that it measures while training.",
    )
    size: str | int = setting(
        "20%", doc="Per worker: a share of all nodes (`20%`) or bytes (`2GB`). Capped by the worker's memory."
    )
    embedding_max_age: int = setting(
        0, doc="Approximate, in sampled mode: reuse a remote node's first-layer output for this many steps. 0 is exact."
    )
    lossy_below: str | None = setting(
        None,
        doc="Approximate, in sampled mode: training rows cross links slower than this (`500Mbit`) as bfloat16.",
    )

    def __post_init__(self) -> None:
        require(self._parse() is not None, "cache.size", self.size, "a share such as 20% or a size such as 2GB")
        age = self.embedding_max_age
        require(0 <= age < 2**31, "cache.embedding_max_age", age, "a number of steps, or 0")
        require(age == 0 or self.policy != "none", "cache.embedding_max_age", age, "0 where cache.policy is none")
        require(self.lossy_rate() >= 0, "cache.lossy_below", self.lossy_below, "a rate such as 500Mbit")

    def lossy_rate(self) -> float:
        """In bytes a second."""
        return 0.0 if self.lossy_below is None else parse_rate(self.lossy_below)

    def rows(self, num_nodes: int, row_bytes: int) -> int:
        """How many rows `size` comes to."""
        share, size = self._parse() or (0.0, 0)
        return min(num_nodes, int(share * num_nodes) + size // max(row_bytes, 1))

    def _parse(self) -> tuple[float, int] | None:
        text = str(self.size).strip()
        if re.fullmatch(r"\d+(\.\d+)?\s*%|0", text):
            return float(text.rstrip("%")) / 100, 0
        size = parse_bytes(text)
        return None if size is None else (0.0, size)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    type: str = setting(
        "gcn",
        doc="`gcn`, `sage`, `gin`, `gat`, `gatv2`, `transformer`, `lightgcn` for links, or your own "
        "`package.module:Class`. `auto` "
        "[chooses](../guides/models.md#auto) the type, and inputs, `model` and `train` keys that you leave out.",
    )
    layers: int = setting(2, doc="Number of layers, which is the number of hops. With 0, no node sees another.")
    hidden: int = setting(64, doc="Hidden width; per head, for attention.")
    heads: int = setting(1, doc="Attention heads. The last layer has one.")
    dropout: float = setting(0.5, doc="Dropout on each layer's input, and on attention weights.")
    aggr: Literal["sum", "mean", "min", "max"] | None = setting(
        None, doc="Aggregation, for `sage` (default `mean`) and `gin` (default `sum`)."
    )
    layer_norm: bool = setting(False, doc="Layer normalisation after each hidden layer.")
    residual: bool = setting(False, doc="Add each hidden layer's input to its output, projected where widths differ.")
    projection: bool = setting(
        False, doc="Pass each node's features through a dense layer before the first hop.", added=True
    )
    head: bool = setting(
        False, doc="Keep the last layer as wide as the others, and let a small network give the outputs.", added=True
    )
    input_dropout: float | None = setting(
        None, doc="Dropout on wide features, such as text, in place of `model.dropout` on all features.", added=True
    )
    label_inputs: bool = setting(
        False,
        doc="Show the head the training labels one and two hops away. No node sees its own. Needs `model.head`.",
        added=True,
    )
    link_head: Literal["dot", "cosine", "mlp", "distmult", "complex"] | None = setting(
        None,
        doc="Links: [how two embeddings make a score](../guides/links.md#heads). Default `dot`, or `complex` where "
        "the edges have relations.",
        added=True,
    )
    length_power: float = setting(
        0.0,
        doc="Links: outside training, the `cosine` head multiplies by each embedding's length to this power. Under "
        "`lightgcn` that favours well-linked nodes.",
        added=True,
    )

    def __post_init__(self) -> None:
        named = self.type in (AUTO, *MODEL_TYPES) or re.fullmatch(r"\w+(\.\w+)*:\w+", self.type) is not None
        require(named, "model.type", self.type, f"one of {', '.join(MODEL_TYPES)}, auto, or package.module:Class")
        require(self.layers >= 0, "model.layers", self.layers, "at least 0")
        for key in ("hidden", "heads"):
            require(getattr(self, key) >= 1, f"model.{key}", getattr(self, key), "at least 1")
        require(self.layers <= MOST_LAYERS, "model.layers", self.layers, f"at most {MOST_LAYERS:,}")
        for key in ("dropout", "input_dropout"):
            require(0 <= (getattr(self, key) or 0) < 1, f"model.{key}", getattr(self, key), "at least 0 and below 1")
        require(0 <= self.length_power <= 2, "model.length_power", self.length_power, "between 0 and 2")
        if self.type != AUTO:
            require(self.head or not self.label_inputs, "model.head", self.head, "true, as model.label_inputs is")
        if self.type in MODEL_TYPES:
            attends = self.type in ATTENTION_TYPES
            require(attends or self.heads == 1, "model.heads", self.heads, f"1, as {self.type} has no attention")
            aggregates = self.type in ("sage", "gin")
            require(aggregates or self.aggr is None, "model.aggr", self.aggr, "left out, as only sage and gin take it")
        elif self.type != AUTO:
            require(self.layers >= 1, "model.layers", self.layers, "at least 1 in a class of your own")
        for key in ("residual", "layer_norm", "projection") if self.type == "lightgcn" else ():
            require(not getattr(self, key), f"model.{key}", True, "left out, as lightgcn's layers have no weights")

    @property
    def width(self) -> int:
        """Of a hidden layer's output."""
        return self.hidden * self.heads

    @property
    def depth(self) -> int:
        """How many layers run. `layers: 0` has one, which takes each node's own row and none of its neighbours'."""
        return max(self.layers, 1)

    @property
    def attends(self) -> bool:
        """Whether it has attention layers, which are the built-in ones that can use edges' features."""
        return self.type in ATTENTION_TYPES and self.layers > 0

    @property
    def feature_dropout(self) -> float:
        return self.dropout if self.input_dropout is None else self.input_dropout


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    mode: Literal["full", "sampled"] = setting("full", doc="Each step on the whole graph, or on sampled mini-batches.")
    epochs: int = setting(200, doc="Number of epochs.")
    patience: int | None = setting(None, doc="Stop after this many epochs without a better validation score.")
    validate_every: int = setting(
        1, doc="Validate after every so many epochs, and after the last. Only those epochs can be kept.", added=True
    )
    lr: float = setting(0.01, doc="Adam's learning rate.")
    schedule: Literal["constant", "cosine"] = setting(
        "constant", doc="`cosine` warms the learning rate up, and lowers it towards 0 by the last epoch.", added=True
    )
    weight_decay: float = setting(5e-4, doc="Adam's L2 penalty.")
    seed: int = setting(0, doc="Decides the initial weights, batches, samples and dropout masks.")
    batch_size: int = setting(1024, doc="Sampled mode: the most examples in a step, over all workers together.")
    fanouts: tuple[int, ...] | None = setting(
        None,
        doc="Sampled mode: neighbours per node at each hop, from the seeds outwards; -1 for all. Default 10 each. In a "
        "typed graph, of each edge type and direction.",
    )
    neighbours: Literal["latest", "uniform"] = setting(
        "latest", doc="Where examples have times: which of a node's earlier neighbours fill the fanout.", added=True
    )
    delay: float = setting(
        0.0,
        doc="Where examples have times: train half of them on tables that are [out of date](../guides/time.md#tables-"
        "that-end-early) by up to so many days, or units of the times.",
        added=True,
    )
    class_weights: Literal["none", "balanced"] | dict[str | int, float] = setting(
        "none", doc="Weights in the loss: `balanced` by inverse frequency, or a map such as `{fraud: 10}`."
    )
    loss: str | None = setting(
        None,
        doc="For regression: `mse` (the default), or `l1` or `huber`, which heed outliers less. For links: `softmax` "
        "(the default), `listwise`, `bpr` or `binary`.",
        added=True,
    )
    steps_per_epoch: int = setting(
        8, doc="Full mode, for links and edges: the steps among which an epoch's examples are shared.", added=True
    )
    edge_share: float = setting(
        1.0, doc="Links and edges: the share of the training examples that each epoch draws afresh.", added=True
    )
    negatives: int | None = setting(
        None,
        doc="Links: the wrong destinations that each link is held against. Default 256, or 8 with the `mlp` head.",
        added=True,
    )
    negatives_by: Literal["uniform", "popularity"] = setting(
        "uniform", doc="Links: whether all nodes are drawn alike, or those with many links more often.", added=True
    )
    mask_batch: bool = setting(
        True, doc="Links: take the links that a step learns from out of the graph for that step.", added=True
    )
    temperature: float = setting(0.1, doc="Links: what the `cosine` head's scores are divided by.", added=True)
    embedding_penalty: float = setting(
        0.0, doc="Links: the weight in the loss of the cubed entries of a link's embeddings and relation.", added=True
    )
    warm_start: str | None = setting(None, doc="Start from a registered model: `NAME@ALIAS` or `NAME/VERSION`.")
    backend: Literal["native", "reference", "dgl"] = setting(
        "native", doc="Whose operators run the model: our kernels, plain torch, or DGL's."
    )
    precision: Literal["float32", "float64", "bfloat16", "float16"] = setting(
        "float32", doc="Type of features and activations. The 16-bit types keep weights and sums in float32."
    )
    timeout: float = setting(600.0, doc="Seconds without progress on any rank before the ranks count as stuck.")
    restarts: int = setting(2, doc="How often the ranks restart from the last checkpoint after one dies or sticks.")
    checkpoint_seconds: float = setting(60.0, doc="Least time between checkpoints, which fall at the end of an epoch.")

    def __post_init__(self) -> None:
        for key in ("epochs", "patience", "validate_every", "batch_size", "steps_per_epoch", "negatives"):
            value = getattr(self, key)
            require(value is None or value >= 1, f"train.{key}", value, "at least 1")
        require(0 < self.edge_share <= 1, "train.edge_share", self.edge_share, "above 0 and at most 1")
        for key in ("lr", "timeout", "temperature"):
            require(0 < getattr(self, key) < math.inf, f"train.{key}", getattr(self, key), "above 0")
        for key in ("weight_decay", "restarts", "checkpoint_seconds", "embedding_penalty", "delay"):
            require(0 <= getattr(self, key) < math.inf, f"train.{key}", getattr(self, key), "at least 0")
        require(0 <= self.seed < 2**63, "train.seed", self.seed, "between 0 and 2^63")
        fanouts = self.fanouts or ()
        require(all(f == -1 or 1 <= f < 2**31 for f in fanouts), "train.fanouts", list(fanouts), "positive, or -1")
        if isinstance(self.class_weights, dict):
            positive = all(0 < weight < math.inf for weight in self.class_weights.values())
            require(positive, "train.class_weights", self.class_weights, "above 0")

    def validates_after(self, epochs: int) -> bool:
        return epochs % self.validate_every == 0 or epochs >= self.epochs

    def fanouts_for(self, layers: int) -> tuple[int, ...]:
        """One for each layer that runs."""
        return (0,) if layers == 0 else (10,) * layers if self.fanouts is None else tuple(self.fanouts)

    def steps_for(self, pairs: int, whole: bool) -> int:
        """In an epoch over so many training links or edges. With `whole`, each step takes the whole graph."""
        drawn = math.ceil(self.edge_share * pairs)
        return min(self.steps_per_epoch, drawn) if whole else math.ceil(drawn / self.batch_size)

    def mode_for(self, layers: int) -> str:
        """Without layers there is no graph to take whole."""
        return self.mode if layers else "sampled"


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str = setting(doc="MLflow experiment and registered model. Default: the job file's name.")
    task: str = setting("node_classification", doc="What is learned: see [Tasks](../guides/tasks.md).")
    data: DataSettings = setting(doc="The input tables.")
    target: TargetSettings | None = setting(None, doc="The labels, where they are not in the node table.", added=True)
    reorder: Literal["auto", "none", "degree", "rcm", "community"] = setting(
        "auto", doc="Order of nodes in memory. `auto` times the job's layer and reorders only where that repays."
    )
    mapping: MappingSettings = setting(MappingSettings(), doc="Which worker owns which node.")
    cache: CacheSettings = setting(CacheSettings(), doc="The feature cache.")
    model: ModelSettings = setting(ModelSettings(), doc="The network.")
    train: TrainSettings = setting(TrainSettings(), doc="The optimisation.")
    predict: PredictSettings = setting(PredictSettings(), doc="The output.")
    registry: RegistrySettings = setting(RegistrySettings(), doc="When the `champion` alias moves.")
    baselines: BaselinesSettings = setting(BaselinesSettings(), doc="What the model is compared with.", added=True)
    drift: DriftSettings = setting(DriftSettings(), doc="The guard against data that has changed.", added=True)
    tune: TuneSettings = setting(TuneSettings(), doc="What `halograph tune` searches.", added=True)

    def __post_init__(self) -> None:
        plain = re.fullmatch(r"\w[\w -]{0,99}", self.name) is not None
        require(plain, "name", self.name, "up to 100 letters, digits, spaces, dashes and underscores")
        if self.target and self.target.path and self.data.nodes:
            label = self.data.nodes.label
            require(label in (AUTO, None), "data.nodes.label", label, "left out, as the labels come from target.path")
        fanouts = self.train.fanouts
        matches = fanouts is None or len(fanouts) == self.model.layers
        require(
            matches, "train.fanouts", list(fanouts or ()), f"{self.model.layers} long, one for each of model.layers"
        )
        age = self.cache.embedding_max_age
        require(
            age == 0 or self.model.layers > 1, "cache.embedding_max_age", age, "0, as the model has no hidden layer"
        )
        fresh = age == 0 or self.model.type != "lightgcn"
        require(fresh, "cache.embedding_max_age", age, "0, as lightgcn's layers all need the first one's inputs")

    @property
    def fanouts(self) -> tuple[int, ...]:
        return self.train.fanouts_for(self.model.layers)

    @property
    def vector_width(self) -> int | None:
        """`data.nodes.embedding`, or the largest of any node type. None where the task is left to decide."""
        return max((each.embedding for each in self.data.node_entries if each.embedding is not None), default=None)

    @property
    def mode(self) -> str:
        return self.train.mode_for(self.model.layers)


@dataclass(frozen=True, kw_only=True)
class AutoJob(Job):
    """A job with `model.type: auto`, until its data has been read. Only the keys in `given` are the user's."""

    given: frozenset[str] = frozenset()  # dotted

    def plain(self) -> Job:
        return Job(**{each.name: getattr(self, each.name) for each in fields(Job)})
