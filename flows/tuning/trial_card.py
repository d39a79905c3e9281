"""A trial's model card, by arithmetic on that of the job's own model. Fitting its transforms again would take long."""

from dataclasses import replace

from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.model_types import ModelTypes
from halograph.storage.pairs import EDGES, NODES
from halograph.storage.settings.job import Job
from halograph.tasks.train import typed_card
from halograph.tasks.train.model_card import with_edge_inputs
from halograph.trainer.objectives import objective_type
from halograph.trainer.objectives._edges import EdgeRecipe


def trial_card(own: ModelCard, graph: StoredGraph, job: Job) -> ModelCard:
    """Enough to price the trial. Raises `InputError` where its head does not suit the graph or the width."""
    kind, target, model = objective_type(job.task, graph.label_kind), own.target, job.model
    if kind.unit != NODES:  # the head's shape is kept with the target
        target = replace(target, fitted=kind.fit(job, graph, None))
    if kind.unit == EDGES:
        target = replace(EdgeRecipe.of(target), features=EdgeRecipe.of(own.target).features).stored_in(target)
    typed_card.check_time_is_honoured(job, graph)
    if types := own.types and _trial_types(own.types, graph, job):
        inputs = typed_card.typed_inputs(job, graph, types)
    else:
        inputs = with_edge_inputs(kind.inputs(job, graph), model, own.edge_transform)
    return replace(own, settings=model, target=target, inputs=inputs, types=types)


def _trial_types(own: ModelTypes, graph: StoredGraph, job: Job) -> ModelTypes:
    assert graph.schema is not None
    sees_types, train = typed_card.sees_types(job.model), job.train
    passed = [name for name in own.edges if not (name == own.target and graph.pairs_are_edge_rows)]
    if passed and not sees_types:
        raise InputError(f"Such layers would ignore the features of the edge type {passed[0]!r}.")
    edge_ages = sees_types and any(each.has_times for each in graph.schema.edges)
    timing = own.timing and replace(
        own.timing, fanouts=job.fanouts, neighbours=train.neighbours, batch_size=train.batch_size, edge_ages=edge_ages
    )
    return replace(own, edges=own.edges if sees_types else {}, timing=timing)
