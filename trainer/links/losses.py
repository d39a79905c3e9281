"""The losses over links and their negatives, a piece at a time.

A step's scores far outnumber its embeddings. So each piece goes through its backward pass at once, while it is still in
the processor's cache, and only the gradients of the embeddings are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from halograph.trainer.links.heads import Dot

LEFT_OUT = -1e30  # the score of a negative that is none. It is finite, so that no loss meets infinity less infinity

# From scores [...] of links and [..., negatives] of their negatives, which it overwrites, to each link's loss and the
# gradients of both. A link's weight [...] scales all three.
Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def softmax(positive: Tensor, negative: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    highest = torch.maximum(positive, negative.amax(-1))
    own, others = (positive - highest).exp(), negative.sub_(highest.unsqueeze(-1)).exp_()
    total = own + others.sum(-1)
    loss = total.log() + highest - positive
    return loss * weight, (own / total - 1) * weight, others.mul_((weight / total).unsqueeze(-1))


def bpr(positive: Tensor, negative: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    leads = negative.sub_(positive.unsqueeze(-1))
    loss = softplus(leads).mean(-1)
    slopes = leads.sigmoid_().mul_((weight / negative.shape[-1]).unsqueeze(-1))
    return loss * weight, -slopes.sum(-1), slopes


def binary(positive: Tensor, negative: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A link weighs as much as all its negatives together."""
    loss = softplus(-positive) + softplus(negative).mean(-1)
    slopes = negative.sigmoid_().mul_((weight / negative.shape[-1]).unsqueeze(-1))
    return loss * weight, -(-positive).sigmoid() * weight, slopes


def listwise(positive: Tensor, negative: Tensor, weight: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A softmax in which the known answers among the draws, at the flat places `right`, share the link's target."""
    links = right.div(negative.shape[-1], rounding_mode="floor")
    leads = negative.view(-1).index_select(0, right) - positive.reshape(-1).index_select(0, links)
    counts = torch.ones_like(positive).view(-1).index_add_(0, links, torch.ones_like(leads))
    share = weight.reshape(-1) / counts
    shares = share.index_select(0, links)
    loss, of_positive, of_negative = softmax(positive, negative, weight)
    of_negative.view(-1).index_add_(0, right, -shares)
    return loss.view(-1).index_add(0, links, -leads * shares), of_positive + weight - share.view_as(weight), of_negative


LOSSES: dict[str, Loss] = {"softmax": softmax, "bpr": bpr, "binary": binary}


def loss_of_rows(loss: str, scores: Tensor, left_out: Tensor) -> Tensor:
    """The sum over links that each have negatives of their own, in a row of `scores` that starts with the link's.

    `left_out` are places in the flat negatives.
    """
    positive, negative = scores.detach()[:, 0], scores.detach()[:, 1:].clone(memory_format=torch.contiguous_format)
    negative.view(-1).index_fill_(0, left_out, LEFT_OUT)
    losses, of_positive, of_negative = LOSSES[loss](positive, negative, torch.ones_like(positive))
    return losses.sum() + ((scores - scores.detach()) * torch.cat([of_positive[:, None], of_negative], dim=1)).sum()


@dataclass(frozen=True, eq=False)
class Piece:
    """Some consecutive chunks."""

    chunks: slice
    weights: Tensor  # [chunks, links]
    left_out: Tensor  # places in the flat [chunks, links, negatives]
    right: Tensor | None  # likewise, for `listwise`
    shifts: tuple[Tensor, Tensor] | None  # added to the scores: [chunks, links] and [chunks, 1, negatives]


def chunked_loss(
    head: Dot, loss: str, queries: Tensor, answers: Tensor, negatives: Tensor, pieces: Sequence[Piece]
) -> Tensor:
    """The weighted sum. `queries` and `answers` are [chunks, links, width], and `negatives` [chunks, count, width]."""
    return _ChunkedLoss.apply(head, loss, pieces, queries, answers, negatives, *head.parameters())


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Dot, loss: str, pieces: Sequence[Piece], *tensors: Tensor) -> Tensor:
        rows, parameters = tensors[:3], list(head.parameters())
        by_row, by_parameter = [torch.empty_like(x) for x in rows], [torch.zeros_like(x) for x in parameters]
        total = rows[0].new_zeros(())
        for piece in pieces:
            queries, answers, negatives = leaves = [x[piece.chunks].detach().requires_grad_() for x in rows]
            with torch.enable_grad():
                scores = head.pairs(queries, answers), head.table(queries, negatives)
            positive, negative = (x.detach() for x in scores)
            if piece.shifts:
                positive, negative = positive + piece.shifts[0], negative.add_(piece.shifts[1])
            negative.view(-1).index_fill_(0, piece.left_out, LEFT_OUT)
            function = LOSSES[loss] if piece.right is None else partial(listwise, right=piece.right)
            losses, *slopes = function(positive, negative, piece.weights)
            total += losses.sum()
            found = torch.autograd.grad(scores, [*leaves, *parameters], slopes, allow_unused=True)
            for gradient, more in zip(by_row, found, strict=False):
                gradient[piece.chunks] = more
            for gradient, more in zip(by_parameter, found[len(rows) :], strict=True):
                if more is not None:
                    gradient += more
        ctx.gradients = [*by_row, *by_parameter]
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(upstream) for gradient in gradients)
