"""The GPU back end on the stand-in. It chooses its kernels, derives its arrays and allocates as on a GPU.

Triton's interpreter is too slow for more than a tiny case. So unless it is asked for, launches are only checked and
counted, and each primitive's results are then filled in by the CPU's kernels.
"""

import dataclasses
import importlib
import os
import sys
import warnings

import torch
from torch import Tensor

from halograph.kernels.backend import Backend
from halograph.kernels.cpu import backend as cpu_backend
from support.stand_in import card, operators

AMPERE = (8, 0)


class _SparseMatrix:
    """cuSPARSE's, which keeps the three arrays that it is given."""

    def __init__(self, offsets, columns, values, size, **options):
        self.arrays, self.size = (offsets, columns, values), size

    @classmethod
    def __torch_function__(cls, function, types, arguments, options=None):
        assert function is torch.mm, f"the stand-in has no sparse {function.__name__}"
        matrix, dense = arguments
        operators.launch()
        card.counts["cusparse_products"] += 1
        sparse = _sparse_csr_tensor(*map(operators.used, matrix.arrays), matrix.size, check_invariants=True)
        return operators.on_device(torch.mm(sparse, operators.used(dense)))


_sparse_csr_tensor = torch.sparse_csr_tensor


def _on_host(value):
    """An argument of a primitive, without what has been derived from it."""
    if isinstance(value, Tensor):
        return operators.on_host(value)
    if not dataclasses.is_dataclass(value):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.name != "cache"]
    return type(value)(**{name: _on_host(getattr(value, name)) for name in names})


def _filled_in(name, primitive):
    def call(*arguments):
        results = primitive(*arguments)
        answers = getattr(cpu_backend, name)(*map(_on_host, arguments))
        pairs = [(results, answers)] if isinstance(results, Tensor) else zip(results, answers, strict=True)
        for result, answer in pairs:
            if result is not None:
                operators.on_host(result).copy_(answer)
        return results

    return call


def _kernel_argument(value):
    if isinstance(value, Tensor) and value.is_cpu:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return operators.used(value) if isinstance(value, Tensor) else value


def install(interpret):
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton.language" in sys.modules:  # it read the switch as it was imported
        for name in ("triton.language.standard", "triton.language"):
            importlib.reload(sys.modules[name])
    from triton.runtime.interpreter import InterpretedFunction

    from halograph.kernels.gpu import backend, guard

    run = InterpretedFunction.run

    def launch(self, *arguments, **options):
        operators.launch()
        card.counts["triton_launches"] += 1
        arguments = [_kernel_argument(value) for value in arguments]
        return run(self, *arguments, **options) if interpret else None

    InterpretedFunction.run = launch
    torch.sparse_csr_tensor = _SparseMatrix
    torch.cuda.get_device_capability = lambda device=None: AMPERE
    guard._self_check = lambda *arguments: None  # tests/kernels/gpu has that, and it is most of the interpreter's time
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    warnings.simplefilter("error", guard.KernelFallbackWarning)
    for name in () if interpret else (name for name in vars(Backend) if not name.startswith("_")):
        setattr(backend, name, _filled_in(name, getattr(backend, name)))
