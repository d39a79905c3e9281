"""One rank's whole assignment: train if asked to, then score every node it owns."""

from dataclasses import replace

import safetensors.torch

from halograph.kernels.backend import is_gpu
from halograph.storage.assignment import HELD_OUT, Account, Assignment
from halograph.storage.files import replacing
from halograph.storage.model import WEIGHTS
from halograph.storage.routes import Routes
from halograph.storage.settings.fields import size_text
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.device import free_memory
from halograph.trainer.distributed.features import feature_table
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.examples import examples_in
from halograph.trainer.full.mode import FullGraph
from halograph.trainer.loop import fit
from halograph.trainer.model.inference import Inference
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Mode
from halograph.trainer.rescore import rescore
from halograph.trainer.sampled.mode import Sampled


def carry_out(assignment: Assignment, transport: Transport) -> Account:
    part = Part(assignment, transport)
    if assignment.memory_bytes and is_gpu(part.device):
        _warn_if_crowded(assignment.memory_bytes[transport.rank], transport)
    if assignment.train is None:
        model = Model.load(assignment.model, part.device)
        model.place(part)
        source = Inference(model, part, feature_table(part, model.card), kept_bytes=0)
        return examples_in(part.stored)(model, part).score(assignment, source)
    account = _train(assignment, assignment.train, part)
    if assignment.champion:
        metrics, error = rescore(assignment.champion, part.objective, part)
        account = replace(account, champion_val=metrics, champion_error=error)
    return account


def prepare(assignment: Assignment, train: TrainSettings, part: Part, depth: int = FETCH_DEPTH) -> tuple[Model, Mode]:
    """The model at its initial weights, with its features loaded. Sampled mode fetches `depth` steps ahead."""
    model = Model(assignment.card(), part.device, train.seed)
    if assignment.warm_start:
        model.start_from(assignment.warm_start)
    for tensor in model.module.state_dict().values():
        part.transport.copy_from_first(tensor)  # unlike processors may round the same seeded draw differently
    model.place(part)
    routes = assignment.routes or Routes.direct(part.transport.size, len(model.layers))
    if train.mode_for(model.settings.layers) == "full":
        return model, FullGraph(model, part, train, routes)
    return model, Sampled(model, part, train, routes, depth)


def _warn_if_crowded(planned: int, transport: Transport) -> None:
    """A profile stands for days, and another program may have come to the GPU since."""
    if (free := free_memory(transport.device)) < planned:
        transport.events.send(
            "warning",
            message=f"{transport.device} has {size_text(free)} free, and the plan counts on {size_text(planned)}. If "
            "memory runs out, stop the other programs on that GPU, or set `memory` in the site file.",
        )


def _train(assignment: Assignment, train: TrainSettings, part: Part) -> Account:
    model, mode = prepare(assignment, train, part)
    progress = fit(model, part, mode, train, assignment.checkpoints, assignment.resume)
    examples = examples_in(part.stored)(model, part)
    account = examples.score(assignment, mode)
    if model.vectors:
        model.vectors.save(assignment.model)
    if part.transport.rank == 0:
        with replacing(assignment.model / WEIGHTS) as scratch:
            scratch.write_bytes(safetensors.torch.save(model.weights()))
    baselines = examples.baselines(HELD_OUT)
    return replace(account, baselines=baselines, history=progress.history, best_epoch=progress.best_epoch)
