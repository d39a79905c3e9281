"""What a job asks of its workers, from its model's card and its graph. Every planning stage starts from this."""

import math
from dataclasses import replace

from halograph.storage.graph import TRAIN, StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import LINKS, NODES
from halograph.storage.settings.job import Job
from halograph.trainer.cost.memory import LOSS_COPIES
from halograph.trainer.cost.scoring import BLOCK_SCORES, LEAST_BLOCK_ROWS
from halograph.trainer.cost.workload import PASS, PairWork, Workload
from halograph.trainer.features.layout import compact_row
from halograph.trainer.features.survey import layouts_of
from halograph.trainer.objectives import objective_of
from halograph.trainer.objectives._edges import EdgeRecipe
from halograph.trainer.objectives._links import HISTORY_HIDDEN, HISTORY_INPUTS, LinkRecipe, chunk_size

# By head: how many rows it makes of a query, with their gradients, beside the source's own.
QUERY_ROWS = {"dot": 0, "cosine": 2, "distmult": 3, "complex": 5, "mlp": 3}
TAKEN_COPIES = 3  # of a row that a batch takes: itself, its gradient, and that again when the gradients are joined
PENALTY_ROWS = 7
END_ROWS = 7  # that an edge's head makes of its two ends, with their gradients
SHORTLIST_COPIES = 4  # of a score, in a graph so small that the search for the best sorts them all
RANKING_BLOCKS = 2.5  # a block of scores, the one before it, and flags. A network's rows take another
SCORE_PASSES = 4  # over a score, from the product to its gradient


def workload_of(job: Job, card: ModelCard, graph: StoredGraph) -> Workload:
    objective = objective_of(card.target)
    encoder = replace(job, model=objective.encoder(job.model))
    workload = replace(Workload.of(encoder, card.transform.width, objective.embedding_width), inputs=card.inputs)
    if any(layouts := layouts_of(graph, card)):
        rows = tuple(compact_row(layout, card) if layout else None for layout in layouts)
        workload = replace(workload, compact=rows)
    if objective.unit == NODES:
        return workload
    training = max(int(objective.members(graph, TRAIN).sum()), 1)  # a graph that is only scored may have none
    steps = job.train.steps_for(training, whole=job.mode == "full")
    examples = math.ceil(job.train.edge_share * training / steps)
    if objective.unit == LINKS:
        return replace(workload, pairs=_link_work(job, LinkRecipe.of(card.target), graph, steps, examples))
    work = _edge_work(EdgeRecipe.of(card.target), graph, objective.width, steps, examples)
    if graph.timed:  # it is scored a batch at a time, and only `predict.embeddings` needs a table
        at_once, kept = job.train.batch_size * work.example_elements, _end_types(graph) * job.predict.embeddings
        work = replace(work, scoring_elements=min(work.scoring_elements, at_once), embedded_types=kept)
    return replace(workload, pairs=work)


def node_counts(graph: StoredGraph) -> tuple[int, ...]:
    """For each node type, as `Workload.feature_widths` are."""
    return tuple(each.count for each in graph.schema.nodes) if graph.schema else (graph.num_nodes,)


def cache_bytes(job: Job, workload: Workload, graph: StoredGraph) -> int:
    """What `cache.size` comes to where rows differ in width: a share is one of all nodes' bytes."""
    total = sum(count * size for count, size in zip(node_counts(graph), workload.feature_bytes, strict=True))
    return job.cache.rows(total, 1) * (job.cache.policy != "none")


def _link_work(job: Job, recipe: LinkRecipe, graph: StoredGraph, steps: int, examples: int) -> PairWork:
    width, is_mlp = recipe.width, recipe.head == "mlp"
    ways, ends = query_ways(graph), graph.end_types
    queries, answers = (ends[0].count, ends[1].count) if ends else (graph.num_nodes,) * 2
    negatives = recipe.negatives if graph.timed else min(recipe.negatives, answers)
    chunks = math.ceil(ways * examples / chunk_size(negatives))
    rows = 2 * TAKEN_COPIES + QUERY_ROWS[recipe.head] + PENALTY_ROWS * bool(recipe.penalty)
    score_work = 6 * width * (width + 4 * PASS) if is_mlp else 6 * width + SCORE_PASSES * PASS
    score_elements = 6 * width if is_mlp else 1
    relations = 0 if recipe.head in ("dot", "cosine") else recipe.num_relation_rows * width
    all_scores = SHORTLIST_COPIES * queries * answers * recipe.num_relation_rows
    block = max(BLOCK_SCORES, LEAST_BLOCK_ROWS * answers)
    work = PairWork(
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
        scoring_elements=all_scores * score_elements if is_mlp else min(all_scores, block),
        scoring_chunks=RANKING_BLOCKS + is_mlp,
        embedding_tables=2 if job.predict.search == "exact" else 4,  # the candidates' too, and an index is built of two
    )
    if not graph.timed:
        return work
    of_answers = (1 + negatives) * (TAKEN_COPIES * (width + HISTORY_HIDDEN) + HISTORY_INPUTS + score_elements)
    of_history = (HISTORY_INPUTS + 2) * HISTORY_HIDDEN
    return replace(
        work,
        parameters=work.parameters + of_history,
        example_work=work.example_work + ways * (6 * (1 + negatives) * of_history + 2 * PASS * of_answers),
        example_elements=work.example_elements + ways * of_answers,
        hides=False,
        draws=0,
        score_elements=0,
        own_negatives=negatives,
        embedded_types=_end_types(graph),
    )


def query_ways(graph: StoredGraph) -> int:
    """Of a link: 2 where it is also asked from its destination."""
    return 2 if not graph.two_sided and (graph.undirected or graph.relations) else 1


def _end_types(graph: StoredGraph) -> tuple[int, ...]:
    assert graph.schema is not None
    target = graph.schema.edges[graph.schema.target]
    return tuple(sorted({target.src_type, target.dst_type}))


def _edge_work(recipe: EdgeRecipe, graph: StoredGraph, outputs: int, steps: int, examples: int) -> PairWork:
    end, ways = recipe.width + recipe.label_width, 2 if recipe.undirected else 1
    inputs = 3 * end + recipe.features
    parameters = (inputs + 1) * (recipe.hidden + outputs) + recipe.hidden * outputs
    elements = END_ROWS * end + ways * (2 * inputs + 3 * recipe.hidden) + LOSS_COPIES * outputs
    return PairWork(
        steps=steps,
        examples=examples,
        parameters=parameters,
        example_work=6 * ways * parameters + 2 * PASS * elements,
        example_elements=elements,
        scoring_elements=graph.num_pairs * elements,
    )
