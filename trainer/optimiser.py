"""One optimiser step over all ranks."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from halograph.storage.settings.job import MODEL_TYPES, TrainSettings
from halograph.trainer.adam import Adam
from halograph.trainer.distributed.gradients import GradientSum
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples import examples_in
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step
from halograph.trainer.vectors.sparse_adam import SparseAdam

WARM_UP_SHARE = 0.05  # of all steps


def learning_rate(train: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so that a resumed run needs no state for it."""
    if train.schedule == "constant":
        return train.lr
    steps = train.epochs * steps_per_epoch
    warmth = min(1.0, (step + 1) / (WARM_UP_SHARE * steps))
    return train.lr * warmth * (1 + math.cos(math.pi * step / steps)) / 2


class Optimiser:
    """Adam on the gradient of the whole batch's mean loss, however unequally its seeds are spread over the ranks."""

    def __init__(self, model: Model, part: Part, train: TrainSettings) -> None:
        self._part, self._train = part, train
        self._parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        self.examples = examples_in(part.stored)(model, part)
        self.vectors = SparseAdam(model.vectors, part) if model.vectors else None
        self.adam = Adam(self._parameters, train.lr, train.weight_decay)
        self._sum: GradientSum | None = None
        if part.transport.size > 1:
            self._sum = GradientSum(*_early_and_late(model, self._parameters), part.transport, part.meter)
        # Small gradients vanish in float16. The scaler sees summed gradients, so all ranks skip the same steps.
        # It starts low, as in full mode each step that overflows costs an epoch.
        self.scaler = torch.amp.GradScaler(part.device.type, 2.0**10, enabled=model.dtype == torch.float16)

    def backward(self, step: Step) -> tuple[Tensor, float]:
        """Leave the batch's gradient in the parameters; return its mean loss, and its weight within the epoch."""
        loss, weight = self.examples.loss(step.batch, step.embeddings)
        for parameter in self._parameters:
            parameter.grad = None
        if self._sum:
            return self._sum.backward(self.scaler.scale(loss), loss, step.reduction, step.before_waiting), weight
        self.scaler.scale(loss).backward()
        step.before_waiting()
        for parameter in self._parameters:
            if parameter.grad is None:  # as in a sum over ranks
                parameter.grad = torch.zeros_like(parameter)
        return loss.detach().reshape(1), weight

    def follow_schedule(self, step: int, steps_per_epoch: int) -> None:
        self.adam.rate = learning_rate(self._train, step, steps_per_epoch)

    def update(self) -> None:
        if self.vectors:
            scale = self.scaler.scale(torch.ones((), device=self._part.device)) if self.scaler.is_enabled() else None
            self.vectors.update(self.adam.rate, scale)
        self.scaler.step(cast(torch.optim.Optimizer, self.adam))
        self.scaler.update()


def _early_and_late(model: Model, parameters: list[nn.Parameter]) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters whose gradients are complete before the first layer's backward pass, and the others.

    A user's class has no early ones: one that recomputes its activations may add to a gradient more than once.
    """
    later = [*model.layers[1:], model.head] if model.settings.type in MODEL_TYPES else []
    early = {parameter for module in later for parameter in module.parameters()}
    return [p for p in parameters if p in early], [p for p in parameters if p not in early]
