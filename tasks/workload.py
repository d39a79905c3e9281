"""What a job asks of its workers, from its model's card and its graph. Every planning stage starts from this."""

import math
from dataclasses import replace

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.settings.job import Job
from halograph.trainer.cost.workload import PASS, PairWork, Workload
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives._links import LinkRecipe, chunk_size

# By head: how many rows it makes of a query, with their gradients, beside the source's own.
QUERY_ROWS = {"dot": 0, "cosine": 2, "distmult": 3, "complex": 5, "mlp": 3}
TAKEN_COPIES = 3  # of a row that a batch takes: itself, its gradient, and that again when the gradients are joined
PENALTY_ROWS = 7
SCORE_PASSES = 4  # over a score, from the product to its gradient


def workload_of(job: Job, card: ModelCard, graph: StoredGraph) -> Workload:
    objective = objective_of(card.target)
    encoder = replace(job, model=objective.encoder(job.model))
    workload = replace(Workload.of(encoder, card.transform.width, objective.embedding_width), inputs=card.inputs)
    if objective.unit == NODES:
        return workload
    training = max(int(objective.members(graph, TRAIN).sum()), 1)  # a graph that is only scored may have none
    steps = job.train.steps_for(training, whole=job.mode == "full")
    examples = math.ceil(job.train.edge_share * training / steps)
    if objective.unit == LINKS:
        return replace(workload, pairs=_link_work(job, LinkRecipe.of(card.target), graph, steps, examples))
    return replace(workload, pairs=_edge_work(card, workload.outputs, objective.width, steps, examples))


def _link_work(job: Job, recipe: LinkRecipe, graph: StoredGraph, steps: int, examples: int) -> PairWork:
    width, is_mlp = recipe.width, recipe.head == "mlp"
    ways = 2 if not graph.two_sided and (graph.undirected or graph.relations) else 1
    negatives = min(recipe.negatives, graph.num_nodes)
    chunks = math.ceil(ways * examples / chunk_size(negatives))
    rows = 2 * TAKEN_COPIES + QUERY_ROWS[recipe.head] + PENALTY_ROWS * bool(recipe.penalty)
    score_work = 6 * width * (width + 4 * PASS) if is_mlp else 6 * width + SCORE_PASSES * PASS
    score_elements = 6 * width if is_mlp else 1
    relations = 0 if recipe.head in ("dot", "cosine") else recipe.num_relation_rows * width
    return PairWork(
        steps=steps,
        examples=examples,
        parameters=relations + is_mlp * (width + 1) ** 2,
        example_work=ways * ((negatives + 1) * score_work + 2 * rows * width * PASS),
        example_elements=ways * rows * width,
        hides=job.train.mask_batch and job.model.layers > 0,
        draws=chunks * negatives,
        draw_elements=TAKEN_COPIES * width,
        by_popularity=job.train.negatives_by == "popularity",
        score_elements=ways * negatives * score_elements,
        chunks=chunks,
    )


def _edge_work(card: ModelCard, width: int, outputs: int, steps: int, examples: int) -> PairWork:
    inputs = 3 * width + (card.edge_transform.width if card.edge_transform else 0)
    parameters = (inputs + 1) * (width + outputs) + width * outputs
    elements = 3 * inputs + 4 * width + 6 * outputs
    return PairWork(
        steps=steps,
        examples=examples,
        parameters=parameters,
        example_work=6 * parameters + 2 * PASS * elements,
        example_elements=elements,
    )
