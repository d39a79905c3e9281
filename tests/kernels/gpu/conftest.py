"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, watched for stray accesses."""

import dataclasses
import importlib
import os
import sys
import warnings

import numpy as np
import pytest
import torch

INTERPRETED = not torch.cuda.is_available()
if INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"
    # Triton reads the switch as it defines its own library, which another test's imports may have done already.
    if "triton.language" in sys.modules:
        for name in ("triton.language.standard", "triton.language"):
            importlib.reload(sys.modules[name])

from triton.runtime import interpreter  # noqa: E402

from halograph.kernels.csr import Cache, Csr  # noqa: E402
from halograph.kernels.gpu import dropout, guard, hubs, launch, tiles  # noqa: E402


@pytest.fixture
def device():
    return torch.device("cpu" if INTERPRETED else "cuda:0")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """A fallback fails the test, and so does a result that a kernel leaves unwritten."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *shape, **options):
        tensor = new_empty(self, *shape, **options)
        return tensor.fill_(float("nan") if tensor.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    torch.manual_seed(0)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", guard.KernelFallbackWarning)
        yield


class Watch:
    """What one launch may touch. Programs run in turn here and at once on a GPU, so the order must not matter."""

    def begin(self, arguments):
        spans = [(a.data_ptr(), a.data_ptr() + a.nbytes) for a in arguments if isinstance(a, torch.Tensor)]
        self.spans = np.array(spans, np.uint64).T
        self.read, self.written = set(), set()

    def access(self, pointers, mask, *, writes):
        at = pointers.data[mask.data.astype(bool)]
        inside = (at[:, None] >= self.spans[0]) & (at[:, None] < self.spans[1])
        assert inside.any(1).all(), "an access outside the kernel's tensors"
        addresses = set(at.tolist())
        assert self.written.isdisjoint(addresses), "a race: an access to what this launch writes"
        if writes:
            assert len(addresses) == len(at) and self.read.isdisjoint(addresses), "a race: a write to what is in use"
        (self.written if writes else self.read).update(addresses)


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    if not INTERPRETED:
        return
    watch = Watch()

    def before(owner, name, hook):
        original = getattr(owner, name)

        def hooked(self, *arguments, **options):
            hook(*arguments)
            return original(self, *arguments, **options)

        monkeypatch.setattr(owner, name, hooked)

    builder = interpreter.InterpreterBuilder
    before(interpreter.GridExecutor, "__call__", lambda *arguments: watch.begin(arguments))
    before(builder, "create_masked_load", lambda at, mask, *_: watch.access(at, mask, writes=False))
    before(builder, "create_masked_store", lambda at, values, mask, *_: watch.access(at, mask, writes=True))


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    """The interpreter multiplies in full precision, where a GPU drops the last 13 bits of each float32."""
    if not INTERPRETED:
        return
    create_dot = interpreter.InterpreterBuilder.create_dot

    def in_tf32(x):
        return interpreter.TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), x.dtype)

    def truncating(self, a, b, *rest):
        return create_dot(self, in_tf32(a), in_tf32(b), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", truncating)


def _edges(name):
    """(rows, columns, number of rows, number of columns). A GPU gets many more nodes, to give races their chance."""
    size = 1 if INTERPRETED else 20
    if name == "star":  # hubs both ways at the real piece length; rows of exactly one piece, and of one edge more
        lengths = torch.tensor([2 * hubs.PIECE_EDGES + 5, hubs.PIECE_EDGES, 0, hubs.PIECE_EDGES + 1])
        rows = torch.repeat_interleave(lengths)
        return rows, torch.randint(3, rows.shape), 4, 3
    if name == "one edge":
        return torch.tensor([0]), torch.tensor([0]), 1, 1
    if name == "dense":  # no parallel edges; the last window is ragged and the one before it is empty
        edges = torch.rand(64 * size + 5, 70 * size) < 0.2
        edges[-37:-5], edges[1], edges[:, 3] = False, False, False
        return *edges.nonzero().T, *edges.shape
    num_rows, num_columns = {"block": (9 * size, 14 * size), "tall": (13 * size, 6 * size)}[name]
    rows, columns = (torch.rand(2, 45 * size**2) ** 3 * torch.tensor([[num_rows - 2], [num_columns - 1]])).long()
    return rows, columns, num_rows, num_columns  # skewed, with loops, parallel edges, and empty rows both ways


@pytest.fixture
def pattern(device):
    def build(name):
        rows, columns, num_rows, num_columns = _edges(name)
        order = torch.randperm(len(rows))
        order = order[rows[order].argsort(stable=True)]
        offsets = torch.searchsorted(rows[order], torch.arange(num_rows + 1))
        csr = Csr(offsets.to(device), columns[order].int().to(device), num_columns)
        if INTERPRETED and name != "star":  # short pieces give small graphs their hubs
            for side in (csr, csr.transposed):
                hubs.hubs_of(side, length=10)
                if name == "dense":
                    tiles.tiles_of(side, piece_columns=40)
        return csr

    return build


@pytest.fixture
def numbers(device):
    """Multiples of 2^-18, so that a sum of three lies on the same side of leaky's kink in float32 and float64."""
    return lambda *shape, dtype=torch.float32: (torch.randn(shape).mul(2**18).round() / 2**18).to(device, dtype)


@pytest.fixture
def assert_matches():
    """Compares with results in float64, to within what the storage dtype allows."""
    tolerances = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}

    def check(got, expected, dtype, name=""):
        allowed = tolerances[dtype] * max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
        assert got.is_contiguous()
        torch.testing.assert_close(
            got.double(), expected, rtol=0, atol=allowed, equal_nan=True, msg=lambda text: f"{name}: {text}"
        )

    return check


@pytest.fixture
def without_kernels(monkeypatch):
    """Layers derive and allocate all that they would, but launch nothing, so the interpreter can take any size."""
    for module in (launch, dropout):
        monkeypatch.setattr(module, "launch", lambda *arguments, **constants: None)
    monkeypatch.setattr(guard, "_self_check", lambda *arguments: None)
    monkeypatch.setattr(guard, "_verdicts", {})


@pytest.fixture
def held_tensors():
    """Every dense tensor that a `Graph` keeps, once."""

    def within(value):
        if isinstance(value, torch.Tensor):
            yield from (value.crow_indices(), value.col_indices(), value.values()) if value.is_sparse_csr else (value,)
        elif isinstance(value, Cache) or dataclasses.is_dataclass(value):
            for part in (value._values if isinstance(value, Cache) else vars(value)).values():
                yield from within(part)

    return lambda graph: list({(x.data_ptr(), x.nbytes): x for x in within(graph._structure) if x.numel()}.values())
