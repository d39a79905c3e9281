"""A trial's model card, by arithmetic on that of the job's own model. Fitting its transforms again would take long."""

from dataclasses import replace

from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import EDGES, NODES
from halograph.storage.settings.job import Job
from halograph.tasks.train.model_card import edge_width
from halograph.trainer.objectives import objective_type
from halograph.trainer.objectives._edges import EdgeRecipe


def trial_card(own: ModelCard, graph: StoredGraph, job: Job) -> ModelCard:
    """Enough to price the trial. Raises `InputError` where its head does not suit the graph or the width."""
    kind, target, model = objective_type(job.task, graph.label_kind), own.target, job.model
    if kind.unit != NODES:  # the head's shape is kept with the target
        target = replace(target, fitted=kind.fit(job, graph, None))
    if kind.unit == EDGES:
        target = replace(EdgeRecipe.of(target), features=EdgeRecipe.of(own.target).features).stored_in(target)
    inputs = replace(kind.inputs(job, graph), edge_width=edge_width(model, own.edge_transform))
    return replace(own, settings=model, target=target, inputs=inputs)
