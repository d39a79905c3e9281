"""One optimiser step over all ranks."""

import math

import torch
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.storage.settings.job import TrainSettings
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
        # The fused form takes one launch, and skips a step that overflowed without asking the host.
        fused = is_gpu(part.device) or None
        self.adam = torch.optim.Adam(self._parameters, train.lr, weight_decay=train.weight_decay, fused=fused)
        # Small gradients vanish in float16. The scaler sees summed gradients, so all ranks skip the same steps.
        # It starts low, as in full mode each step that overflows costs an epoch.
        self.scaler = torch.amp.GradScaler(part.device.type, 2.0**10, enabled=model.dtype == torch.float16)

    def backward(self, step: Step) -> tuple[Tensor, float]:
        """Leave the batch's gradient in the parameters; return its mean loss, and its weight within the epoch."""
        part = self._part
        loss, weight = self.examples.loss(step.batch, step.embeddings)
        self.adam.zero_grad()
        self.scaler.scale(loss).backward()

        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        flat = torch.cat([tensor.reshape(-1) for tensor in (*gradients, loss.detach())])
        with part.meter.phase("wait"):
            flat = part.transport.sum(flat, step.reduction)
        *sums, total_loss = flat.split([*(p.numel() for p in self._parameters), 1])
        for parameter, total in zip(self._parameters, sums, strict=True):
            parameter.grad = total.view_as(parameter)
        return total_loss, weight

    def follow_schedule(self, step: int, steps_per_epoch: int) -> None:
        self.adam.param_groups[0]["lr"] = learning_rate(self._train, step, steps_per_epoch)

    def update(self) -> None:
        if self.vectors:
            scale = self.scaler.scale(torch.ones((), device=self._part.device)) if self.scaler.is_enabled() else None
            self.vectors.update(self.adam.param_groups[0]["lr"], scale)
        self.scaler.step(self.adam)
        self.scaler.update()
