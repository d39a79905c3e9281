"""Small graphs that have tripped sparse kernels, and ways to compare results by name."""

import numpy as np
import torch

from halograph.kernels.compact import BitRows, SparseRows

HUB_DEGREE = 4500  # three pieces of the C++ schedule, the last one short


def _random(sources, destinations, edges, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([torch.randint(size, (edges,), generator=generator) for size in (sources, destinations)])


def _distinct(edge_index):
    unique = edge_index.unique(dim=1)
    return unique[:, torch.randperm(unique.shape[1], generator=torch.Generator().manual_seed(0))]


def _hubs():
    """Node 3 hears from, and node 5 speaks to, every node."""
    everyone = torch.arange(HUB_DEGREE)
    into, out_of = torch.stack([everyone, everyone * 0 + 3]), torch.stack([everyone * 0 + 5, everyone])
    return _distinct(torch.cat([into, out_of], dim=1))


def _parallel():
    edges = _random(9, 9, 70, 2)
    return edges[:, edges[0] != edges[1]]


_NONE = torch.zeros(2, 0, dtype=torch.int64)

# name -> (edge_index, num_src, num_dst)
GRAPHS = {
    "no nodes": (_NONE, 0, 0),
    "no destinations": (_NONE, 4, 0),
    "no sources": (_NONE, 0, 3),
    "no edges": (_NONE, 5, 5),
    "empty rows": (_distinct(_random(30, 12, 150, 1)) * torch.tensor([[1], [2]]), 30, 30),
    "parallel edges": (_parallel(), 9, 9),
    "self loops": (torch.tensor([[0, 1, 1, 2, 3, 0], [0, 1, 2, 1, 1, 3]]), 5, 5),
    "block": (_distinct(_random(40, 7, 120, 3)), 40, 7),
    "more destinations": (_distinct(_random(6, 15, 40, 4)), 6, 15),
    "hubs": (_hubs(), HUB_DEGREE, HUB_DEGREE),
}


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


COMPACT_FORMS = ("ones", "scaled values", "few bits", "many scaled bits")


def compact_rows(form, rows, width, dtype=torch.float64):
    """Random rows, of which the second is empty. Bits lie in a wider table, whose other bits are all set."""
    generator = torch.Generator().manual_seed(rows)
    is_set = torch.rand(rows, width, generator=generator) < (0.35 if "many" in form else 0.02)
    is_set[1:2], is_set[:1, -1] = False, True
    scale = normal(rows, seed=1, dtype=dtype) if "scaled" in form else None
    if "bits" in form:
        table = np.packbits(np.pad(is_set, ((0, 0), (8, 20)), constant_values=True), axis=1, bitorder="little")
        return BitRows(torch.from_numpy(table)[:, 1 : 1 + -(-width // 8)], width, dtype, scale)
    offsets = torch.nn.functional.pad(is_set.sum(1).cumsum(0), (1, 0))
    columns = width - 1 - is_set.flip(1).nonzero()[:, 1].int()  # in falling order
    values = normal(len(columns), seed=2, dtype=dtype) if "values" in form else None
    return SparseRows(offsets, columns, values, width, dtype, scale)


def results(out, inputs):
    """The output, and the gradient of each named input under a fixed random cotangent."""
    used = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    cotangent = normal(*out.shape, seed=99, dtype=torch.bfloat16).to(out.dtype)  # the same in every dtype
    grads = torch.autograd.grad(out, list(used.values()), cotangent, allow_unused=True)
    return {"out": out.detach()} | {f"d {name}": grad for name, grad in zip(used, grads, strict=True)}


# Of the largest expected magnitude, or of 1 if that is more. For 16 bits, a few roundings of the storage type.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_same(actual, expected, tolerance=TOLERANCES[torch.float64]):
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        if want is None:
            assert got is None or not got.any(), name
            continue
        assert got is not None, f"{name} is missing"
        scale = max(1.0, float(want.abs().max())) if want.numel() else 1.0
        torch.testing.assert_close(
            got.double(), want.double(), rtol=0, atol=tolerance * scale, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_threads_change_nothing(compute):
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 2, 3):
            torch.set_num_threads(threads)
            runs.append(compute())
    finally:
        torch.set_num_threads(before)
    for run in runs[1:]:
        assert_same(run, runs[0], tolerance=0)
