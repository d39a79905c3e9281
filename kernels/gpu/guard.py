"""Runs a kernel only after it has matched the reference on this device, and otherwise the next one, with a warning."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from halograph.kernels import reference
from halograph.kernels.backend import Attention
from halograph.kernels.csr import Csr, Matrix
from halograph.kernels.gpu import samples
from halograph.kernels.hashing import Mask

# A function with the name and arguments of a primitive, and the settings that follow those arguments.
Path = tuple[Callable[..., Any], tuple[Hashable, ...]]

# Of the largest expected value. That of float32 is below the error of a product left in tf32.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 3e-2}

_verdicts: dict[Hashable, bool] = {}


class KernelFallbackWarning(RuntimeWarning):
    """A GPU kernel failed or gave a wrong answer, and a slower one runs in its place."""


class Mismatch(ArithmeticError):
    pass


def compare(got: Any, expected: Any, dtype: torch.dtype) -> None:
    """Raises Mismatch unless the results, a tensor or a tuple, agree as closely as features of `dtype` allow."""
    if isinstance(expected, Tensor):
        got, expected = (got,), (expected,)
    for name, ours, theirs in zip(getattr(expected, "_fields", range(len(expected))), got, expected, strict=True):
        if ours is None and theirs is None:
            continue
        if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Mismatch(f"result {name} has another shape or dtype than the reference's")
        error = float((ours.double() - theirs.double()).abs().max())
        allowed = TOLERANCES[dtype] * max(1.0, float(theirs.abs().max())) if theirs.is_floating_point() else 0
        if not error <= allowed:
            raise Mismatch(f"result {name} is {error:.3g} off the reference's, and {allowed:.3g} is allowed")


def _variant(value: Any) -> Hashable:
    """As much of an argument as decides what code is compiled."""
    if value is None:
        return None
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, Matrix):
        return value.values is None, value.row_scale is None, value.column_scale is None, value.diagonal is None
    if isinstance(value, Attention):
        return value.score, _variant(value.value), value.edge is None, value.mask is None, value.edge_words is None
    return None if isinstance(value, (Csr, Mask)) else value


def _self_check(primitive: str, path: Path, arguments: tuple[Any, ...], features: Tensor) -> None:
    function, settings = path
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        sample = getattr(samples, primitive)(*arguments)
        got = function(*sample, *settings)  # first, or its fresh buffers might hold the reference's freed answer
        compare(got, getattr(reference, primitive)(*sample), features.dtype)


def _warn(path: Path, features: Tensor, error: Exception) -> None:
    name = f"{path[0].__module__}.{path[0].__name__}"
    device = f"{features.device} ({torch.cuda.get_device_name(features.device)})" if features.is_cuda else "cpu"
    cause = error
    while isinstance(cause.__cause__, Exception):  # Triton wraps an error once for each function that it passes
        cause = cause.__cause__
    warnings.warn(
        f"The GPU kernel {name} FAILED on {device} for {features.dtype} rows of shape {list(features.shape[1:])}, and "
        "is switched off for them. Results stay right, but the fallback is slower and may need far more memory. "
        f"Run `make gpu-check` for details. {type(cause).__name__}: {str(cause).strip()[-500:]}",
        KernelFallbackWarning,
        stacklevel=2,
    )


def run(primitive: str, paths: Iterable[Path], features: Tensor, *arguments: Any) -> Any:
    """The result of the first path that works, or else the reference's. `features` gives the device and dtype."""
    variant = (features.device, *map(_variant, arguments))
    # Triton launches on the current device's current stream, wherever the tensors are.
    elsewhere = features.is_cuda and features.get_device() != torch.cuda.current_device()
    with torch.cuda.device(features.device) if elsewhere else nullcontext():
        for path in paths:
            verdict = _verdicts.get((path, variant))
            if verdict is False:
                continue
            try:
                if verdict is None:
                    _self_check(primitive, path, arguments, features)
                    _verdicts[path, variant] = True
                return path[0](*arguments, *path[1])
            except torch.OutOfMemoryError:
                raise  # no fault of the kernel's, and the reference needs more
            except Exception as error:
                _warn(path, features, error)  # first, so that a warning made an error is raised by every call
                _verdicts[path, variant] = False
        return getattr(reference, primitive)(*arguments)
