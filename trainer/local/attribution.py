"""Integrated gradients (Sundararajan, Taly and Yan 2017) over one node's neighbourhood.

Every input moves in a straight line from that of an average node to its own value, while the edges and any
learned vectors stay. An input's effect is the integral of its gradient along the way, and the effects add up to the
whole change in the score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.errors import RunError
from halograph.trainer.cost.scoring import EDGE_BYTES
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.local.scoring import stored_vectors
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.model.model import Model
from halograph.trainer.sampled.sampler import Block
from halograph.trainer.streams import stream

REFERENCE_NODES = 2048  # whose mean is the average node; it is then within about 2% of a deviation of the true mean
STEPS = (32, 128)  # points on the way: more are taken if the effects do not add up
TOLERANCE = 0.02  # the share of the change in the score by which they may miss it
LEAST_CHANGE = 0.01  # a smaller change is allowed the same error as this one
# What one pass may hold. Beyond either, the neighbours are sampled.
MOST_NODE_VALUES = 1 << 24  # nodes times the widest row
MOST_EDGE_VALUES = 1 << 28  # edges times the hidden width, or times the bytes that an edge itself takes


@dataclass(frozen=True)
class Attribution:
    """Effects are in the units of the objective's `scores`."""

    nodes: Nodes  # the explained node first
    hops: NDArray[np.int64]  # [nodes]: how far each is from it
    raw: NDArray[np.float32]  # [nodes, raw_width]
    effects: NDArray[np.float32]  # [nodes, the model's input width]
    label_effect: float | None  # None for a model without label inputs
    reference: float  # the score where all inputs are average
    sampled: bool


def attribute(model: Model, around: Neighbourhoods, node: int, column: int) -> Attribution:
    """What moves one column of a node's scores away from its value among average nodes."""
    blocks = bounded_blocks(model, around, node)
    edges = message_inputs(model.card, around.stored)
    nodes, graphs = blocks[0].nodes, [around.graph(block, edges) for block in blocks]
    vectors = stored_vectors(model, around.keys[nodes])
    # Keys are hashes of the ids, so the smallest are a fair sample, and the same one in every run.
    count = min(REFERENCE_NODES, len(around.keys))
    typical = np.sort(np.argpartition(around.keys, count - 1)[:count]).astype(np.int32)
    raw, encode = around.raw_features(np.concatenate([nodes, typical])), model.card.transform.bind(around.stored)
    ends = [torch.tensor(encode(raw[: len(nodes)]), dtype=model.dtype)]
    starts = [torch.tensor(encode(raw[len(nodes) :]).mean(axis=0, dtype=np.float64), dtype=model.dtype)]
    own, average = model.head_rows(around.stored, nodes[:1]), model.head_rows(around.stored, typical)
    if own and average and own.labels is not None and average.labels is not None:
        ends.append(own.labels)
        starts.append(average.labels.mean(dim=0))

    def score(x: Tensor, labels: Tensor | None = None) -> Tensor:
        x = model.first_rows(x, vectors, graphs[0].keys, around.backend, None)
        for index, graph in enumerate(graphs):
            x = model.layer(index, x, graph)
        embedding = model.embeddings(x, own and replace(own, labels=labels), around.backend)
        return model.labelled.scores(model.head.eval()(embedding))[0, column]

    model.module.requires_grad_(False)
    reference, (effects, *of_labels) = integrated_gradients(score, starts, ends)
    return Attribution(
        nodes=nodes,
        hops=np.searchsorted([block.num_dst for block in reversed(blocks)], np.arange(len(nodes)), side="right"),
        raw=raw[: len(nodes)],
        effects=effects.float().numpy(),
        label_effect=float(of_labels[0].sum()) if of_labels else None,
        reference=reference,
        sampled=any(block.sampling_scale is not None for block in blocks),
    )


def integrated_gradients(
    function: Callable[..., Tensor], starts: list[Tensor], ends: list[Tensor]
) -> tuple[float, list[Tensor]]:
    """The function's value at `starts`, and each input's part of its change from there to `ends`."""
    moves = [end - start for start, end in zip(starts, ends, strict=True)]

    def inputs_at(share: float) -> list[Tensor]:
        return [start + share * move for start, move in zip(starts, moves, strict=True)]

    with torch.no_grad():
        first, last = float(function(*inputs_at(0))), float(function(*ends))
    for steps in STEPS:
        effects = [torch.zeros_like(move) for move in moves]
        # Gauss-Legendre points crowd towards the start, where a normalised layer turns fastest.
        for point, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
            inputs = [each.requires_grad_() for each in inputs_at((float(point) + 1) / 2)]
            gradients = torch.autograd.grad(function(*inputs), inputs, materialize_grads=True)
            for effect, gradient, move in zip(effects, gradients, moves, strict=True):
                effect.addcmul_(gradient, move, value=float(weight) / 2)
        missing = last - first - sum(float(effect.sum()) for effect in effects)
        if not math.isfinite(missing):
            raise RunError("This score cannot be explained: the model's gradients are not finite on the way to it.")
        if abs(missing) <= TOLERANCE * max(abs(last - first), LEAST_CHANGE):
            break
    return first, effects


def bounded_blocks(model: Model, around: Neighbourhoods, node: int) -> list[Block]:
    """A block a layer, input layer first: the whole neighbourhood if it fits, and else a fixed sample of it."""
    hidden = model.card.settings.width
    most_nodes = max(MOST_NODE_VALUES // max(model.card.transform.width, hidden), 1)
    most_edges, hops = MOST_EDGE_VALUES // max(hidden, EDGE_BYTES), len(model.layers)

    def cut(spare: int) -> list[Block]:
        """Each hop leaves room for `spare` times as much in the next one."""
        blocks: list[Block] = []
        for hop in range(hops):
            targets, room = blocks[0].nodes if blocks else np.array([node], np.int32), spare ** (hops - 1 - hop)
            blocks.insert(0, _largest_block(around, targets, most_nodes // room, most_edges // room, hop))
        return blocks

    whole = cut(1)
    return whole if all(block.sampling_scale is None for block in whole) else cut(4)


def _largest_block(around: Neighbourhoods, targets: Nodes, most_nodes: int, most_edges: int, hop: int) -> Block:
    """Hubs lose neighbours first. Every target that has any keeps one."""
    degrees = around.in_degrees(targets)
    fanout = max(int(degrees.max()), 1)
    while True:
        if fanout == 1 or np.minimum(degrees, fanout).sum() <= most_edges:
            block = around.sampler.block(targets, fanout, stream(0, "sample", 0, hop))
            if fanout == 1 or len(block.nodes) <= most_nodes:
                return block
        fanout = fanout * 3 // 4
