"""The compiled module, and the one place where tensors become the addresses that it takes."""

import functools
import importlib
import math
import os
from typing import Any

import torch
from torch import Tensor

HUGE_BYTES = 4 << 20  # from this size on, memory holds a whole huge page wherever it starts


@functools.cache
def load() -> Any:
    """The module, imported on first use: after torch, so that both share one OpenMP runtime, and never for a GPU."""
    return importlib.import_module("halograph.kernels.cpu._native")


def instruction_set() -> str:
    """The kernels in use: "avx2" where the CPU has it, unless HALOGRAPH_CPU=portable is set."""
    return "avx2" if load().has_avx2() and os.environ.get("HALOGRAPH_CPU") != "portable" else "portable"


@functools.cache
def _dtype_code(dtype: torch.dtype) -> Any:
    return load().Dtype[str(dtype).removeprefix("torch.")]


def run(dtype: torch.dtype) -> tuple[bool, Any, int]:
    """Every kernel's first argument."""
    return instruction_set() == "avx2", _dtype_code(dtype), torch.get_num_threads()


def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """Where `tensor` starts, once it is known to be what the kernel will take it for; 0 for None."""
    if tensor is None:
        return 0
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(
            f"a CPU kernel needs a contiguous {dtype} tensor of shape {list(shape)}, "
            f"but got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """An ordinary tensor, on huge pages if it is large and the system gives them on request."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    size = math.prod(shape) * dtype.itemsize
    if size >= HUGE_BYTES:
        load().advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def rows(offsets: Tensor, columns: Tensor) -> tuple[int, int, int]:
    count = offsets.shape[0] - 1
    return address(offsets, torch.int64, count + 1), address(columns, torch.int32, columns.shape[0]), count
