"""What is searched where the job says nothing else."""

from dataclasses import dataclass
from typing import Self

from halograph.flows.tuning.dimensions import Choice, Dimension, Range
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import LINKS
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job
from halograph.trainer.model.narrow_inputs import narrow_inputs
from halograph.trainer.objectives._links import LinkRecipe

MOST_COST = 3.0  # a trial's predicted time over that of the job's own settings
# A rate far outside these is no guide to a good one. Vectors that pass through no weights take larger steps.
LEAST_RATE, MOST_RATE, MOST_VECTOR_RATE = 0.001, 0.02, 0.1

Dimensions = dict[str, Dimension]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the space depends on beside the job's settings."""

    weighted: bool = False  # whether the edges have weights
    is_wide: bool = True  # whether `model.input_dropout` has any input to drop; if not, it spares the features
    passes_edge_features: bool = False
    has_features: bool = True  # and not only learned vectors
    links: LinkRecipe | None = None
    nodes: int = 0
    has_types: bool = False  # of edges, which only some layers tell apart
    timed: bool = False

    @classmethod
    def of(cls, graph: StoredGraph, card: ModelCard) -> Self:
        return cls(
            weighted=graph.weighted,
            is_wide=not card.inputs.features or any(len(narrow_inputs(x)) < x.width for x in card.node_transforms),
            passes_edge_features=card.inputs.edge_width > 0,
            has_features=card.inputs.features,
            links=LinkRecipe.of(card.target) if graph.unit == LINKS else None,
            nodes=graph.end_types[1].count if graph.end_types else graph.num_nodes,
            has_types=bool(graph.schema or card.inputs.message_types),
            timed=graph.timed,
        )


def usual_space(job: Job, traits: Traits) -> Dimensions:
    """By dotted key, around the job's own settings."""
    space = _rates(job, traits) | (_link_training(traits.links, traits.nodes) if traits.links else {})
    space |= _sampling_in_time(job) if traits.timed and job.model.layers else {}
    if job.train.warm_start:  # its weights fix the shape
        return space
    return space | _shape(job, traits)


def _sampling_in_time(job: Job) -> Dimensions:
    """Here the sample is part of the model, and not only a way to train it."""
    own = list(job.fanouts)
    scaled = [[x if x < 0 else max(int(x * factor), 1) for x in own] for factor in (0.5, 2)]
    fanouts = [job.train.fanouts and own, *(each for each in scaled if each != own)]
    return {"train.fanouts": Choice(fanouts), "train.neighbours": Choice(["latest", "uniform"])}


def _is_only_vectors(job: Job, traits: Traits) -> bool:
    """Whether the embeddings are learned vectors, or means of them."""
    model = job.model
    return not traits.has_features and (model.type == "lightgcn" or not (model.layers or model.projection))


def _rates(job: Job, traits: Traits) -> Dimensions:
    model, only_vectors = job.model, _is_only_vectors(job, traits)
    rate = min(max(job.train.lr, LEAST_RATE), MOST_VECTOR_RATE if only_vectors else MOST_RATE)
    space: Dimensions = {"train.lr": Range(rate / 5, rate * 5, log=True)}
    if not only_vectors:
        space["train.weight_decay"] = Range(1e-6, 3e-3, log=True)
    is_light = model.type == "lightgcn" and model.layers > 0  # which drops nothing but features
    if is_light and only_vectors:
        return space
    if not (is_light or only_vectors):
        space["model.dropout"] = Range(0.0, 0.5)
    if traits.is_wide:
        space["model.input_dropout"] = Range(0.0, 0.9 if traits.has_features else 0.5)
    elif model.input_dropout is None:
        space["model.input_dropout"] = Choice([None, 0.0])
    return space


def _link_training(links: LinkRecipe, nodes: int) -> Dimensions:
    """`Space` keeps the temperature for trials with the cosine head, and the penalty for the others."""
    drawn = min(links.negatives, nodes)  # asking for more changes nothing
    counts = {max(drawn // 4, 1), links.negatives, drawn * 4 if drawn < nodes else links.negatives}
    return {
        "train.negatives": Choice(sorted(counts)),
        "train.negatives_by": Choice(["uniform", "popularity"]),
        "train.temperature": Range(min(links.temperature, 0.04), max(links.temperature, 0.5), log=True),
        "train.embedding_penalty": Range(1e-5, max(links.penalty * 3, 0.1), log=True),
    }


def _shape(job: Job, traits: Traits) -> Dimensions:
    model, links, built_in = job.model, traits.links, job.model.type in MODEL_TYPES
    space: Dimensions = {}
    if not (job.vector_width and _is_only_vectors(job, traits)):  # else `data.nodes.embedding` is the width
        space["model.hidden"] = Choice(sorted({max(model.hidden // 2, 1), model.hidden, model.hidden * 2}))
    if built_in and (model.layers or not links):
        space["model.layers"] = Choice(list(range(max(model.layers - 1, 1), model.layers + (2 if links else 3))))
        if model.type != "lightgcn" and not traits.weighted:  # no other than those two heeds weights
            types = ATTENTION_TYPES if traits.passes_edge_features else ("sage", "gcn", "gat")
            space["model.type"] = Choice(sorted({*(("sage", "gat") if traits.has_types else types), model.type}))
    if links:
        # `mlp` is tried only on request: ranking all nodes with it takes far longer than training.
        heads = ("distmult", "complex") if links.relations else ("dot", "cosine")
        space["model.link_head"] = Choice([links.head] if links.head == "mlp" else sorted({*heads, links.head}))
        if model.type == "lightgcn":
            space["model.length_power"] = Range(0.0, max(model.length_power, 1.0))
    elif built_in or model.head:
        space["model.label_inputs"] = Choice([False, True])
    return space
