"""The collectives that ranks use, with every byte counted."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from halograph.trainer.device import HOST, Mark, make_current, mark
from halograph.trainer.distributed.reduction import reduction_rounds
from halograph.trainer.events import Events


class PeerLost(RuntimeError):
    """A collective broke, which is nearly always the echo of another rank's failure."""


class Transport:
    """A process group, by default the whole, or one rank where there is none. All make the same calls in order.

    Under NCCL, tensors on the host take a gloo group beside it, so that counts and metrics never wait for a GPU. So in
    any one call, either all ranks pass tensors on their devices, or none does. Making one for NCCL is a collective.
    """

    def __init__(
        self,
        device: torch.device,
        events: Events,
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        grouped = dist.is_initialized()
        self.rank = dist.get_rank(group) if grouped else 0
        self.size = dist.get_world_size(group) if grouped else 1
        self.device = device
        self.events = events
        self._group, self._timeout = group, timeout
        self._side: Transport | None = None
        self.bytes_to = np.zeros(self.size, np.int64)  # payload of exchanges, by receiving rank
        self.bytes_reduced = 0  # payload of sums; for the library's all-reduce, what a ring would send
        # gloo also serves clusters that mix GPUs and CPUs, where tensors cross through host memory.
        self.wire = device if grouped and dist.get_backend(group) == "nccl" else HOST
        self._host_group = group
        self._queued: deque[tuple[Mark, Mark]] = deque()  # around each collective that the device may not have finished
        if self.wire != HOST:
            self._host_group = self._gloo_group()
            events.device_is_waiting = self._device_is_waiting
            with self._collective(self.wire):  # NCCL connects in its first call, which must be one of all ranks
                dist.all_reduce(torch.zeros(1, device=device), group=group)

    def side_channel(self) -> "Transport":
        """The same ranks again, for a second thread. The first call is a collective of all processes.

        It is always gloo, through host memory: two NCCL communicators in use at once can deadlock.
        """
        if self._side is None:
            self._side = Transport(HOST, Events(), self._gloo_group() if self.size > 1 else self._host_group)
        return self._side

    def exchange(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send `send[r]` consecutive rows to each rank r; return the `receive[r]` rows from each, in rank order."""
        if self.size == 1:
            return rows
        row_bytes = rows.element_size() * rows.shape[1:].numel()
        self.bytes_to += np.where(np.arange(self.size) == self.rank, 0, send) * row_bytes
        sent = self._on_wire(rows)
        received = sent.new_empty((sum(receive), *rows.shape[1:]))
        with self._collective(sent.device):
            dist.all_to_all_single(received, sent, list(receive), list(send), group=self._group_for(sent.device))
        return received.to(rows.device)

    def start_exchange(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Callable[[], Tensor]:
        """Begin an `exchange` that involves only the ranks with rows to send or receive; return what waits for it."""
        self.bytes_to += np.array(send) * (rows.element_size() * rows.shape[1:].numel())
        sent = self._on_wire(rows)
        received = sent.new_empty((sum(receive), *rows.shape[1:]))
        leaving, arriving = dict(enumerate(sent.split(list(send)))), dict(enumerate(received.split(list(receive))))
        wait = self._post(leaving, arriving, sent.device)

        def finish() -> Tensor:
            wait()
            return received.to(rows.device)

        return finish

    def timed_swap(self, sent: Sequence[Tensor], received: Sequence[Tensor], waiters: Executor) -> dict[int, float]:
        """Send a tensor to each rank and fill one from each; return the seconds until each full one had arrived."""
        self.bytes_to += [tensor.nbytes for tensor in sent]
        with self._collective():
            # Receives first, as in `_post`.
            arriving = {r: dist.irecv(t, group=self._group, group_src=r) for r, t in enumerate(received) if t.numel()}
            leaving = [dist.isend(t, group=self._group, group_dst=r) for r, t in enumerate(sent) if t.numel()]
            start = time.perf_counter()

            def seconds_until(request: Any) -> float:
                request.wait()
                return time.perf_counter() - start

            seconds = dict(zip(arriving, waiters.map(seconds_until, arriving.values()), strict=True))
            for request in leaving:
                seconds_until(request)
        return seconds

    def exchange_counts(self, send: Sequence[int]) -> list[int]:
        """Tell each rank how many rows it is about to get, and learn the same from each."""
        ones = [1] * self.size
        return self.exchange(torch.tensor(send, dtype=torch.int64), ones, ones).tolist()

    def gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, in rank order, on every rank. The ranks may hold unequal numbers."""
        send = [len(rows)] * self.size
        return self.exchange(torch.cat([rows] * self.size), send, self.exchange_counts(send))

    def sum(self, values: Tensor, groups: tuple[int, ...] | None = None) -> Tensor:
        """The sum over ranks of a vector, which may be overwritten. With each rank's group, inside the groups first."""
        if self.size == 1:
            return values
        total = self._on_wire(values)
        if groups is None:
            self.bytes_reduced += 2 * (self.size - 1) * total.nbytes // self.size
            with self._collective(total.device):
                dist.all_reduce(total, group=self._group_for(total.device))
        for pieces, adds in reduction_rounds(groups, len(total)) if groups else ():
            sent = {p.receiver: total[p.start : p.stop] for p in pieces if p.sender == self.rank}
            places = {p.sender: total[p.start : p.stop] for p in pieces if p.receiver == self.rank}
            received = {peer: torch.empty_like(place) for peer, place in places.items()} if adds else places
            self.bytes_reduced += sum(piece.nbytes for piece in sent.values())
            self._post(sent, received, total.device)()
            for peer, piece in received.items() if adds else ():
                places[peer] += piece
        return total.to(values.device)

    def max(self, value: int) -> int:
        return max(self.exchange_counts([value] * self.size))

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        if self.size > 1:
            shared = self._on_wire(tensor.detach())
            with self._collective(shared.device):
                dist.broadcast(shared, group=self._group_for(shared.device), group_src=0)
            tensor.detach().copy_(shared)

    def barrier(self) -> None:
        self.max(0)

    def _gloo_group(self) -> dist.ProcessGroup:
        ranks = None if self._group is None else dist.get_process_group_ranks(self._group)
        with self._collective():
            return dist.new_group(ranks, self._timeout, "gloo")

    def _on_wire(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.is_cpu else tensor.to(self.wire)).contiguous()

    def _group_for(self, device: torch.device) -> dist.ProcessGroup | None:
        return self._host_group if device == HOST else self._group

    def _device_is_waiting(self) -> bool:
        """Whether the device has reached a collective, and not got through it. The heartbeat's thread asks."""
        make_current(self.device)
        return any(start.query() and not end.query() for start, end in self._queued.copy())

    def _post(self, sent: dict[int, Tensor], received: dict[int, Tensor], device: torch.device) -> Callable[[], None]:
        # Receives go first. gloo sends only once the peer has said that it is ready, and that word would otherwise
        # queue behind our own rows, so that a slow link carried one direction at a time.
        operations = [
            dist.P2POp(operation, tensor, group=self._group_for(device), group_peer=peer)
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        with self._collective():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            with self._collective(device):
                for request in requests:
                    request.wait()

        return wait

    @contextmanager
    def _collective(self, device: torch.device = HOST) -> Iterator[None]:
        start = mark(device)
        try:
            with self.events.waiting():
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        if device != HOST:
            while self._queued and self._queued[0][1].query():
                self._queued.popleft()
            self._queued.append((start, mark(device)))
