"""What `model.type: auto` chooses. There is a recipe for each unit of examples.

A recipe goes by the size of the graph, the kinds of its columns and the number of training examples. It never goes by
the workers, so that a job gives the same model on any cluster. All mappings here go by dotted key.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.storage.settings.data import NodeSettings
from halograph.storage.settings.graph_types import GraphTypes
from halograph.storage.settings.job import AutoJob, Job
from halograph.tasks.train.recipe import edges, links, nodes, typed
from halograph.tasks.train.recipe.choices import Choices, by_dotted_key
from halograph.trainer.objectives import example_unit, objective_type, task_names

RECIPES = {NODES: nodes.choices, EDGES: edges.choices, LINKS: links.choices}
VECTOR_WIDTH = "data.nodes.embedding"


def before_reading(given: Mapping[str, Any]) -> Choices:
    """The choices that cannot wait for the data: how it is read, and what the job must agree with to be valid."""
    task, fanouts = given.get("task"), given.get("train.fanouts")
    chosen = _inputs(example_unit(str(task)) if task in task_names() else NODES)
    chosen |= {"model.layers": len(fanouts)} if isinstance(fanouts, list | tuple) and fanouts else {}
    return {key: value for key, value in chosen.items() if key not in given}


def settled(job: Job, graph: StoredGraph, warm: ModelCard | None = None) -> tuple[Job, Choices]:
    """The job with nothing left open, and what was chosen for it. A model to start from keeps its shape."""
    if not isinstance(job, AutoJob):
        return job, {}
    given, shape = job.given - {"model.type"}, _shape_of(warm, graph.unit) if warm else {}
    shape = {key: value for key, value in shape.items() if key not in given}
    shaped = replace(_with(job, shape), given=given | shape.keys())
    wanted = _inputs(graph.unit) | (typed.choices if graph.schema else RECIPES[graph.unit])(shaped, graph) | shape
    if threshold := objective_type(job.task, graph.label_kind).usual_threshold:
        wanted["predict.threshold"] = threshold
    chosen = {key: value for key, value in wanted.items() if key not in given}
    return _with(job, chosen).plain(), {key: list(x) if isinstance(x, tuple) else x for key, x in chosen.items()}


def _inputs(unit: Unit) -> Choices:
    """Among a link model's features, a degree would count the very links that a step learns from."""
    return {"data.normalize": "piecewise"} | ({} if unit == LINKS else {"data.degrees": True})


def _shape_of(card: ModelCard, unit: Unit) -> Choices:
    shape = by_dotted_key(model=asdict(card.settings))
    if card.types:
        sections = (
            [f"data.node_types.{name}" for name in card.types.nodes] if card.data["edges"] is None else ["data.nodes"]
        )
        widths = (card.inputs.vector_width * has_vectors for has_vectors in card.inputs.vector_types)
        shape |= {f"{section}.embedding": width for section, width in zip(sections, widths, strict=True)}
        return shape | {"data.degrees": card.inputs.degrees}
    return shape | ({VECTOR_WIDTH: card.inputs.vector_width} if card.inputs.vector_width or unit == LINKS else {})


def _with(job: AutoJob, chosen: Choices) -> AutoJob:
    def section(name: str) -> Choices:
        return {key.partition(".")[2]: value for key, value in chosen.items() if key.startswith(f"{name}.")}

    data = replace(job.data, degrees=chosen.get("data.degrees", job.data.degrees))
    if VECTOR_WIDTH in chosen:
        data = replace(data, nodes=replace(data.nodes or NodeSettings(), embedding=chosen[VECTOR_WIDTH]))
    for name, entry in GraphTypes.of(data).nodes.items() if data.is_typed else ():
        if (width := chosen.get(f"data.node_types.{name}.embedding")) is not None:
            data = replace(data, node_types={**(data.node_types or {}), name: replace(entry, embedding=width)})
    model, train = replace(job.model, **section("model")), replace(job.train, **section("train"))
    return replace(job, data=data, model=model, train=train, predict=replace(job.predict, **section("predict")))
