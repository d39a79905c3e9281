"""Settles what a job's model will be, and refuses what cannot train, before any rank starts."""

import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.feature_rows import RELATION_COLUMN
from halograph.storage.graph import StoredGraph
from halograph.storage.model import Inputs, ModelCard, Target
from halograph.storage.pairs import EDGES, LINKS, NODES, Unit
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job, ModelSettings
from halograph.storage.transform import FeatureTransform
from halograph.tasks.train import typed_card
from halograph.trainer.objectives import objective_of, objective_type
from halograph.trainer.objectives._edges import EdgeRecipe
from halograph.trainer.objectives.base import labels_key

HEEDS_WEIGHTS = ("gcn", "lightgcn")
_FOR_LINKS = ("negatives", "negatives_by", "mask_batch", "temperature", "embedding_penalty")
KEYS_OF_UNITS: dict[tuple[Unit, ...], tuple[str, ...]] = {
    (LINKS,): ("model.link_head", "predict.top_k", "predict.search", *(f"train.{key}" for key in _FOR_LINKS)),
    (LINKS, EDGES): ("train.steps_per_epoch", "train.edge_share"),
}


def draft_card(job: Job, graph: StoredGraph, pool: Executor, warm: ModelCard | None = None) -> ModelCard:
    """The card of the model that the job will train. A warm start keeps its transform, and adds what is new."""
    _check_weights(job, graph)
    kind = objective_type(job.task, graph.label_kind)
    check_settings_suit(job, kind.unit)
    typed_card.check_time_is_honoured(job, graph)
    if warm:
        _check_warm_start(job, graph, warm)
    transform, types = typed_card.no_features(job.data), None
    if graph.schema:
        types = typed_card.fit_types(job, graph, pool, warm)
    else:
        transform = pool.submit(warm.transform.extended if warm else FeatureTransform.fit, graph, job.data).result()
    fitted = kind.fit(job, graph, warm.target if warm else None)
    target = Target(job.task, graph.label_kind, graph.classes, graph.label_type, fitted)
    data = without_secrets(asdict(job.data))
    edge_transform = _edge_transform(job, graph, kind.unit, pool, warm)
    if types:
        inputs = typed_card.typed_inputs(job, graph, types)
    else:
        inputs = with_edge_inputs(kind.inputs(job, graph), job.model, edge_transform)
    if kind.unit == EDGES:
        target = _with_own_features(job, graph, target, edge_transform, warm)
    if warm and replace(warm.inputs, type_widths=inputs.type_widths) != inputs:
        raise InputError(
            f"train.warm_start: {job.train.warm_start} takes {_inputs_text(warm.inputs)}, and this job gives "
            f"{_inputs_text(inputs)}. Match the nodes' `embedding` and the edges' `features`, or start afresh."
        )
    precision = job.train.precision
    card = ModelCard(job.model, precision, transform, target, graph.weighted, data, inputs, edge_transform, types)
    pool.submit(check_scorable, card, graph).result()
    return card


def check_settings_suit(job: Job, unit: Unit) -> None:
    """A key that the task would ignore is refused, as its author expects something of it."""
    for units, keys in KEYS_OF_UNITS.items():
        for key in keys if unit not in units else ():
            section, name = key.split(".")
            settings = getattr(job, section)
            value = getattr(settings, name)
            require(value == getattr(type(settings), name), key, value, f"left out, as {job.task} has no use for it")
    for_links = job.model.type != "lightgcn" or unit == LINKS
    require(for_links, "model.type", job.model.type, "another type, as that one is for predicting links")


def _check_weights(job: Job, graph: StoredGraph) -> None:
    """No built-in layer takes both weights and edge features, so sending such a job to gcn would not help it."""
    model = job.model
    if graph.weighted and model.type in MODEL_TYPES and model.type not in HEEDS_WEIGHTS and model.layers:
        named = [name for name, edges in (job.data.edge_types or {}).items() if edges.weight is not None]
        key = f"data.edge_types.{named[0]}" if named else "data.edges"
        advice = f"Use gcn, or leave out {key}.weight"
        has_features = any(edges.features or edges.categories for edges in job.data.edge_entries)
        if (model.attends and has_features) or (named and typed_card.sees_types(model)):
            advice = f"Name that column in {key}.features instead of {key}.weight"
        raise InputError(f"The edges have weights, which {model.type} would ignore. {advice}.")


def with_edge_inputs(inputs: Inputs, settings: ModelSettings, transform: FeatureTransform | None) -> Inputs:
    """In a plain graph with relations, GraphSAGE has weights for each relation and direction, and for new relations."""
    if transform and transform.columns[-1].name == RELATION_COLUMN and _has_weights_by_relation(settings):
        relations = transform.columns[-1].width
        return replace(inputs, edge_width=transform.width - relations, message_types=2 * relations + 1)
    return replace(inputs, edge_width=edge_width(settings, transform))


def _has_weights_by_relation(settings: ModelSettings) -> bool:
    return settings.type == "sage" and settings.layers > 0


def edge_width(settings: ModelSettings, transform: FeatureTransform | None) -> int:
    """Of what each message carries of its edge: the coded features, and the direction."""
    return transform.width + 1 if transform and _passes_edge_features(settings) else 0


def _passes_edge_features(settings: ModelSettings) -> bool:
    """A user's class finds them in `graph.edge_features`."""
    return settings.attends or settings.type not in MODEL_TYPES


def _edge_transform(
    job: Job, graph: StoredGraph, unit: Unit, pool: Executor, warm: ModelCard | None
) -> FeatureTransform | None:
    """None where nothing reads the edges' rows. A warm start keeps its own, as its weights expect."""
    table = graph.edge_table()
    if table is None:
        return None
    for_messages = _passes_edge_features(job.model) or (graph.relations and _has_weights_by_relation(job.model))
    if graph.schema and not graph.pairs_are_edge_rows:  # its messages have codes of their own, by type
        return None
    if not (for_messages or graph.pairs_are_edge_rows):
        given = [name for name in ("features", "categories") if getattr(job.data.edge_table, name)]
        if unit == LINKS and not given:  # relations, which make the scores
            return None
        what = job.model.type if job.model.layers else "a model without layers"
        key = f"data.edges.{given[0] if given else 'relation'}"
        layers = ", ".join(ATTENTION_TYPES if given else typed_card.SEE_TYPES)
        raise InputError(f"{key} is set, but {what} would ignore it. Use layers of {layers}, or leave out {key}.")
    if warm and warm.edge_transform:
        return pool.submit(warm.edge_transform.filling, table, job.data.fill).result()
    return pool.submit(FeatureTransform.fit, table, job.data).result()


def _with_own_features(
    job: Job, graph: StoredGraph, target: Target, transform: FeatureTransform | None, warm: ModelCard | None
) -> Target:
    """An edge model's head takes the features of each example, if that is a row of the edge table."""
    recipe, width = EdgeRecipe.of(target), transform.width if transform and graph.pairs_are_edge_rows else 0
    if warm and (recipe.features, recipe.undirected) != (width, graph.undirected):
        raise InputError(
            f"train.warm_start: {job.train.warm_start} scores {'un' * recipe.undirected}directed edges "
            f"{'with' if recipe.features else 'without'} features of their own, and this job differs. Match "
            "data.edges.undirected, data.edges.features and target.path, or start afresh."
        )
    return replace(recipe, features=width).stored_in(target)


def _inputs_text(inputs: Inputs) -> str:
    vectors = f"vectors of {inputs.vector_width}" if inputs.vector_width else "no vectors"
    of_nodes, of_edges = ("" if has else "no " for has in (inputs.features, inputs.edge_width))
    degrees = ", with degrees" * inputs.degrees
    return f"{vectors}, {of_nodes}node features and {of_edges}edge features{degrees}"


def input_warnings(card: ModelCard) -> list[str]:
    if card.weighted and not card.settings.layers:
        return ["data.edges.weight weighs only messages, and a model without layers passes none."]
    if card.edge_transform is None or card.inputs.edge_width or card.inputs.message_types or not card.settings.layers:
        return []
    return [
        f"An edge's features go into its own score only, as {card.settings.type} passes none to its neighbours. "
        f"{', '.join(ATTENTION_TYPES)} do."
    ]


def check_scorable(card: ModelCard, graph: StoredGraph) -> None:
    if card.weighted != graph.weighted:
        was, advice = ("with", "Set") if card.weighted else ("without", "Leave out")
        raise InputError(f"The model was trained {was} edge weights. {advice} data.edges.weight.")
    typed_card.check_types_scorable(card, graph)
    if card.types is None:
        card.transform.bind(graph)
        card.transform.check_precision(graph, card.precision)
    if card.edge_transform:
        if (table := graph.edge_table()) is None:
            names = ", ".join(repr(column.name) for column in card.edge_transform.columns[:5])
            raise InputError(f"The model was trained with the edges' columns {names}. Set data.edges.features.")
        card.edge_transform.bind(table)
        card.edge_transform.check_precision(table, card.precision)
    takes_own = objective_of(card.target).unit == EDGES and EdgeRecipe.of(card.target).features
    if takes_own and not graph.pairs_are_edge_rows:
        raise InputError(
            "The model scores an edge by its own features, which the rows of target.path lack. Add those rows to the "
            "edge table with a null label, and leave out target.path."
        )


def ready_to_score(model: Path, graph: StoredGraph, fill: str) -> None:
    """Refuse a graph that the downloaded copy in `model` cannot score. If it has no rule for gaps, it takes `fill`."""
    card = ModelCard.open(model)
    if card.transform.fill == "error" and fill != "error" and not typed_card.unlike(card, graph):
        of_edges, table = card.edge_transform, graph.edge_table()
        of_edges = of_edges.filling(table, fill) if of_edges and table else of_edges
        transform = replace(card.transform, fill=fill) if card.types else card.transform.filling(graph, fill)
        types = card.types and typed_card.filling(card.types, graph, fill)
        card = replace(card, transform=transform, edge_transform=of_edges, types=types)
        card.save(model)
    check_scorable(card, graph)


def check_trainable(job: Job, graph: StoredGraph) -> None:
    objective_type(job.task, graph.label_kind).check_trainable(job, graph)


def validation_warnings(job: Job, graph: StoredGraph) -> list[str]:
    reason = objective_type(job.task, graph.label_kind).why_validation_cannot_tell(graph)
    if reason is None:
        return []
    key, unheeded = labels_key(job), ", train.patience has no effect," if job.train.patience else ""
    stratify = f" If a hash draws the split, {key}.stratify: true brings small classes into it."
    return [
        f"No score can tell a better model from a worse, as {reason}. So the last epoch is kept{unheeded} and a "
        f"champion is not replaced. Check {key}.split and {key}.split_shares.{stratify * (graph.unit == NODES)}"
    ]


def check_code(card: ModelCard, backend: str, code_paths: Sequence[str]) -> list[str]:
    """Load what the model needs beyond Halograph, and return warnings about it. Only this imports torch."""
    if backend == "dgl":
        from halograph.kernels.dgl_backend import require_dgl

        try:
            require_dgl()
        except ImportError as error:
            raise InputError(f"train.backend is dgl. {error}") from error
    if card.settings.type in MODEL_TYPES:
        return []
    from halograph.trainer.model.encoders import build_encoder, partition_warnings

    sys.path += [path for path in code_paths if path not in sys.path]  # last, so that they shadow nothing
    objective = objective_of(card.target)
    settings = objective.encoder(card.settings)
    widths = card.transform.width, objective.embedding_width
    return partition_warnings(build_encoder(*widths, settings, 0, card.inputs, card.type_names))


def model_source(settings: ModelSettings) -> Path | None:
    """The file of a user's model class, once `check_code` has loaded it."""
    module = None if settings.type in MODEL_TYPES else sys.modules[settings.type.partition(":")[0]]
    return Path(module.__file__) if module and module.__file__ else None


def _check_warm_start(job: Job, graph: StoredGraph, warm: ModelCard) -> None:
    if reason := typed_card.unlike(warm, graph):
        raise InputError(f"train.warm_start: {job.train.warm_start} {reason}. Match it, or start afresh.")
    dropouts: dict[str, Any] = {"dropout": job.model.dropout, "input_dropout": job.model.input_dropout}
    then = {f"model.{key}": v for key, v in asdict(replace(warm.settings, **dropouts)).items()}
    now = {f"model.{key}": v for key, v in asdict(job.model).items()}
    then |= {"data.normalize": warm.transform.normalize, "edge weights": warm.weighted}
    now |= {"data.normalize": job.data.normalize, "edge weights": graph.weighted}
    then |= {"task": warm.target.task, "labels": warm.target.label_kind, "classes": warm.target.classes}
    now |= {"task": job.task, "labels": graph.label_kind, "classes": graph.classes}
    differences = [f"{key} {then[key]!r} (now {now[key]!r})" for key in now if then[key] != now[key]]
    if differences:
        raise InputError(
            f"train.warm_start: {job.train.warm_start} has {', '.join(differences)}. "
            "Match it, or leave out train.warm_start."
        )
