"""What `model.type: auto` chooses for the tasks on nodes."""

import math
from dataclasses import dataclass
from typing import Self

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.inputs.terms import OWN_PLACES
from halograph.storage.settings.job import AutoJob, Job, ModelSettings
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key, fanouts, given, schedule
from halograph.trainer.model.narrow_inputs import MOST_NARROW, WIDEST_NARROW
from halograph.trainer.objectives import objective_type

# Beyond either, mini-batches learn sooner than steps on the whole graph, and take less memory.
MOST_FULL_EDGES, MOST_FULL_VALUES = 5_000_000, 150_000_000
ROWS_KEPT = 10  # hidden rows that a step on the whole graph holds for each node
MOST_LABEL_VALUES = 100_000_000  # nodes x outputs, which each worker holds while it works out the label inputs
FULL_EPOCHS = 200
SAMPLED_STEPS = 1000  # aimed at, within these numbers of epochs:
LEAST_EPOCHS, MOST_EPOCHS = 5, 30
FANOUTS = (15, 10, 5)


@dataclass(frozen=True)
class Sizes:
    nodes: int
    edges: int
    weighted: bool
    examples: int  # for training
    classes: int  # none where the labels are numbers
    inputs: int  # roughly, as the transform has yet to be fitted
    is_wide: bool  # whether it has inputs that `model.input_dropout` would drop

    @classmethod
    def of(cls, job: Job, graph: StoredGraph) -> Self:
        """Of several node types, the inputs are those of the widest."""
        most_terms = {"text": job.data.text_width, "tags": OWN_PLACES, "hashed category": OWN_PLACES}
        by_table = [
            [most_terms.get(c["kind"]) or len(c.get("categories", ())) or c["width"] for c in table.columns]
            for table in graph.node_tables
        ]
        examples, widths = (
            int(objective_type(job.task, graph.label_kind).members(graph, TRAIN).sum()),
            max(by_table, key=sum),
        )
        is_wide = max(widths, default=0) > WIDEST_NARROW or len(widths) > MOST_NARROW
        return cls(graph.num_nodes, graph.num_edges, graph.weighted, examples, len(graph.classes), sum(widths), is_wide)

    @property
    def width(self) -> int:
        """Of the hidden layers. More examples can fit more weights, and many classes need the room."""
        if self.examples > 500_000 or self.classes > 64:
            return 256
        return 128 if self.examples > 50_000 or self.classes > 32 else 64

    @property
    def can_memorise(self) -> bool:
        """Whether even a linear model could fit every training label."""
        return self.examples < self.inputs


def choices(job: AutoJob, graph: StoredGraph) -> Choices:
    sizes = Sizes.of(job, graph)
    mode = given(job, "train.mode", _mode(sizes))
    train = _full(job, sizes) if mode == "full" else _sampled(job, sizes)
    return by_dotted_key(model=_model(job, sizes, mode), train=train)


def _mode(sizes: Sizes) -> str:
    values = sizes.nodes * (sizes.inputs + ROWS_KEPT * sizes.width)
    return "full" if sizes.edges <= MOST_FULL_EDGES and values <= MOST_FULL_VALUES else "sampled"


def _model(job: AutoJob, sizes: Sizes, mode: str) -> Choices:
    asked = job.model
    has_head = asked.head or "model.head" not in job.given
    return {
        "type": _layer_type(asked, sizes, mode),
        "layers": asked.layers,
        "hidden": max(sizes.width // asked.heads, 8),
        "projection": True,
        "residual": True,
        "layer_norm": True,
        "head": True,
        "label_inputs": has_head and sizes.nodes * max(sizes.classes, 1) <= MOST_LABEL_VALUES,
        # Dropout shifts the scale of what a layer normalises, which a predicted number feels and a class does not.
        "dropout": 0.3 if sizes.can_memorise and sizes.classes else 0.1,
        "input_dropout": 0.6 if sizes.is_wide else 0.0,
    }


def _layer_type(asked: ModelSettings, sizes: Sizes, mode: str) -> str:
    """Attention scores best, and costs up to twice as much, which a large graph would feel."""
    if sizes.weighted:
        return "gcn"  # no other heeds weights
    if asked.aggr:
        return "sage"
    return "gat" if mode == "full" or asked.heads > 1 else "sage"


def _full(job: AutoJob, sizes: Sizes) -> Choices:
    rate = 0.02 if not sizes.is_wide else 0.005 if sizes.can_memorise and sizes.classes else 0.01
    return {"mode": "full", "lr": rate, **schedule(job, FULL_EPOCHS)}


def _sampled(job: AutoJob, sizes: Sizes) -> Choices:
    batch_size = given(job, "train.batch_size", 1024 if sizes.examples > 20_000 else 256)
    epochs = round(SAMPLED_STEPS / max(math.ceil(sizes.examples / batch_size), 1))
    train = {"mode": "sampled", "lr": 0.005, "batch_size": batch_size, "fanouts": fanouts(job.model.layers, FANOUTS)}
    return train | schedule(job, min(max(epochs, LEAST_EPOCHS), MOST_EPOCHS))
