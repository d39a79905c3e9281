"""One measurement, made in a process of its own so that its memory is its own and running out harms nothing."""

import ctypes
import math
import resource
import signal
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.kernels import contenders
from halograph.kernels import Graph, functional
from halograph.kernels.backend import Attention

SAMPLED_ROWS = 64
DRAWN_VALUES = 1 << 24  # larger features repeat their rows, as drawing them would take longer than the epoch


def _status(field):
    """Bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _reset_peak():
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _median_seconds(step, seconds, hopeless=math.inf):
    """Of as many runs as fill `seconds`, and at least three unless they pass 2 s. The caller has warmed up.

    Two runs are enough if both take longer than `hopeless`.
    """
    times = []
    while not times or sum(times) < seconds or (len(times) < 3 and sum(times) < 2):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        if len(times) > 1 and min(times) > hopeless:
            break
    return statistics.median(times)


def _first_step(step, limit):
    """Its result and its seconds. At the limit SIGALRM ends the process, which no long operator can delay."""
    signal.setitimer(signal.ITIMER_REAL, limit if math.isfinite(limit) else 0)
    start = time.perf_counter()
    result = step()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return result, time.perf_counter() - start


def _random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _layer_step(case, edge_index, nodes):
    """Forward and backward, with gradients for the input and every parameter."""
    run, module = contenders.build(case.library, case.config, case.layer, edge_index, nodes, case.width, case.width)
    x, grad = _random(nodes, case.width, seed=1).requires_grad_(), _random(nodes, case.width, seed=2)
    inputs = [x, *([] if module is None else module.parameters())]
    rows = slice(0, nodes, max(1, nodes // SAMPLED_ROWS))

    def step():
        out = run(x)
        return torch.stack([out.detach()[rows], torch.autograd.grad(out, inputs, grad)[0][rows]])

    return step


def _epoch_step(case, edge_index, nodes):
    """A full-graph epoch of two layers with Adam, on random values of the real tables' shapes. Dropout is left out."""
    features, classes = case.table_shape
    contender = (case.library, case.config, case.layer, edge_index, nodes)
    first, first_module = contenders.build(*contender, features, case.width)
    last, last_module = contenders.build(*contender, case.width, classes, heads=1)
    rows = _random(min(nodes, DRAWN_VALUES // features), features, seed=1)
    x, labels = rows[torch.arange(nodes) % len(rows)], torch.arange(nodes) % classes
    optimizer = torch.optim.Adam([*first_module.parameters(), *last_module.parameters()], lr=0.01)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(last(first(x).relu()), labels)
        loss.backward()
        optimizer.step()
        return loss.detach().reshape(1, 1)

    return step


# Arrays of [nodes, width] float32 that each operator must read or write, forward plus backward, and passes over edges.
_TRAFFIC = {"sum": (4, 2), "sage-max": (6, 1), "gat": (6, 3), "gatv2": (9, 3), "transformer": (12, 3)}


def _operator_step(case, edge_index, nodes):
    graph = Graph.from_edge_index(edge_index, nodes)
    heads = contenders.HEADS
    vectors, scalars = (nodes, heads, case.width // heads), (nodes, heads)
    shapes = {
        "gat": (vectors, scalars, scalars, None, None),
        "gatv2": (vectors, None, vectors, None, vectors[1:]),
        "transformer": (vectors, vectors, vectors, None, None),
    }.get(case.layer, [(nodes, case.width)])
    tensors = [shape and _random(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    grad = _random(*shapes[0], seed=9)

    def step():
        if len(tensors) == 1:
            out = functional.aggregate(graph, tensors[0], case.layer.removeprefix("sage-"))
        else:
            out = functional.attention(graph, Attention(case.layer.replace("transformer", "dot"), *tensors))
        torch.autograd.grad(out, [tensor for tensor in tensors if tensor is not None], grad)
        return torch.zeros(1, 1)

    return step


def _floor(case, edges):
    """The time to move each array once at the speed of a large copy, which is measured now."""
    source = torch.ones(64 << 20)
    target = source.clone()
    bandwidth = 2 * source.nbytes / _median_seconds(lambda: torch.neg(source, out=target), 0.1)
    arrays, passes = _TRAFFIC[case.layer]
    traffic = arrays * case.nodes * case.width * 4 + passes * (4 * edges + 8 * case.nodes)
    return {"floor_seconds": traffic / bandwidth, "bandwidth": bandwidth}


def measure(case, limits):
    """Seconds, peak bytes beyond the inputs and the prepared graph, and a sample of the first step's results."""
    torch.set_num_threads(limits.threads)
    cap = _status("VmData") + int(limits.memory_gb * 2**30)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    prepare = {"epochs": _epoch_step, "accelerate": _epoch_step, "floor": _operator_step}.get(case.study, _layer_step)
    edge_index = torch.from_numpy(np.load(case.edges_file))
    try:
        if case.config != "compiled":  # pages in the library's code, which is no part of the layer's memory
            prepare(case, torch.arange(64).expand(2, 64).contiguous(), 64)()
        step = prepare(case, edge_index, case.nodes)
        if case.config == "compiled":  # nor is the compiler
            step()
            if limits.seconds == 0:
                return {"failure": "compiled only"}
        before = _reset_peak()
        sample, first_seconds = _first_step(step, limits.first_step_seconds)
        peak = _status("VmHWM") - before  # of the first step, which also builds whatever a library caches
        seconds = _median_seconds(step, limits.seconds, limits.step_seconds)
        result = {"seconds": seconds, "first_seconds": first_seconds, "peak": peak, "sample": sample.numpy()}
    except (MemoryError, RuntimeError, contenders.dgl.DGLError) as error:
        if isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "bad_alloc")):
            return {"failure": "out of memory"}
        raise
    return result | (_floor(case, edge_index.shape[1]) if case.study == "floor" else {})
