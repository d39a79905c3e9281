"""What `model.type: auto` chooses for links."""

import math

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.settings.data import AUTO
from halograph.storage.settings.job import AutoJob
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key, fanouts, given, schedule
from halograph.tasks.train.typed_card import has_vectors as type_has_vectors
from halograph.trainer.objectives._links import LISTWISE, has_features

# With fewer training links a node, vectors beside the features would learn those links by heart.
LEAST_LINKS_FOR_VECTORS = 4
MOST_NODES_AT_256, MOST_NODES_AT_128 = 20_000, 200_000  # for embeddings of those widths
# Beyond either, mini-batches take less memory than steps on the whole graph.
MOST_FULL_EDGES, MOST_FULL_VALUES = 30_000_000, 64_000_000
MANY_LINKS = 200_000  # from here, an epoch on the whole graph takes twice the steps, and more negatives
MANY_NEGATIVES = 1024
FULL_STEPS = 256  # aimed at, with vectors. Features alone need a third of that.
SAMPLED_STEPS, LEAST_EPOCHS, MOST_EPOCHS = 600, 5, 40
MOST_EPOCH_LINKS = 2_000_000  # of more, an epoch draws a share, so that validation gets to choose among epochs
FANOUTS = (10, 5)
MOST_NEGATIVES = 4096  # with relations, where each link is held against all nodes if there are no more


def choices(job: AutoJob, graph: StoredGraph) -> Choices:
    links = int((graph.splits() == TRAIN).sum())
    wants_messages = job.train.fanouts or _has_edge_features(job) or not graph.relations
    layers = given(job, "model.layers", job.model.layers if wants_messages else 0)
    kind, heads = _layer_type(job), job.model.heads
    is_light = kind == "lightgcn" or layers == 0
    head = given(job, "model.link_head", None) or ("complex" if graph.relations else "cosine")
    has_vectors = _wants_vectors(graph) if job.vector_width is None else job.vector_width > 0
    if graph.end_types:
        has_vectors = bool(end_vectors(job, graph, 1)) or any(type_has_vectors(job.data, x) for x in graph.end_types)
    hidden = given(job, "model.hidden", max(_width(graph, has_vectors, is_light) // heads, 8))

    model: Choices = {"type": kind, "layers": layers, "hidden": hidden, "link_head": head, "dropout": 0.0}
    train = _steps(job, graph, links, layers, hidden * heads, has_vectors)
    train["lr"] = 0.1 if graph.relations and layers == 0 else 0.05 if is_light and has_vectors else 0.005
    # LightGCN has no weights by which to pick out a link's own message, and learns faster from the whole graph.
    train["mask_batch"] = kind != "lightgcn" or bool(graph.relations)
    if has_features(graph):
        model["input_dropout"] = 0.5
    if head == "cosine":
        power = 0.35 if graph.two_sided else 0.5  # popularity tells less among items than among people
        model["length_power"] = power if has_vectors and kind == "lightgcn" and layers else 0.0
        train["temperature"] = 0.1 if has_vectors else 0.3
        if train["mode"] == "full" and layers and links >= MANY_LINKS:  # all nodes are embedded there anyway
            train["negatives"] = MANY_NEGATIVES
    elif head != "mlp" and graph.relations:
        train |= {"loss": LISTWISE, "negatives": MOST_NEGATIVES, "embedding_penalty": 0.02}
    vectors = {"data.nodes.embedding": hidden * heads} if has_vectors and has_features(graph) else {}
    vectors = end_vectors(job, graph, hidden * heads) if graph.end_types else vectors
    return vectors | by_dotted_key(model=model, train=train)


def end_vectors(job: AutoJob, graph: StoredGraph, width: int) -> Choices:
    """In a typed graph or one with times, vectors for those of the ends' types that would otherwise get none."""
    if not _wants_vectors(graph):
        return {}
    entries = job.data.node_types or {}
    lacking = [kind for kind in graph.end_types or () if not type_has_vectors(job.data, kind)]
    left_open = [kind for kind in lacking if getattr(entries.get(kind.name, job.data.nodes), "embedding", None) is None]
    return {f"{kind.key}.embedding": job.vector_width or width for kind in left_open}


def _wants_vectors(graph: StoredGraph) -> bool:
    nodes = sum({kind.name: kind.count for kind in graph.end_types}.values()) if graph.end_types else graph.num_nodes
    has_many_links = (graph.splits() == TRAIN).sum() >= LEAST_LINKS_FOR_VECTORS * nodes
    return not has_features(graph) or bool(graph.relations) or bool(has_many_links)


def _width(graph: StoredGraph, has_vectors: bool, is_light: bool) -> int:
    if graph.num_nodes <= MOST_NODES_AT_256 and (graph.relations or not has_vectors):
        return 256
    return 128 if graph.num_nodes <= MOST_NODES_AT_128 and is_light else 64


def _has_edge_features(job: AutoJob) -> bool:
    return any(edges.features or edges.categories for edges in job.data.edge_entries)


def _layer_type(job: AutoJob) -> str:
    """LightGCN, unless the job has a setting that it lacks."""
    asked = job.model
    if asked.type != AUTO:  # that of a model to start from
        return asked.type
    if _has_edge_features(job):
        return "transformer"  # its messages hold the edges' features, where the others only attend by them
    if asked.heads > 1:
        return "gat"
    if asked.aggr:
        return "sage"
    has_weights = asked.projection or asked.residual or asked.layer_norm
    return "gcn" if has_weights or job.cache.embedding_max_age else "lightgcn"


def _steps(job: AutoJob, graph: StoredGraph, links: int, layers: int, width: int, has_vectors: bool) -> Choices:
    is_small = graph.num_edges <= MOST_FULL_EDGES and graph.num_nodes * width <= MOST_FULL_VALUES
    mode = given(job, "train.mode", "full" if is_small and layers else "sampled")
    if mode == "full" and layers:
        steps = given(job, "train.steps_per_epoch", 16 if links >= MANY_LINKS else 8)
        epochs = max(FULL_STEPS // (steps * (1 if has_vectors else 3)), LEAST_EPOCHS)
        return {"mode": mode, "steps_per_epoch": steps, **schedule(job, epochs)}
    batch_size = given(job, "train.batch_size", 4096 if links >= MANY_LINKS else 512)
    share = given(job, "train.edge_share", min(MOST_EPOCH_LINKS / max(links, 1), 1.0))
    epochs = round(SAMPLED_STEPS / max(math.ceil(share * links / batch_size), 1))
    train = {"mode": mode, "batch_size": batch_size, "edge_share": share}
    train |= {"fanouts": fanouts(layers, FANOUTS)} if layers else {}
    return train | schedule(job, min(max(epochs, LEAST_EPOCHS), MOST_EPOCHS))
