"""The stand-in's memory, streams and events. This module is its `torch.cuda`.

Work is done at once, but the host may not know that until it has waited: each stream numbers its work, and each
stream, each event and the host keep the last number that they have seen of every stream.
"""

import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from halograph.kernels import backend

NAME = "standin"
DEVICE = None  # once installed
GRANULE = 512  # torch's CUDA allocator rounds up to this

# syncs: the host waits for all queued work, as in `.item()`. waits: it waits for one event. blocking_uploads: copies
# from pageable memory, or without `non_blocking`. Also uploads, downloads, their bytes, and launches.
counts = Counter()
capacity = 16 << 30
_bytes = Counter()
_seen_by_host = Counter()
_downloads = []  # (stream, number, the function that delivers it)
_thread = threading.local()


class Stream:
    def __init__(self, device=None):
        self.seen = Counter()

    def enqueue(self):
        self.seen[self] += 1
        return self.seen[self]

    def wait_event(self, event):
        self.seen |= event.seen

    def wait_stream(self, other):
        self.seen |= other.seen

    def synchronize(self):
        counts["syncs"] += 1
        catch_up(self.seen)


class Event:
    def __init__(self, enable_timing=False):
        self.seen, self._timed = Counter(), enable_timing

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.enqueue()
        self.seen, self._moment = stream.seen.copy(), time.perf_counter()

    def query(self):
        return self.seen <= _seen_by_host

    def synchronize(self):
        counts["waits"] += 1
        catch_up(self.seen)

    def elapsed_time(self, end):
        if not (self._timed and end._timed and self.query() and end.query()):
            raise RuntimeError("Both events must be timed and completed before calculating elapsed time.")
        return (end._moment - self._moment) * 1000


_DEFAULT_STREAM = Stream()


def catch_up(seen):
    """The host learns that this work is done, and gets what it downloaded."""
    global _seen_by_host
    _seen_by_host |= seen
    while _downloads and _downloads[0][1] <= _seen_by_host[_downloads[0][0]]:
        _downloads.pop(0)[2]()


def download_later(deliver):
    _downloads.append((current_stream(), current_stream().enqueue(), deliver))


class Allocation:
    """The host memory behind one storage on the device."""

    def __init__(self, host):
        self.host, self.nbytes, self._counted = host, host.nbytes(), 0
        size = -(-self.nbytes // GRANULE) * GRANULE
        if _bytes["allocated"] + size > capacity:
            raise torch.OutOfMemoryError(f"Tried to allocate {size} bytes beside {_bytes['allocated']} of {capacity}")
        self._counted = size
        _bytes["allocated"] += size
        _bytes["peak"] = max(_bytes["peak"], _bytes["allocated"])
        self.streams = {current_stream()}
        self.written = current_stream(), current_stream().seen[current_stream()]

    def __del__(self):
        _bytes["allocated"] -= self._counted

    def use(self, writes):
        stream, (writer, number) = current_stream(), self.written
        if number > max(stream.seen[writer], _seen_by_host[writer]):
            raise RuntimeError("A race: this stream has not waited for the one that writes the tensor")
        if stream not in self.streams:
            raise RuntimeError("A race: without record_stream, the tensor's memory may be reused under this stream")
        if writes:
            self.written = stream, stream.seen[stream]


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def install():
    global DEVICE
    _setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
    DEVICE = torch.device(NAME, 0)
    backend.GPU_TYPES.add(NAME)
    plain_empty = torch.empty

    def empty(*shape, pin_memory=False, **options):
        tensor = plain_empty(*shape, **options)
        if pin_memory:
            tensor.untyped_storage().pinned = True
        return tensor

    torch.empty = empty
    torch.Tensor.record_stream = lambda self, stream: self.untyped_storage().allocation.streams.add(stream)


# The rest has the names and meanings of `torch.cuda`.


def current_stream(device=None):
    return getattr(_thread, "stream", _DEFAULT_STREAM)


@contextmanager
def stream(chosen):
    outer, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = outer


def synchronize(device=None):
    current_stream().synchronize()


def memory_allocated(device=None):
    return _bytes["allocated"]


memory_reserved = memory_allocated


def max_memory_allocated(device=None):
    return _bytes["peak"]


def reset_peak_memory_stats(device=None):
    _bytes["peak"] = _bytes["allocated"]


def mem_get_info(device=None):
    return capacity - _bytes["allocated"], capacity


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_available():
    return True


is_initialized = is_available


def current_device():
    return 0


def set_device(device):
    """Each rank has just the one."""


def device_count():
    return 1


def manual_seed_all(seed):
    """It draws from the CPU's generator."""


def _is_in_bad_fork():
    return False
