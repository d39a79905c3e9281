"""How two nodes' embeddings make a link's score. A source and a relation make a *query*, which scores candidates."""

import torch
from torch import Tensor, nn

from halograph.kernels import dense
from halograph.storage.model_types import AGE_WIDTH
from halograph.trainer.model.ages import age_code
from halograph.trainer.objectives._links import HISTORY_HIDDEN, HISTORY_INPUTS


class HistoryScore(nn.Module):
    """What their earlier events add to the score of two nodes. It is 0 for two that have never met."""

    def __init__(self) -> None:
        super().__init__()
        self.direct = nn.Linear(HISTORY_INPUTS, 1, bias=False)
        self.network = nn.Sequential(nn.Linear(HISTORY_INPUTS, HISTORY_HIDDEN), nn.ReLU(), nn.Linear(HISTORY_HIDDEN, 1))

    def forward(self, history: Tensor) -> Tensor:
        """From `History.inputs`."""
        counts, ages = history.to(self.direct.weight.dtype).unbind(2)
        codes = age_code(ages.flatten()).view(len(ages), ages.shape[1] * AGE_WIDTH)
        x = torch.cat([counts.log1p(), codes], dim=1)
        return (self.direct(x) + self.network(x)).squeeze(1) * (counts.sum(1) > 0)


class Dot(nn.Module):
    """Calling a head finishes each node's embedding. Its other methods take finished ones."""

    is_inner_product = True  # whether a score is the dot product of query and candidate, which an index can search
    history: HistoryScore  # only in time, where it is added to what `pairs` and `table` give

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def queries(self, sources: Tensor, relations: Tensor) -> Tensor:
        """From [count, width], and for each the head's row of its relation."""
        return sources

    def pairs(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """Each query's score of its own candidate. Both are [..., width]."""
        return (queries * candidates).sum(-1)

    def table(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """[..., queries, candidates]: each query's score of every candidate."""
        if queries.dim() == 3 and len(queries) == 1:  # a large chunk, which our own kernel multiplies faster
            return dense.linear(queries.squeeze(0), candidates.squeeze(0)).unsqueeze(0)
        return queries @ candidates.mT

    def elements_per_score(self) -> int:
        """What `table` holds on the way to one score."""
        return 1

    def cubes(self, rows: Tensor) -> Tensor:
        """For each row, the sum of its entries' cubed sizes: the N3 penalty (Lacroix et al. 2018)."""
        return (rows.abs() * rows * rows).sum(-1)

    def relation_cubes(self, relations: Tensor) -> Tensor | float:
        return 0.0


class Cosine(Dot):
    """Learns from angles alone. Ranking may heed lengths too, as they can grow with the number of links."""

    def __init__(self, temperature: float, length_power: float) -> None:
        super().__init__()
        self._temperature, self._length_power = temperature, length_power

    def forward(self, embeddings: Tensor) -> Tensor:
        kept = 0.0 if self.training else self._length_power
        return embeddings * embeddings.square().sum(1, keepdim=True).add(1e-20).pow((kept - 1) / 2)

    def queries(self, sources: Tensor, relations: Tensor) -> Tensor:
        return sources / self._temperature


class DistMult(Dot):
    """A weight for each relation and channel. Row 0 is for a relation that training never saw, and stays zero."""

    def __init__(self, width: int, rows: int) -> None:
        super().__init__()
        self.relations = nn.Parameter(self._initial(rows, width).index_fill_(0, torch.tensor([0]), 0))

    def _initial(self, rows: int, width: int) -> Tensor:
        return 1 + 0.1 * torch.randn(rows, width)

    def queries(self, sources: Tensor, relations: Tensor) -> Tensor:
        return sources * self.relations.index_select(0, relations)

    def relation_cubes(self, relations: Tensor) -> Tensor:
        return self.cubes(self.relations).index_select(0, relations)


class ComplEx(DistMult):
    """The two halves of a row are real and imaginary parts, so a score can tell a link from its reverse."""

    def _initial(self, rows: int, width: int) -> Tensor:
        return 0.1 * torch.randn(rows, width)

    def queries(self, sources: Tensor, relations: Tensor) -> Tensor:
        (a, b), (c, d) = sources.chunk(2, -1), self.relations.index_select(0, relations).chunk(2, -1)
        return torch.cat([a * c - b * d, a * d + b * c], -1)

    def cubes(self, rows: Tensor) -> Tensor:
        real, imaginary = rows.chunk(2, -1)
        squares = real * real + imaginary * imaginary + 1e-20
        return (squares * squares.sqrt()).sum(-1)


class Mlp(DistMult):
    """A small network on the product of query and candidate corrects their dot product."""

    is_inner_product = False

    def __init__(self, width: int, rows: int) -> None:
        super().__init__(width, rows)
        self._width = width
        self.network = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def pairs(self, queries: Tensor, candidates: Tensor) -> Tensor:
        product = queries * candidates
        return product.sum(-1) + self.network(product).squeeze(-1)

    def table(self, queries: Tensor, candidates: Tensor) -> Tensor:
        return self.pairs(queries.unsqueeze(-2), candidates.unsqueeze(-3))

    def elements_per_score(self) -> int:
        return 3 * self._width


def make_head(name: str, width: int, relation_rows: int, temperature: float, length_power: float = 0.0) -> Dot:
    if name == "dot":
        return Dot()
    if name == "cosine":
        return Cosine(temperature, length_power)
    return {"distmult": DistMult, "complex": ComplEx, "mlp": Mlp}[name](width, relation_rows)
