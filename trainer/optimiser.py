"""One optimiser step over all ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from halograph.storage.graph import TRAIN
from halograph.storage.settings.job import TrainSettings
from halograph.trainer.distributed.part import Part
from halograph.trainer.model.model import Model
from halograph.trainer.modes import Step


def class_weights(train: TrainSettings, classes: Sequence[Any], labels: NDArray[np.int32]) -> NDArray[np.float64]:
    """Each class's weight in the loss, given the training nodes' labels."""
    if train.class_weights == "balanced":
        counts = np.bincount(labels, minlength=len(classes))
        return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    given = {str(name): weight for name, weight in train.class_weights.items()} if train.class_weights != "none" else {}
    return np.array([given.get(str(value), 1.0) for value in classes], np.float64)


class Optimiser:
    """Adam on the gradient of the whole batch's mean loss, however unequally its seeds are spread over the ranks."""

    def __init__(self, model: Model, part: Part, train: TrainSettings) -> None:
        self._part = part
        self._parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        self._weights = class_weights(train, model.card.classes, part.labels[part.splits == TRAIN])
        self._loss_weights = part.tensor(self._weights).to(model.exact_dtype)
        self.adam = torch.optim.Adam(self._parameters, train.lr, weight_decay=train.weight_decay)
        # Small gradients vanish in float16. The scaler sees summed gradients, so all ranks skip the same steps.
        # It starts low, as in full mode each step that overflows costs an epoch.
        self.scaler = torch.amp.GradScaler(part.device.type, 2.0**10, enabled=model.dtype == torch.float16)

    def backward(self, step: Step) -> tuple[float, float]:
        """Leave the batch's gradient in the parameters; return its mean loss, and its weight within the epoch."""
        part = self._part
        weight = float(self._weights[part.labels[step.batch]].sum())
        labels = part.tensor(part.labels[step.seeds]).long()
        loss = cross_entropy(step.logits, labels, self._loss_weights, reduction="sum") / weight
        self.adam.zero_grad()
        self.scaler.scale(loss).backward()

        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        flat = torch.cat([tensor.reshape(-1) for tensor in (*gradients, loss.detach())])
        with part.meter.phase("wait"):
            flat = part.transport.sum(flat, step.reduction)
        *sums, total_loss = flat.split([*(p.numel() for p in self._parameters), 1])
        for parameter, total in zip(self._parameters, sums, strict=True):
            parameter.grad = total.view_as(parameter)
        return total_loss.item(), weight

    def update(self) -> None:
        self.scaler.step(self.adam)
        self.scaler.update()
