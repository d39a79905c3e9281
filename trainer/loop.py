"""The epoch loop. Every decision in it rests on values that all ranks share, so they stay in step."""

import math
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halograph.storage.assignment import Metrics
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.checkpoint import Progress, restore_checkpoint, save_checkpoint
from halograph.trainer.device import Download, peak_memory
from halograph.trainer.distributed.part import Part
from halograph.trainer.measure.meter import PHASES
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Mode
from halograph.trainer.objectives.base import Objective
from halograph.trainer.optimiser import Optimiser

STEP_REPORT_SECONDS = 0.5


def fit(
    model: Model, part: Part, mode: Mode, train: TrainSettings, checkpoints: Path | None, resume: Path | None
) -> Progress:
    """Train, and leave the model with the weights of its best validation epoch, or its last if none can be."""
    optimiser = Optimiser(model, part, train)
    progress = restore_checkpoint(resume, model, optimiser) if resume else Progress()
    first_rank, events = part.transport.rank == 0, part.transport.events
    for record in progress.history if first_rank else ():
        events.send("epoch", **record)

    saved_at = time.monotonic()
    objective, vectors = model.objective, optimiser.vectors
    can_choose = objective.why_validation_cannot_tell(part.stored) is None
    while not _finished(progress, train):
        record = train_epoch(part, mode, optimiser, len(progress.history))
        best = progress.history[progress.best_epoch]["val"] if progress.history else {}
        progress.history.append(record)
        record["val"] = {}
        if train.validates_after(len(progress.history)):
            began = time.perf_counter()
            record["val"] = optimiser.examples.validate(mode, quick=True)
            record["validation_seconds"] = time.perf_counter() - began
            _require_finite(record["val"].get("loss", 0.0), "validation", record["epoch"])
        found = record["val"]
        if not best or (found and (not can_choose or _merit(objective, found) > _merit(objective, best))):
            progress.best_epoch, progress.best_weights = record["epoch"], model.weights(part.device)
            if vectors:
                vectors.keep_as_best()
        due = first_rank and (time.monotonic() - saved_at >= train.checkpoint_seconds or _finished(progress, train))
        if checkpoints and (part.transport.max(due) if vectors else due):  # every rank has vectors to write
            save_checkpoint(checkpoints, model, optimiser, progress, part.transport)
            saved_at = time.monotonic()
        if first_rank:
            events.send("epoch", **record)
    mode.finish()
    model.module.load_state_dict(progress.best_weights)
    if vectors:
        vectors.return_to_best()
    return progress


def _finished(progress: Progress, train: TrainSettings) -> bool:
    """Patience counts epochs, and runs out only at one that was validated."""
    done = len(progress.history)
    stalled = train.patience is not None and done - 1 - progress.best_epoch >= train.patience
    return done >= train.epochs or (stalled and train.validates_after(done))


def _merit(objective: Objective, metrics: Metrics) -> tuple[float, float]:
    """A score that counts a few hundred examples often ties, and the loss then decides."""
    return objective.selects_by(metrics).merit(metrics), -metrics["loss"]


def _require_finite(loss: float, kind: str, epoch: int) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"the {kind} loss is {loss} in epoch {epoch + 1}. Lower train.lr, or set data.normalize"
        )


class _Losses:
    """An epoch's losses, each read one step late.

    That is a step's only wait for a GPU. It leaves the GPU a step to work on, and keeps the host from running further
    ahead and filling the GPU's memory with uploads.
    """

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._unread: deque[tuple[Download, float]] = deque()
        self._sum = self._weight = 0.0

    def add(self, loss: torch.Tensor, weight: float) -> None:
        self._unread.append((Download(loss), weight))
        self._read(leaving=1)

    def mean(self) -> float:
        self._read(leaving=0)
        return self._sum / self._weight

    def _read(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            download, weight = self._unread.popleft()
            loss = download.result().item()
            _require_finite(loss, "training", self._epoch)
            self._sum, self._weight = self._sum + loss * weight, self._weight + weight


def train_epoch(part: Part, mode: Mode, optimiser: Optimiser, epoch: int) -> dict[str, Any]:
    """Train one epoch, and return its loss with what it cost each rank."""
    transport = part.transport
    transport.bytes_to[:] = transport.bytes_reduced = 0
    part.meter.restart()
    losses, reported_at = _Losses(epoch), time.monotonic()
    for done, step in enumerate(mode.steps(epoch), start=1):
        loss, weight = optimiser.backward(step)
        optimiser.follow_schedule(epoch * mode.steps_per_epoch + done - 1, mode.steps_per_epoch)
        optimiser.update()
        losses.add(loss, weight)
        transport.events.advance()
        if transport.rank == 0 and time.monotonic() - reported_at >= STEP_REPORT_SECONDS:
            transport.events.send("step", epochs=epoch + done / mode.steps_per_epoch)
            reported_at = time.monotonic()

    if optimiser.vectors:
        optimiser.vectors.end_epoch()
    seconds, cache = part.meter.seconds(), mode.features.tally()
    costs = {
        **{f"{phase}_seconds": seconds[phase] for phase in PHASES},
        "bytes_sent": transport.bytes_to.sum() + transport.bytes_reduced,
        **{f"cache_{name}": np.sum(cache.get(name, 0)) for name in ("hits", "misses", "host_hits")},
        "peak_memory_bytes": peak_memory(part.device),
    }
    # Tables of [sender][receiver] without the gradient's all-reduce, and of [holder][owner].
    pairs = {"row_bytes": transport.bytes_to, **{f"cache_{n}": cache[n] for n in ("hits", "misses", "rows") if cache}}
    mine = np.concatenate([list(costs.values()), *pairs.values()])
    by_rank, *by_pair = transport.gather(torch.tensor(mine)[None]).split(
        [len(costs), *[transport.size] * len(pairs)], 1
    )
    return {
        "epoch": epoch,
        "loss": losses.mean(),
        "seconds": by_rank[:, : len(PHASES)].sum(1).max().item(),
        "ranks": dict(zip(costs, by_rank.T.tolist(), strict=True)),
        **{name: table.tolist() for name, table in zip(pairs, by_pair, strict=True)},
    }
