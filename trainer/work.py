"""One rank's whole assignment: train if asked to, then score every node it owns."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from halograph.storage.assignment import Assignment
from halograph.storage.cache_plan import CachePlan
from halograph.storage.files import replacing
from halograph.storage.graph import TEST, VAL, StoredGraph
from halograph.storage.model import WEIGHTS
from halograph.storage.partition import PartitionedGraph
from halograph.storage.predictions import save_scores
from halograph.storage.routes import Routes
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.row_table import RowTable
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.full.mode import FullGraph
from halograph.trainer.loop import fit
from halograph.trainer.model.inference import infer
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Mode, load_features
from halograph.trainer.objectives.metrics import evaluate
from halograph.trainer.sampled.mode import Sampled


def carry_out(assignment: Assignment, transport: Transport) -> dict[str, Any]:
    """Return the metrics by split, with `best_epoch` and `history` after training and `champion` if one was given."""
    stored = StoredGraph.open(assignment.graph)
    part = Part(stored, PartitionedGraph.open(assignment.partition), transport, assignment.backend)
    if assignment.train is None:
        model = Model.load(assignment.model, part.device)
        features = RowTable(part, load_features(model, part))
        return _score(assignment, model, part, *infer(model, part, features, part.owned))
    result = _train(assignment, assignment.train, part)
    if assignment.champion:
        result["champion"] = _rescore(assignment.champion, part)
    return result


def prepare(assignment: Assignment, train: TrainSettings, part: Part, depth: int = FETCH_DEPTH) -> tuple[Model, Mode]:
    """The model at its initial weights, with its features loaded. Sampled mode fetches `depth` steps ahead."""
    model = Model(assignment.card(), part.device, train.seed)
    if assignment.warm_start:
        model.load_weights(assignment.warm_start)
    for tensor in model.module.state_dict().values():
        part.transport.copy_from_first(tensor)  # unlike processors may round the same seeded draw differently
    routes = assignment.routes or Routes.direct(part.transport.size, len(model.layers))
    if train.mode == "full":
        return model, FullGraph(model, part, routes)
    cache = CachePlan.open(assignment.cache) if assignment.cache else None
    return model, Sampled(model, part, train, routes, cache, depth)


def _train(assignment: Assignment, train: TrainSettings, part: Part) -> dict[str, Any]:
    model, mode = prepare(assignment, train, part)
    progress = fit(model, part, mode, train, assignment.checkpoints, assignment.resume)
    scores = _score(assignment, model, part, *mode.outputs())
    if part.transport.rank == 0:
        with replacing(assignment.model / WEIGHTS) as scratch:
            scratch.write_bytes(safetensors.torch.save(progress.best_weights))
    return {**scores, "best_epoch": progress.best_epoch, "history": progress.history}


def _score(assignment: Assignment, model: Model, part: Part, logits: Tensor, last_inputs: RowTable) -> dict[str, Any]:
    if not logits.isfinite().all():
        raise FloatingPointError("the model gives scores that are not finite. Lower train.lr, or set data.normalize")
    save_scores(assignment.scores, "probabilities", part.transport.rank, logits.softmax(1).cpu().numpy())
    if assignment.embeddings:
        embeddings = last_inputs.fetch(part.owned).to("cpu", model.exact_dtype)
        save_scores(assignment.scores, "embedding", part.transport.rank, embeddings.numpy())
    metrics = {}
    for name, split in (("val", VAL), ("test", TEST)):
        nodes = part.owned_in(split)
        chosen = logits[part.tensor(nodes - part.start)]
        metrics[name] = evaluate(part, nodes, chosen, model.card.classes) if part.stored.classes else {}
    return metrics


def _rescore(champion: Path, part: Part) -> dict[str, Any]:
    """The champion's validation metrics, or the reason that it has none. An outdated champion fails no run."""
    reason = ""
    try:
        model = Model.load(champion, part.device)
        features = load_features(model, part)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    if part.transport.max(bool(reason)):
        return {"error": reason or "it could not be loaded on every worker"}
    validation = part.owned_in(VAL)
    logits, _ = infer(model, part, RowTable(part, features), validation)
    return {"val": evaluate(part, validation, torch.nan_to_num(logits), model.card.classes)}
