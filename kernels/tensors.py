"""Whether a tensor's numbers lie in memory where its address and strides say, which is all that a kernel goes by."""

import torch
from torch import Tensor

_ORDINARY = (Tensor, torch.nn.Parameter)


def _is_wrapped(x: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x)


def _fits_its_storage(x: Tensor) -> bool:
    """False once the storage has been shrunk or freed, as sharded training does between steps."""
    count = x.numel()
    if count == 0:
        return True
    if not x.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (x.storage_offset() + count) * x.element_size() <= x.untyped_storage().nbytes()


def is_plain(x: Tensor) -> bool:
    return (
        type(x) in _ORDINARY
        and x.layout == torch.strided
        and not (x.is_nested or x.is_neg() or x._is_zerotensor() or _is_wrapped(x))
        and _fits_its_storage(x)
    )


def is_pyg_index(x: object) -> bool:
    """An `EdgeIndex` or an `Index`, which wrap an ordinary tensor. Decided without importing PyG."""
    return type(x).__module__ in ("torch_geometric.edge_index", "torch_geometric.index")


def plain(name: str, x: Tensor) -> Tensor:
    """`x` as an ordinary dense tensor, with gradients flowing back to it, or an error that says why there is none."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'a nested one' if x.is_nested else x.layout}")
    if torch.compiler.is_compiling() or is_plain(x):  # a compiled program's tensors are checked as it runs
        return x
    if is_pyg_index(x):
        return plain(name, x.as_tensor())  # type: ignore[attr-defined]
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(x).__name__}, which has no memory of its own for a kernel to read: "
            "pass an ordinary torch.Tensor"
        )
    if type(x) not in _ORDINARY:
        with torch._C.DisableTorchFunctionSubclass():
            return plain(name, Tensor.as_subclass(x, Tensor))
    if _is_wrapped(x):
        raise TypeError(f"{name} comes from a torch.func transform, which Halograph's kernels do not support")
    if not x._is_zerotensor() and not _fits_its_storage(x):
        raise ValueError(f"{name} has shape {list(x.shape)}, but its storage has been freed or shrunk")
    return x.clone()  # writes out a negation or zeros that torch had only noted


def packed(x: Tensor) -> Tensor:
    """Plain and contiguous. Gradients need this too, as no layer has checked them."""
    return plain("a kernel's input", x).contiguous()
