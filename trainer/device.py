"""What differs between a CPU and a GPU: copies to and from it, its clock and its memory.

A GPU works through a queue, and stays busy only while the host is ahead of it. So nothing here makes the host wait
unless it says so. On a CPU, each function does the plain thing.
"""

import resource
import time
from typing import Any, Protocol

import torch
from torch import Tensor

from halograph.kernels.backend import is_gpu
from halograph.kernels.cpu import native

HOST = torch.device("cpu")
# torch rounds pinned memory up to a power of two and never returns it. A step uploads nothing this large by `upload`.
LARGEST_STAGED_BYTES = 64 << 20
# What a plan leaves of a GPU's free memory: a share for the allocator's gaps, and room for what libraries take later.
HEADROOM_SHARE, HEADROOM_BYTES = 0.1, 512 << 20


def runtime(device: torch.device) -> Any:
    """`torch.cuda`, for a GPU."""
    return torch.get_device_module(device.type)


def make_current(device: torch.device) -> None:
    """For the calling thread. A thread that has not done so would take memory on the first GPU, which is another's."""
    if is_gpu(device):
        runtime(device).set_device(device)


def staging(device: torch.device, shape: tuple[int, ...] | int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Unfilled host memory that `device` can copy from and to by itself."""
    if is_gpu(device):
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    return native.empty(dtype, shape) if isinstance(shape, int) else native.empty(dtype, *shape)


def unfilled_rows(like: Tensor, count: int) -> Tensor:
    """On the host they take memory that an earlier step used, as fresh pages cost more than filling them does."""
    shape = (count, *like.shape[1:])
    return native.empty(like.dtype, *shape) if like.is_cpu else like.new_empty(shape)


def gathered(rows: Tensor, places: Tensor) -> Tensor:
    """`rows[places]`, in `unfilled_rows`. It has no gradient."""
    return torch.index_select(rows, 0, places, out=unfilled_rows(rows, len(places)))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, in turn with the work that is queued there. The host waits only for a large one."""
    if not is_gpu(device) or tensor.nbytes > LARGEST_STAGED_BYTES:
        return tensor.to(device)
    return staging(device, tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)


class CopyStream:
    """Uploads while the device is still computing what was queued before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = runtime(device).Stream(device) if is_gpu(device) else None

    def upload(self, staged: Tensor) -> Tensor:
        """`staged` is from `staging`. Work that is queued from now on waits for the copy."""
        if self._stream is None:
            return staged
        gpu = runtime(self._device)
        computing = gpu.current_stream(self._device)
        with gpu.stream(self._stream):
            uploaded = staged.to(self._device, non_blocking=True)
        computing.wait_stream(self._stream)
        uploaded.record_stream(computing)  # or its memory could go to the next upload while it is still being read
        return uploaded


class Mark(Protocol):
    """A place in a device's queue: the methods of `torch.cuda.Event` that we use."""

    def query(self) -> bool:
        """Whether the device has come this far."""

    def synchronize(self) -> None:
        """Wait until it has."""

    def elapsed_time(self, end: Any) -> float:
        """Milliseconds, once it has passed both."""


class _HostMark:
    def __init__(self) -> None:
        self._moment = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostMark") -> float:
        return (end._moment - self._moment) * 1000


def mark(device: torch.device, timed: bool = False) -> Mark:
    """The end of the work that has been queued so far."""
    if not is_gpu(device):
        return _HostMark()
    event = runtime(device).Event(enable_timing=timed)
    event.record()
    return event


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = staging(tensor.device, tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        self._arrived = mark(tensor.device)

    def result(self) -> Tensor:
        """Waits for this copy, and not for what was queued after it."""
        if not self._arrived.query():
            self._arrived.synchronize()
        return self._copy


def now(device: torch.device) -> float:
    """The clock, after waiting until the device has finished what it was given."""
    if is_gpu(device):
        runtime(device).synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: tensors on a GPU, the whole process on a CPU."""
    if is_gpu(device):
        return runtime(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def free_memory(gpu: torch.device) -> int:
    """The bytes that this process could have in tensors: those that nobody has, and those that it has already."""
    return runtime(gpu).mem_get_info(gpu)[0] + runtime(gpu).memory_reserved(gpu)


def plannable_memory(gpu: torch.device) -> int:
    """Free memory less headroom. Rounded down to five bits, so that a little more or less changes no plan."""
    size = max(int(free_memory(gpu) * (1 - HEADROOM_SHARE)) - HEADROOM_BYTES, 1)
    spare_bits = max(size.bit_length() - 5, 0)
    return size >> spare_bits << spare_bits
