"""Scores the champion on a run's validation examples. Whatever is wrong with the champion, the run goes on."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from halograph.storage.assignment import Metrics
from halograph.storage.model import ModelCard
from halograph.trainer.distributed.features import feature_table
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.examples import examples_in
from halograph.trainer.examples.base import Examples
from halograph.trainer.model.inference import Inference
from halograph.trainer.model.model import Model
from halograph.trainer.objectives.base import Objective

T = TypeVar("T")


class _Unscorable(Exception):
    """Raised on all ranks at once, with the reason."""


class _Champion(Model):
    """A model whose layers and head fail on every rank or on none, so that no rank is left in a collective."""

    def __init__(self, folder: Path, transport: Transport) -> None:
        super().__init__(ModelCard.open(folder), transport.device)
        self.load_weights(folder)
        self._transport, self._is_guarded = transport, False
        # A head joins two nodes outside `outputs`, and a link whose score is NaN would have no rank.
        if not all(weight.isfinite().all() for weight in self.task_head.parameters()):
            raise _Unscorable("the weights of its head are not finite")

    def layer(self, *arguments: Any, **options: Any) -> Tensor:
        return self._guarded(partial(super().layer, *arguments, **options))

    def apply(self, *arguments: Any, **options: Any) -> Tensor:
        return self._guarded(partial(super().apply, *arguments, **options))

    def outputs(self, embeddings: Tensor) -> Tensor:
        return _on_all_ranks(self._transport, partial(self._finite_outputs, embeddings))

    def _guarded(self, work: Callable[[], Tensor]) -> Tensor:
        """`layer` calls `apply`, which a rank that has failed by then would not reach. So only the outer call asks."""
        if self._is_guarded:
            return work()
        self._is_guarded = True
        try:
            return _on_all_ranks(self._transport, work)
        finally:
            self._is_guarded = False

    def _finite_outputs(self, embeddings: Tensor) -> Tensor:
        outputs = super().outputs(embeddings)
        if not outputs.isfinite().all():
            raise _Unscorable("its scores on this data are not finite")
        return outputs


def rescore(champion: Path, wanted: Objective, part: Part) -> tuple[Metrics | None, str | None]:
    """The champion's validation metrics, or else the reason that it has none. A collective."""

    def load() -> tuple[Examples, Inference]:
        model = _Champion(champion, part.transport)
        if reason := model.objective.unlike(wanted):
            raise _Unscorable(reason)
        view = part.seen_by(model.card)
        model.place(view)
        source = Inference(model, view, feature_table(view, model.card), kept_bytes=0)  # which reads its stored labels
        return examples_in(part.stored)(model, view), source

    try:
        examples, source = _on_all_ranks(part.transport, load)
        return examples.validate(source), None
    except _Unscorable as error:
        return None, str(error)


def _on_all_ranks(transport: Transport, work: Callable[[], T]) -> T:
    """Do `work`, which has no collective in it. If it fails anywhere, all ranks raise the first one's error."""
    reason = ""
    try:
        value = work()
    except _Unscorable as error:
        reason = str(error)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    if transport.max(bool(reason)):
        mine = f"{reason}\0".encode(errors="replace") if reason else b""
        reasons = bytes(transport.gather(torch.tensor(list(mine), dtype=torch.int64)).tolist())
        raise _Unscorable(reasons.decode().partition("\0")[0])
    return value
