"""Integrated gradients (Sundararajan, Taly and Yan 2017) over one node's neighbourhood.

Every input moves in a straight line from that of an average node of its type to its own value, while the edges, ages
and any learned vectors stay. An input's effect is the integral of its gradient along the way, and the effects add up
to the whole change in the score.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.errors import RunError
from halograph.trainer.cost.scoring import EDGE_BYTES
from halograph.trainer.distributed.features import Features
from halograph.trainer.local.in_time import Pasts
from halograph.trainer.local.neighbourhoods import Neighbourhoods, Nodes
from halograph.trainer.local.node_inputs import NodeInputs, stored_vectors
from halograph.trainer.model.edge_inputs import message_inputs
from halograph.trainer.model.in_time import ModelInTime
from halograph.trainer.model.model import HeadRows, Model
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
    inputs: NodeInputs  # theirs
    effects: list[NDArray[np.float32]]  # for each table, [its nodes among them, the width of its coded features]
    label_effect: float | None  # None for a model without label inputs
    reference: float  # the score where all inputs are average
    sampled: bool


@dataclass(frozen=True)
class _Scene:
    """A node's surroundings, whose first block's sources are distinct."""

    blocks: Sequence[Block]
    inputs: NodeInputs
    last_layer: Callable[[Features], Tensor]  # the node's row, from the features of those sources
    typical: Nodes  # of every type
    labels: tuple[Tensor, Tensor] | None  # the average label inputs, and the node's


def attribute(model: Model, around: Neighbourhoods, node: int, column: int, moment: float | None = None) -> Attribution:
    """What moves one column of a node's scores away from its value among average nodes."""
    scene = _whole_scene(model, around, node) if moment is None else _scene_in_time(model, around, node, moment)
    nodes, inputs = scene.blocks[0].nodes, scene.inputs
    ends = [torch.tensor(rows, dtype=model.dtype) for rows in inputs.coded()]
    typical = NodeInputs(model, around, scene.typical).coded()
    starts = [
        torch.tensor(rows.sum(axis=0, dtype=np.float64) / max(len(rows), 1), dtype=model.dtype) for rows in typical
    ]
    tables, keys = len(ends), torch.from_numpy(around.keys[nodes[:1]])
    if scene.labels:
        starts.append(scene.labels[0])
        ends.append(scene.labels[1])

    def score(*moved: Tensor) -> Tensor:
        rows = HeadRows(keys, moved[-1] if scene.labels else None) if model.settings.head else None
        embedding = model.embeddings(scene.last_layer(inputs.arranged(list(moved[:tables]))), rows, around.backend)
        return model.labelled.scores(model.head.eval()(embedding))[0, column]

    model.module.requires_grad_(False)
    reference, effects = integrated_gradients(score, starts, ends)
    reached = [block.num_dst for block in reversed(scene.blocks)]
    return Attribution(
        nodes=nodes,
        hops=np.searchsorted(reached, np.arange(len(nodes)), side="right"),
        inputs=inputs,
        effects=[each.float().numpy() for each in effects[:tables]],
        label_effect=float(effects[-1].sum()) if scene.labels else None,
        reference=reference,
        sampled=any(block.sampling_scale is not None for block in scene.blocks),
    )


def _whole_scene(model: Model, around: Neighbourhoods, node: int) -> _Scene:
    blocks, edges = bounded_blocks(model, around, node), message_inputs(model.card, around.stored)
    nodes, graphs = blocks[0].nodes, [around.graph(block, edges) for block in blocks]
    vectors, typical = stored_vectors(model, around, nodes), _typical(around, np.ones(len(around.keys), bool))

    def last_layer(features: Features) -> Tensor:
        x = model.first_rows(features, vectors, graphs[0].keys, around.backend, None)
        for index, graph in enumerate(graphs):
            x = model.layer(index, x, graph)
        return x

    labels, peers = None, typical[around.tables_of(typical) == around.tables_of(nodes[:1])]
    own, average = model.head_rows(around.stored, nodes[:1]), model.head_rows(around.stored, peers)
    if own and average and own.labels is not None and average.labels is not None:
        labels = average.labels.mean(dim=0), own.labels
    return _Scene(blocks, NodeInputs(model, around, nodes), last_layer, typical, labels)


def _scene_in_time(model: Model, around: Neighbourhoods, node: int, moment: float) -> _Scene:
    """Even the average is of earlier rows only."""
    pasts, seed = Pasts(model, around), np.array([node], np.int32)
    past, inputs = pasts.of(seed, np.array([moment]))
    exists = pasts.node_moments < moment
    exists[past.nodes] = True
    typical, network = _typical(around, exists), ModelInTime(model, pasts, None)

    def label_inputs(seeds: Nodes) -> Tensor:
        assert pasts.labels is not None
        blocks = pasts.blocks(seeds, np.full(len(seeds), moment))
        return torch.from_numpy(pasts.labels.inputs(blocks, blocks[0].nodes))

    peers = typical[around.tables_of(typical) == around.tables_of(seed)]
    labels = (label_inputs(peers).mean(dim=0), label_inputs(seed)) if pasts.labels else None
    return _Scene(
        past.blocks, inputs, lambda x: network.embeddings(replace(past, features=x), None)[0], typical, labels
    )


def _typical(around: Neighbourhoods, exists: NDArray[np.bool_]) -> Nodes:
    """Keys are hashes of the ids, so each table's smallest are a fair sample, and the same one in every run."""
    chosen = []
    for start, stop in pairwise(around.bounds):
        nodes = start + np.flatnonzero(exists[start:stop])
        if len(nodes) > REFERENCE_NODES:
            nodes = np.sort(nodes[np.argpartition(around.keys[nodes], REFERENCE_NODES - 1)[:REFERENCE_NODES]])
        chosen.append(nodes)
    return np.concatenate(chosen).astype(np.int32)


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
            if not (value := function(*inputs)).requires_grad:  # the model has only learned vectors to go by
                return first, effects
            gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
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
    most_nodes = max(MOST_NODE_VALUES // max(hidden, *(each.width for each in model.card.node_transforms)), 1)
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
    """Hubs lose neighbours first. Every target that has any keeps one, in a typed graph of each message type."""
    degrees = around.in_degrees(targets)
    fanout = max(int(degrees.max()), 1)
    while True:
        if fanout == 1 or np.minimum(degrees, fanout).sum() <= most_edges:
            block = around.sampler.block(targets, fanout, stream(0, "sample", 0, hop))
            if fanout == 1 or (len(block.nodes) <= most_nodes and len(block.sources) <= most_edges):
                return block
        fanout = fanout * 3 // 4
