"""What `model.type: auto` chooses for the tasks on edges."""

import math

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.settings.job import AutoJob
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key, fanouts, given, schedule
from halograph.trainer.objectives._edges import MOST_LABEL_VALUES

# An epoch takes the whole graph several times, so mini-batches win on a smaller graph than they do for nodes.
MOST_FULL_EDGES, MOST_FULL_NODES = 500_000, 100_000
FULL_EPOCHS = 40
SAMPLED_STEPS = 1000  # aimed at, within these numbers of epochs:
LEAST_EPOCHS, MOST_EPOCHS = 5, 30
MOST_EPOCH_EDGES = 1_000_000  # of more, an epoch draws a share, so that validation gets to choose among epochs
FANOUTS = (10, 5)


def choices(job: AutoJob, graph: StoredGraph) -> Choices:
    examples = int((graph.splits() == TRAIN).sum())
    is_small = graph.num_edges <= MOST_FULL_EDGES and graph.num_nodes <= MOST_FULL_NODES
    mode = given(job, "train.mode", "full" if is_small and job.model.layers else "sampled")
    train = schedule(job, FULL_EPOCHS) if mode == "full" and job.model.layers else _sampled(job, examples)
    return by_dotted_key(model=_model(job, graph, examples), train={"mode": mode, "lr": 0.005, **train})


def _model(job: AutoJob, graph: StoredGraph, examples: int) -> Choices:
    asked, outputs = job.model, max(len(graph.classes), 1)
    has_head = asked.head or "model.head" not in job.given
    width = 128 if examples > 500_000 or outputs > 32 else 64 if examples > 50_000 else 32
    return {
        "type": _layer_type(job, graph),
        "layers": asked.layers,
        "hidden": max(width // asked.heads, 8),
        "projection": True,
        "residual": True,
        "layer_norm": True,
        "head": True,
        "label_inputs": has_head and examples * outputs <= MOST_LABEL_VALUES,
        "dropout": 0.1,
    }


def _layer_type(job: AutoJob, graph: StoredGraph) -> str:
    if graph.weighted:
        return "gcn"  # no other heeds weights
    if job.model.aggr:
        return "sage"
    if graph.edge_table():
        return "transformer"  # its messages hold the edges' features, where the others only attend by them
    return "gat" if job.model.heads > 1 else "sage"


def _sampled(job: AutoJob, examples: int) -> Choices:
    batch_size = given(job, "train.batch_size", 1024 if examples > 20_000 else 256)
    share = given(job, "train.edge_share", min(MOST_EPOCH_EDGES / max(examples, 1), 1.0))
    epochs = round(SAMPLED_STEPS / max(math.ceil(share * examples / batch_size), 1))
    train = {"batch_size": batch_size, "edge_share": share, "fanouts": fanouts(job.model.layers, FANOUTS)}
    return train | schedule(job, min(max(epochs, LEAST_EPOCHS), MOST_EPOCHS))
