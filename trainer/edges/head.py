"""How two ends and an edge's own features make its outputs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from halograph.kernels.nn.linear import Linear


class EdgeHead(nn.Module):
    """A linear map, which learns quickly, beside one hidden layer. Calling the head leaves embeddings as they are."""

    def __init__(self, end: int, features: int, hidden: int, outputs: int, *, undirected: bool) -> None:
        super().__init__()
        self._undirected = undirected
        inputs = 3 * end + features
        self.direct = Linear(inputs, outputs)
        self.inner = Linear(inputs, hidden)
        self.outer = Linear(hidden, outputs, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def pairs(
        self, sources: Tensor, destinations: Tensor, features: Tensor, drop: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """An end's row is its embedding, followed by its label inputs. `drop` is the hidden layer's dropout."""
        product = sources.tanh() * destinations.tanh()  # bounded, as embeddings of unscaled features may be huge

        def one_way(first: Tensor, second: Tensor) -> Tensor:
            x = torch.cat([first, second, product, features], dim=1)
            hidden = self.inner(x).relu()
            return self.direct(x) + self.outer(drop(hidden) if drop else hidden)

        outputs = one_way(sources, destinations)
        return (outputs + one_way(destinations, sources)) / 2 if self._undirected else outputs
