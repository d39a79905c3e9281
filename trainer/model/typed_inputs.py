"""Brings the nodes of all types to one width: an encoder for each type, and in time the nodes' ages."""

import re
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from halograph.kernels import dense
from halograph.kernels.nn.linear import Linear
from halograph.storage.model import Inputs
from halograph.storage.model_types import AGE_WIDTH
from halograph.trainer.distributed.features import RowsByType
from halograph.trainer.features.formats import InputRows
from halograph.trainer.model.ages import age_code

TYPE_ENCODERS = "type_encoders"  # among the encoder's modules


class TypeEncoders(nn.Module):
    """A node's row is a linear map of its features, plus its vector. A type with neither has one row for all."""

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self._vector_types = inputs.vector_types
        maps = {str(number): Linear(own, width) for number, own in enumerate(inputs.type_widths) if own}
        self.features = nn.ModuleDict(maps)
        self.bare = nn.Parameter(0.1 * torch.randn(len(inputs.type_widths), width))
        self.vectors = (
            nn.Identity() if inputs.vector_width in (0, width) else Linear(inputs.vector_width, width, bias=False)
        )
        self.ages = Linear(AGE_WIDTH, width, bias=False) if inputs.timed else None

    @staticmethod
    def type_of(weight: str) -> int | None:
        """The node type whose features the model's weight of this name takes, if any."""
        match = re.fullmatch(rf"{TYPE_ENCODERS}\.features\.(\d+)\.weight", weight)
        return int(match[1]) if match else None

    def forward(
        self, features: RowsByType, vectors: Tensor | None, drop: Callable[[int, InputRows], InputRows]
    ) -> Tensor:
        """`vectors` are zeros for the types that have none. `drop(type, rows)` is the features' dropout."""
        by_type, places = [], []
        for number, rows in enumerate(features.rows):
            if str(number) in self.features:
                layer = cast(Linear, self.features[str(number)])
                by_type.append(dense.linear(drop(number, rows), layer.weight, layer.bias).to(rows.dtype))
            elif not self._vector_types[number]:
                by_type.append(self.bare[number].to(rows.dtype).expand(len(rows), -1))
            else:
                continue
            places.append(features.places[number])
        dtype = features.rows[0].dtype
        if vectors is None:
            out = self.bare.new_zeros((len(features), self.bare.shape[1]), dtype=dtype)
        else:
            out = self.vectors(vectors.to(dtype)).to(dtype)
        return out.index_add(0, torch.cat(places), torch.cat(by_type)) if by_type else out

    def aged(self, rows: Tensor, log_ages: Tensor) -> Tensor:
        assert self.ages is not None
        return rows + self.ages(age_code(log_ages).to(rows.dtype)).to(rows.dtype)
