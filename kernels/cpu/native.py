"""The compiled module, and the one place where tensors become the addresses that it takes."""

import contextlib
import functools
import importlib
import math
import os
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.cpu import buffers
from halograph.kernels.tensors import is_plain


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
    if not is_plain(tensor):
        raise TypeError(f"a CPU kernel cannot read this {type(tensor).__name__}: its values are not simply in memory")
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(
            f"a CPU kernel needs a contiguous {dtype} tensor of shape {list(shape)}, "
            f"but got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """An uninitialised tensor. A large one is on reused memory or, if the system gives them, on huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if buffers.SMALLEST_BYTES <= size <= buffers.LARGEST_BYTES:
        with contextlib.suppress(OSError):  # out of memory, which torch goes on to report in its usual way
            return buffers.empty(dtype, shape, size)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if size > buffers.LARGEST_BYTES:
        load().advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def rows(offsets: Tensor, columns: Tensor) -> tuple[int, int, int]:
    count = offsets.shape[0] - 1
    return address(offsets, torch.int64, count + 1), address(columns, torch.int32, columns.shape[0]), count
