"""Adam in one fused call. torch's class would import its compiler, which takes seconds of a rank's start."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

ADAM_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
ADAM_DEFAULTS |= {"amsgrad": False, "maximize": False, "fused": True}


class Adam:
    """Has what `GradScaler` and checkpoints use of `torch.optim.Adam`, with its state under the same names."""

    # So the scaler hands `step` its scale and whether a gradient overflowed, and the host need not ask the device.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: list[nn.Parameter], rate: float, weight_decay: float) -> None:
        for parameter in parameters:  # the fused call goes by memory, and not by strides
            if not nn.parameter.is_lazy(parameter) and not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        self._parameters: list[Tensor] = list(parameters)
        self.rate, self._weight_decay = rate, weight_decay
        self.param_groups = [{"params": parameters}]

    @cached_property
    def _state(self) -> dict[str, list[Tensor]]:
        """Made on first use, as a lazy layer's weights have no shape before its first forward pass."""
        parameters = self._parameters
        return {
            "step": [torch.zeros((), dtype=torch.float32, device=parameter.device) for parameter in parameters],
            "exp_avg": [torch.zeros_like(parameter) for parameter in parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in parameters],
        }

    @torch.no_grad()
    def step(self) -> None:
        """Every parameter must have a gradient. Autograd lays it out as the parameter."""
        adam(
            self._parameters,
            [cast(Tensor, parameter.grad) for parameter in self._parameters],
            self._state["exp_avg"],
            self._state["exp_avg_sq"],
            [],
            self._state["step"],
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            lr=self.rate,
            weight_decay=self._weight_decay,
            **ADAM_DEFAULTS,
        )

    def state_dict(self) -> dict[str, Any]:
        places = range(len(self._parameters))
        return {"state": {place: {name: each[place] for name, each in self._state.items()} for place in places}}

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        for place, state in stored["state"].items():
            for name, each in self._state.items():
                each[place].copy_(state[name])
