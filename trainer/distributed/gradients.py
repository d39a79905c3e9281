"""The backward pass, and the sum of its gradients over the ranks, part of which runs beside it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from halograph.trainer.device import HOST
from halograph.trainer.distributed.reduction import even_unit
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.measure.meter import Meter

LEAST_EARLY_BYTES = 32 << 10  # fewer cross a slow link in about the time that their own messages would cost


class GradientSum:
    """The gradients lie in one vector: the early ones, the late ones, and the loss.

    The early part leaves once this rank has all of it, or else when its backward pass ends. It has connections of its
    own and nothing waits for it meanwhile, so the ranks need not agree on the moment. Under NCCL there is no early
    part: they would have to, as it would share a communicator with the exchanges of the backward pass.
    """

    def __init__(
        self, early: Sequence[nn.Parameter], late: Sequence[nn.Parameter], transport: Transport, meter: Meter
    ) -> None:
        """Each of `early` must get its gradient at most once in a backward pass."""
        if transport.wire != HOST or sum(parameter.nbytes for parameter in early) < LEAST_EARLY_BYTES:
            early, late = [], [*early, *late]
        self._early, self._late, self._transport, self._meter = early, late, transport, meter
        self._parameters = [*early, *late]
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = self._parameters[0].new_empty(sum(sizes) + 1)
        *totals, self._loss = self._flat.split([*sizes, 1])
        self._totals = [total.view_as(parameter) for total, parameter in zip(totals, self._parameters, strict=True)]
        self._early_length = sum(sizes[: len(early)])

    def backward(
        self, scaled_loss: Tensor, loss: Tensor, groups: tuple[int, ...] | None, before_waiting: Callable[[], None]
    ) -> Tensor:
        """Leave the summed gradients of `scaled_loss` in the parameters; return the summed `loss`. A collective."""
        flat, transport, length = self._flat, self._transport, self._early_length
        cut = length - length % even_unit(groups, transport.size)
        missing = len(self._early)
        finish_early: Callable[[], Tensor] | None = None

        def start_early() -> None:
            nonlocal finish_early
            torch.cat(_flattened_gradients(self._early), out=flat[:length])
            finish_early = transport.start_sum(flat[:cut], groups)

        def arrived(_: Tensor) -> None:
            nonlocal missing
            missing -= 1
            if not missing:
                start_early()

        with ExitStack() as hooks:
            for parameter in self._early if flat.is_cpu else ():  # a GPU would stand still while they were copied
                hooks.callback(parameter.register_post_accumulate_grad_hook(arrived).remove)
            scaled_loss.backward()
        if missing:
            start_early()
        torch.cat([*_flattened_gradients(self._late), loss.detach().reshape(1)], out=flat[length:])
        for parameter, total in zip(self._parameters, self._totals, strict=True):
            parameter.grad = total
        with self._meter.phase("wait"):
            transport.sum(flat[cut:], groups, before_waiting)
            if finish_early:
                finish_early()
        return self._loss.clone()


def _flattened_gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in parameters]
