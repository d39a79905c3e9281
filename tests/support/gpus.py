"""Ranks on GPUs where there are any, and otherwise on stand-ins, with the same counts from both."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch

from support.ranks import on_ranks

CARDS = torch.cuda.device_count()
COUNTED = ("syncs", "waits", "uploads", "blocking_uploads")  # see `stand_in.card`


def on_gpus(size, function, *arguments, collectives="nccl", cpu_ranks=(), interpret=False):
    """As `on_ranks`. With `interpret`, Triton's interpreter runs a stand-in's kernels."""

    def set_up(rank):
        if rank in cpu_ranks:
            return torch.device("cpu"), collectives
        return (_real_gpu(rank, size) if CARDS else _stand_in(collectives, interpret)), collectives

    return on_ranks(size, function, *arguments, set_up=set_up, timeout=400)


def _real_gpu(rank, size):
    from halograph.kernels.gpu.guard import KernelFallbackWarning

    warnings.simplefilter("error", KernelFallbackWarning)
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    if size > CARDS:  # NCCL refuses two ranks on one card, unless it takes them for two machines and uses sockets
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
    torch.cuda.set_device(rank % CARDS)
    return torch.device("cuda", rank % CARDS)


def _stand_in(collectives, interpret):
    from support.stand_in import card, kernels, nccl, operators

    card.install()
    operators.install()
    kernels.install(interpret)
    if collectives == "nccl":
        nccl.install()
    return card.DEVICE


def counting():
    """A context, in a rank, that gives a `Counter` of `COUNTED` and of launches. It is filled when the context ends."""
    return _counting_on_cuda() if CARDS else _counting_on_stand_in()


@contextmanager
def _counting_on_stand_in():
    from support.stand_in import card

    before, found = card.counts.copy(), Counter()
    yield found
    found.update(card.counts - before)


@contextmanager
def _counting_on_cuda():
    """torch warns of each sync but an event's, and its profiler names each copy's kind of memory."""
    found, synchronize = Counter(), torch.cuda.Event.synchronize

    def wait(event):
        found["waits"] += 1
        synchronize(event)

    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        warnings.catch_warnings(record=True) as caught,
        patch.object(torch.cuda.Event, "synchronize", wait),
    ):
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        yield found
        torch.cuda.set_sync_debug_mode("default")
    found["syncs"] = sum("called a synchronizing" in str(warning.message) for warning in caught)
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]

    def count(start):
        return sum(name.startswith(start) for name in names)

    found.update(uploads=count("Memcpy HtoD"), blocking_uploads=count("Memcpy HtoD (Pageable"))
    found["launches"] = len(names) - count("Mem")
