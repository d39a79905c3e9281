"""What `model.type: auto` chooses for edges and links with times, beyond what it chooses for any task in time."""

import math

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.pairs import LINKS
from halograph.storage.settings.job import AutoJob
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key, fanouts, given, schedule
from halograph.tasks.train.recipe.links import end_vectors
from halograph.trainer.objectives._edges import MOST_LABEL_VALUES

# Of each message type. They are smaller than for nodes, as an example has two ends, and a link its negatives too.
EDGE_FANOUTS, LINK_FANOUTS = (16, 4), (10, 3)
STEPS, LEAST_EPOCHS, MOST_EPOCHS = 600, 3, 20
MOST_EPOCH_EXAMPLES = 250_000  # of more, an epoch draws a share, so that validation gets to choose among epochs


def choices(job: AutoJob, graph: StoredGraph, common: Choices) -> Choices:
    examples = int((graph.splits() == TRAIN).sum())
    share = given(job, "train.edge_share", min(MOST_EPOCH_EXAMPLES / max(examples, 1), 1.0))
    epochs = round(STEPS / max(math.ceil(share * examples / common["train.batch_size"]), 1))
    train = {"edge_share": share, **schedule(job, min(max(epochs, LEAST_EPOCHS), MOST_EPOCHS))}
    own = _links(job, graph, common) if graph.unit == LINKS else _edges(job, graph, examples)
    return {key: value for key, value in common.items() if key != "train.fanouts"} | by_dotted_key(train=train) | own


def _edges(job: AutoJob, graph: StoredGraph, examples: int) -> Choices:
    fits = examples * max(len(graph.classes), 1) <= MOST_LABEL_VALUES
    chosen = {"model.label_inputs": given(job, "model.head", True) and fits} | _fanouts(job.model.layers, EDGE_FANOUTS)
    # As without times, a plain graph gets no vectors, which would learn its labels by heart.
    return chosen | ({"data.nodes.embedding": 0} if job.model.layers and not job.data.is_typed else {})


def _links(job: AutoJob, graph: StoredGraph, common: Choices) -> Choices:
    assert graph.schema is not None
    # Other tables are often two hops away, as a user's items are by way of its orders.
    layers = given(job, "model.layers", 1 if len(graph.schema.edges) == 1 else job.model.layers)
    width = given(job, "model.hidden", common["model.hidden"]) * job.model.heads
    model = {"layers": layers, "link_head": "complex" if width % 2 == 0 else "distmult"}
    # Unlike a softmax, it makes the scores of different sources and times comparable.
    train = {"loss": "binary"}
    return end_vectors(job, graph, width) | by_dotted_key(model=model, train=train) | _fanouts(layers, LINK_FANOUTS)


def _fanouts(layers: int, outwards: tuple[int, ...]) -> Choices:
    return {"train.fanouts": fanouts(layers, outwards)} if layers else {}
