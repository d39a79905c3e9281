"""Checks on what callers pass in. Each returns its tensor as a plain one, which is what the kernels may be given."""

import operator
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.backend import BACKENDS, STORAGE_DTYPES
from halograph.kernels.tensors import plain

MAX_NODES = 2**31 - 1  # columns are int32


def on_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but is used with data on {device}: move one with .to(device)")


def index_tensor(name: str, value: Tensor) -> Tensor:
    value = plain(name, value)
    if value.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must hold int64 or int32 indices, not {value.dtype}")
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device, which holds no indices")
    return value


def node_count(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not 0 <= count <= MAX_NODES:
        raise ValueError(f"{name} must be between 0 and {MAX_NODES}, not {count}")
    return count


def in_range(name: str, indices: Tensor, size: int, side: str) -> None:
    if indices.numel() == 0:
        return
    low, high = torch.aminmax(indices)
    if int(low) < 0 or int(high) >= size:
        edge = int(((indices < 0) | (indices >= size)).nonzero()[0])
        raise IndexError(
            f"{name} has the index {int(indices[edge])} at edge {edge}, but there are {size} {side} nodes: "
            f"indices must be at least 0 and less than {size}"
        )


def compressed_rows(offsets: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    offsets, sources = index_tensor("offsets", offsets), index_tensor("sources", sources)
    for name, value in (("offsets", offsets), ("sources", sources)):
        if value.dim() != 1:
            raise ValueError(f"{name} must have one dimension, not shape {list(value.shape)}")
    on_device("sources", sources, offsets.device)
    if len(offsets) == 0 or int(offsets[0]) != 0 or int(offsets[-1]) != len(sources):
        raise ValueError(f"offsets must start at 0 and end at the number of sources listed, {len(sources)}")
    node_count("the number of destinations", len(offsets) - 1)
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        raise ValueError(f"offsets must never fall, but do after position {int(falls.nonzero()[0])}")
    return offsets, sources


def storage_dtype(name: str, value: Tensor) -> None:
    if value.dtype not in STORAGE_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {value.dtype}: use {name}.float()")


def floating(name: str, value: Tensor, device: torch.device) -> Tensor:
    value = plain(name, value)
    storage_dtype(name, value)
    on_device(name, value, device)
    return value


def _one_for_each(name: str, value: Tensor, size: int, each: str) -> None:
    if value.dim() != 1 or value.shape[0] != size:
        raise ValueError(f"{name} must have shape [{size}], one value for each {each}, not {list(value.shape)}")


def vector(name: str, value: Tensor, size: int, each: str, device: torch.device) -> Tensor:
    value = floating(name, value, device)
    _one_for_each(name, value, size, each)
    return value


def features(name: str, value: Tensor, rows: int, each: str, device: torch.device) -> Tensor:
    value = floating(name, value, device)
    if value.dim() != 2 or value.shape[0] != rows:
        raise ValueError(f"{name} must have shape [{rows}, channels], one row for each {each}, not {list(value.shape)}")
    return value


def keys(value: Tensor, size: int, each: str, device: torch.device, name: str = "keys") -> Tensor:
    value = plain(name, value)
    if value.dtype != torch.int64:
        raise TypeError(f"{name} must be int64, not {value.dtype}; for unsigned keys pass {name}.view(torch.int64)")
    on_device(name, value, device)
    _one_for_each(name, value, size, each)
    return value


def type_numbers(name: str, value: Tensor, size: int, each: str, device: torch.device) -> Tensor:
    value = index_tensor(name, value)
    on_device(name, value, device)
    _one_for_each(name, value, size, each)
    if size and int(value.min()) < 0:
        raise ValueError(f"{name} holds the type {int(value.min())}, but types are numbered from 0")
    return value


def backend(name: str) -> str:
    if name not in (*BACKENDS, "gpu"):
        raise ValueError(f"unknown back end {name!r}: choose one of {', '.join(BACKENDS)}")
    return name


def probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a probability and must be between 0 and 1, not {value}")
    return float(value)


def stream(value: int) -> int:
    if not isinstance(value, int):
        value = operator.index(value)
    if not 0 <= value <= 2**63 - 1:
        raise ValueError(f"stream must be at least 0 and less than 2**63, not {value}")
    return value


def is_exporting() -> bool:
    """In torch 2.9, `torch.compiler.is_exporting` is also true under `torch.compile`. The flag behind it is right."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def unsupported_context() -> str | None:
    """What is recording or transforming this call in a way that cannot follow it into the kernels, if anything."""
    if is_exporting():
        return "torch.export"
    if torch.compiler.is_compiling():
        return None
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return None
