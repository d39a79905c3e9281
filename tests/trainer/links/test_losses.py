"""The losses' hand-derived gradients, and the heads, against their plain definitions."""

import pytest
import torch
from torch.nn.functional import cosine_similarity, logsigmoid

from halograph.trainer.links.heads import make_head
from halograph.trainer.links.losses import Piece, chunked_loss
from halograph.trainer.objectives._links import LOSSES

HEADS = ("dot", "cosine", "distmult", "complex", "mlp")
CHUNKS, LINKS, NEGATIVES, WIDTH = 3, 4, 5, 6


def plain_loss(name, positive, negative, counts):
    if name == "softmax":
        scores = torch.cat([positive[..., None], negative.masked_fill(~counts, -torch.inf)], -1)
        return -scores.log_softmax(-1)[..., 0]
    if name == "listwise":
        right = torch.cat([torch.ones_like(counts[..., :1]), ~counts], -1)
        return -(torch.cat([positive[..., None], negative], -1).log_softmax(-1) * right).sum(-1) / right.sum(-1)
    if name == "bpr":
        return -(logsigmoid(positive[..., None] - negative) * counts).mean(-1)
    return -logsigmoid(positive) - (logsigmoid(-negative) * counts).mean(-1)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_by_pieces_has_the_value_and_gradients_of_its_definition(name, loss):
    torch.manual_seed(0)
    head = make_head(name, WIDTH, 3, 0.5).double()
    rows = [torch.randn(CHUNKS, count, WIDTH).double().requires_grad_() for count in (LINKS, LINKS, NEGATIVES)]
    weights, counts = torch.rand(CHUNKS, LINKS).double(), torch.rand(CHUNKS, LINKS, NEGATIVES) > 0.3
    counts[0, 0] = False  # a link all of whose draws were true
    shifts = torch.randn(CHUNKS, LINKS).double(), torch.randn(CHUNKS, 1, NEGATIVES).double()
    pieces = []
    for span in (slice(0, 2), slice(2, 4)):
        true = (~counts[span]).flatten().nonzero()[:, 0]
        places = (true[:0], true) if loss == "listwise" else (true, None)
        pieces.append(Piece(span, weights[span], *places, (shifts[0][span], shifts[1][span])))
    queries, answers, negatives = rows
    positive = head.pairs(queries, answers) + shifts[0]
    negative = head.pairs(queries[:, :, None], negatives[:, None]) + shifts[1]
    expected = (plain_loss(loss, positive, negative, counts) * weights).sum()
    found = chunked_loss(head, loss, *rows, pieces)

    leaves = [*rows, *head.parameters()]
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(3 * value, leaves, materialize_grads=True) for value in (found, expected))
    torch.testing.assert_close(*gradients)


def score(head, sources, relations, candidates):
    return head.pairs(head.queries(head(sources), relations), head(candidates))


def test_each_head_scores_by_its_formula():
    torch.manual_seed(0)
    (a, b), relations = torch.randn(2, 7, WIDTH), torch.randint(1, 3, (7,))
    dot, cosine, distmult, complex_head = (make_head(name, WIDTH, 3, 0.5) for name in HEADS[:4])
    torch.testing.assert_close(score(dot, a, relations, b), (a * b).sum(1))
    torch.testing.assert_close(score(cosine, a, relations, b), cosine_similarity(a, b) / 0.5)
    lengthened, lengths = make_head("cosine", WIDTH, 3, 0.5, length_power=0.5), a.norm(dim=1) * b.norm(dim=1)
    torch.testing.assert_close(score(lengthened.train(), a, relations, b), score(cosine, a, relations, b))
    torch.testing.assert_close(score(lengthened.eval(), a, relations, b), score(cosine, a, relations, b) * lengths**0.5)
    torch.testing.assert_close(score(distmult, a, relations, b), (a * distmult.relations[relations] * b).sum(1))
    x, r, y = (torch.complex(*rows.chunk(2, 1)) for rows in (a, complex_head.relations[relations], b))
    torch.testing.assert_close(score(complex_head, a, relations, b), (x * r * y.conj()).sum(1).real)
    torch.testing.assert_close(complex_head.cubes(a), x.abs().pow(3).sum(1))
