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
from halograph.kernels.csr import Csr
from halograph.kernels.hashing import Mask
from halograph.kernels.tensors import is_plain


@functools.cache
def load() -> Any:
    """The module, imported on first use: after torch, so that both share one OpenMP runtime, and never for a GPU."""
    return importlib.import_module("halograph.kernels.cpu._native")


@functools.cache
def _instruction_set(asked: str) -> Any:
    known, widest = load().InstructionSet.__members__, load().widest_instruction_set()
    if asked and asked not in known:
        raise ValueError(f"HALOGRAPH_CPU is {asked!r}: unset it, or choose one of {', '.join(known)}")
    return min(known.get(asked, widest), widest, key=lambda each: each.value)


def instruction_set() -> str:
    """The kernels in use: the widest that the CPU has, or the narrower ones that HALOGRAPH_CPU names."""
    return _instruction_set(os.environ.get("HALOGRAPH_CPU", "")).name


@functools.cache
def _dtype_code(dtype: torch.dtype) -> Any:
    return load().Dtype[str(dtype).removeprefix("torch.")]


def run(dtype: torch.dtype) -> tuple[Any, Any, int]:
    """Every kernel's first argument."""
    return _instruction_set(os.environ.get("HALOGRAPH_CPU", "")), _dtype_code(dtype), torch.get_num_threads()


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


def schedule(csr: Csr) -> Any:
    return csr.cache.get("cpu_schedule", lambda: load().Schedule(rows(csr.offsets, csr.columns), csr.num_columns))


def resized(x: Tensor, width: int) -> Tensor:
    """x with its last dimension cut, or padded with zeros."""
    if x.shape[-1] == width:
        return x
    if x.shape[-1] > width:
        return x[..., :width].clone(memory_format=torch.contiguous_format)
    return torch.nn.functional.pad(x, (0, width - x.shape[-1]))


class MaskWords:
    """A dropout mask, or none, as the kernels take it. It must be kept until they have run."""

    def __init__(self, mask: Mask | None) -> None:
        self._mask = mask
        if mask is not None:
            keys, count = mask.keys.contiguous(), len(mask.keys)
            self._words = empty(torch.int32, count), empty(torch.int32, count)
            load().mask_words(address(keys, torch.int64, count), count, mask.seed, *map(Tensor.data_ptr, self._words))

    def arguments(self, first_size: int, second_size: int) -> tuple[int, int, int, float]:
        if self._mask is None:
            return 0, 0, 0, 1.0
        if len(self._mask.keys) < max(first_size, second_size):
            raise ValueError(f"a mask for {max(first_size, second_size)} rows has only {len(self._mask.keys)} keys")
        return self._words[0].data_ptr(), self._words[1].data_ptr(), self._mask.threshold, self._mask.scale
