"""torch's operators on the stand-in. Each runs on the CPU, on views of the same memory, once its devices are checked.

The tensors are plain ones of torch's `PrivateUse1` kind, so parameters, autograd and `type(x) is Tensor` treat them as
they do CUDA's. `.numpy()` and our C++ refuse them of their own accord.
"""

from functools import partial

import torch
from torch import Tensor

from support.stand_in import card

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host needs a value from the device: the result itself, or its size.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim"}
_SYNCING |= {"unique_consecutive", "unique_dim_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}  # these upload an index that is on the host, and sync on a mask
_TAKING_NUMBERS = {"remainder", "bitwise_xor", "bitwise_and", "bitwise_or"}
_ALLOCATING = {"empty", "empty_strided", "resize_"}
_libraries = []  # a registration lasts as long as its library


def on_host(tensor):
    """A CPU tensor on the same memory."""
    place = tensor.untyped_storage().allocation.host, tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


def on_device(host, tensor=None):
    """A tensor on the stand-in that takes over the memory of `host`; `tensor` itself, if that is given."""
    allocation = card.Allocation(host.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(allocation.host.data_ptr(), card.DEVICE, allocation.nbytes)
    storage.allocation = allocation
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = storage, host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, *place)


def used(tensor, writes=False):
    """`on_host`, for work on the current stream."""
    tensor.untyped_storage().allocation.use(writes)
    return on_host(tensor)


def launch():
    card.counts["launches"] += 1
    card.current_stream().enqueue()


def _mapped(function, value):
    return [_mapped(function, each) for each in value] if isinstance(value, list | tuple) else function(value)


def _run(operator, name, written, *arguments, **options):
    originals = {}

    def unwrap(writes, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if name in _INDEXING and value.dtype == torch.bool and not writes:
            card.synchronize()
        if not value.is_cpu:
            host = used(value, writes)
            originals[id(host)] = value, host
            return host
        if name in _INDEXING and value is not arguments[0] and not value.is_floating_point():
            _count_upload(value, non_blocking=False)
        elif value.dim() or writes:  # a scalar on the host travels as an argument of the kernel
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {card.DEVICE} and cpu")
        return value

    def wrap(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            return on_device(value)
        tensor = originals[id(value)][0]
        return tensor if tensor.shape == value.shape else on_device(value, tensor)  # an `out` that was resized

    if name not in _ALLOCATING:
        launch()
    host_arguments = [_mapped(partial(unwrap, place in written), value) for place, value in enumerate(arguments)]
    host_options = {key: _mapped(partial(unwrap, key in written), value) for key, value in options.items()}
    # A number that torch wrapped as a tensor arrives as a number again, which another overload takes.
    result = (operator.overloadpacket if name in _TAKING_NUMBERS else operator)(*host_arguments, **host_options)
    if name in _SYNCING or (name == "repeat_interleave" and options.get("output_size") is None):
        card.synchronize()
    return tuple(map(wrap, result)) if isinstance(result, tuple) else _mapped(wrap, result)


def _count_upload(source, non_blocking):
    card.counts.update(uploads=1, upload_bytes=source.nbytes)
    card.counts["blocking_uploads"] += not (non_blocking and card.is_pinned(source))
    if not non_blocking:
        card.synchronize()


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    if not target.is_cpu:
        launch()
        used(target, writes=True).copy_(source if source.is_cpu else used(source))
        if source.is_cpu:
            _count_upload(source, non_blocking)
        return target
    card.counts.update(downloads=1, download_bytes=source.nbytes)
    values = used(source).clone()
    if non_blocking and card.is_pinned(target):  # until the host has waited, the target holds nonsense
        target.fill_(float("nan") if target.is_floating_point() else 77)
        card.download_later(lambda: target.copy_(values))
        return target
    card.synchronize()
    return target.copy_(values)


def _autocast(operator, narrows, *arguments, **options):
    dtype = torch.get_autocast_dtype(card.NAME) if narrows else torch.float32

    def cast(value):
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if eligible else value

    with torch.autocast(card.NAME, enabled=False):
        return operator(*map(cast, arguments), **options)


def install():
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallback])
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # All other operators are made of those that have a CPU kernel.
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or not has_kernel(full_name, "CPU"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(aten, name), overload or "default")
        if operator.is_view or name == "set_":  # these touch no memory
            library.impl(operator, partial(operator.redispatch, _CPU), "PrivateUse1")
        elif not has_kernel(full_name, "CompositeImplicitAutograd"):
            schema = enumerate(operator._schema.arguments)
            written = {key for place, each in schema if each.is_write for key in (place, each.name)}
            library.impl(operator, partial(_run, operator, name, written), "PrivateUse1")
    library.impl("copy_", _copy, "PrivateUse1")

    # Of CUDA's rules for autocast, those that the built-in models meet.
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator, narrows in ((aten.linear, True), (aten.matmul, True), (aten.layer_norm, False)):
        library.impl(operator.default, partial(_autocast, operator.default, narrows), "AutocastPrivateUse1")
