"""The collectives that ranks use, with every byte counted."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from halograph.trainer import _mesh  # type: ignore[attr-defined]
from halograph.trainer.device import HOST, Mark, make_current, mark
from halograph.trainer.distributed.connections import connect
from halograph.trainer.distributed.reduction import is_packed, reduction_rounds, sum_steps
from halograph.trainer.events import Events

DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's own
LONGEST_TIMEOUT = timedelta(days=20)  # the system counts it in milliseconds, in 32 bits


class PeerLost(RuntimeError):
    """A collective broke, which is nearly always the echo of another rank's failure."""


class Transport:
    """A process group, by default the whole, or one rank where there is none. All make the same calls in order.

    Making one is a collective. Tensors on the host take connections of our own, so that counts and metrics never wait
    for a GPU. Under NCCL, all ranks of a call must therefore pass tensors on their devices, or none.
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
        self._group = group
        self._side: Transport | None = None
        self.bytes_to = np.zeros(self.size, np.int64)  # payload of exchanges, by receiving rank
        self.bytes_reduced = 0  # payload of sums, as sent; of a ring, each rank's even share
        # In a cluster that mixes GPUs and CPUs, all tensors cross through host memory.
        self.wire = device if grouped and dist.get_backend(group) == "nccl" else HOST
        self._queued: deque[tuple[Mark, Mark]] = deque()  # around each collective that the device may not have finished
        self._exchanged_at = time.perf_counter()  # when the last exchange on the host began
        if self.wire != HOST:
            events.device_is_waiting = self._device_is_waiting
        seconds = min(timeout or DEFAULT_TIMEOUT, LONGEST_TIMEOUT).total_seconds()
        # Messages keep their order within a mesh, so what may happen in any order takes a mesh each.
        self._mesh, self._sum_mesh, self._side_mesh = self._connect(3, seconds)

    def side_channel(self) -> "Transport":
        """The same ranks again, for a second thread, without `start_sum`.

        It always goes through host memory: two NCCL communicators in use at once can deadlock.
        """
        if self._side is None:
            side = self._side = copy.copy(self)
            side.device = side.wire = HOST
            side.events, side.bytes_to, side.bytes_reduced = Events(), np.zeros_like(self.bytes_to), 0
            side._mesh, side._sum_mesh, side._side_mesh = self._side_mesh, None, None
        return self._side

    def exchange(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send `send[r]` consecutive rows to each rank r; return the `receive[r]` rows from each, in rank order."""
        if self.size == 1:
            return rows
        sent, received = self._buffers(rows, send, receive)
        with self._collective(sent.device):
            if sent.is_cpu:
                self._mesh.wait(self._swap(sent, received, send, receive))
            else:
                dist.all_to_all_single(received, sent, list(receive), list(send), group=self._group)
        return received.to(rows.device)

    def start_exchange(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Callable[[], Tensor]:
        """Begin an `exchange` that involves only the ranks with rows to send or receive; return what waits for it."""
        sent, received = self._buffers(rows, send, receive)
        if sent.is_cpu:
            ticket = self._swap(sent, received, send, receive)
            self._mesh.carry_on()
        else:
            wait = self._post(dict(enumerate(sent.split(list(send)))), dict(enumerate(received.split(list(receive)))))

        def finish() -> Tensor:
            with self._collective(sent.device):
                self._mesh.wait(ticket) if sent.is_cpu else wait()
            return received.to(rows.device)

        return finish

    def timed_swap(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> dict[int, float]:
        """Send a host tensor to each rank and fill one from each; return the seconds until each full one had arrived.

        They count from the exchange before, which asked for the tensors, as these may well arrive before this call.
        """
        self.bytes_to += [tensor.nbytes for tensor in sent]
        leaving, arriving = [_bytes(tensor.contiguous()) for tensor in sent], [_bytes(tensor) for tensor in received]
        earlier = time.perf_counter() - self._exchanged_at
        with self._collective():
            _, seconds = self._mesh.wait(self._mesh.swap(leaving, arriving))
        return {rank: earlier + seconds[rank] for rank, place in enumerate(arriving) if len(place)}

    def exchange_counts(self, send: Sequence[int]) -> list[int]:
        """Tell each rank how many rows it is about to get, and learn the same from each."""
        ones = [1] * self.size
        return self.exchange(torch.tensor(send, dtype=torch.int64), ones, ones).tolist()

    def gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, in rank order, on every rank. The ranks may hold unequal numbers."""
        send = [len(rows)] * self.size
        return self.exchange(torch.cat([rows] * self.size), send, self.exchange_counts(send))

    def sum(
        self, values: Tensor, groups: tuple[int, ...] | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Overwrite a vector with its sum over ranks, and return it. With each rank's group, inside the groups first.

        `meanwhile` is called once, before any waiting.
        """
        if self.size > 1 and (values.is_cpu or self.wire == HOST):
            finish = self._start_host_sum(self._mesh, values, groups)
            meanwhile()
            return finish()
        meanwhile()
        if self.size == 1:
            return values
        total = values.contiguous()
        if groups is None:
            self.bytes_reduced += self._ring_bytes(total)
            with self._collective(total.device):
                dist.all_reduce(total, group=self._group)
        for pieces, adds in reduction_rounds(groups, len(total)) if groups else ():
            sent = {p.receiver: total[p.start : p.stop] for p in pieces if p.sender == self.rank}
            places = {p.sender: total[p.start : p.stop] for p in pieces if p.receiver == self.rank}
            received = {peer: torch.empty_like(place) for peer, place in places.items()} if adds else places
            self.bytes_reduced += sum(piece.nbytes for piece in sent.values())
            wait = self._post(sent, received)
            with self._collective(total.device):
                wait()
            for peer, piece in received.items() if adds else ():
                places[peer] += piece
        return values if total is values else values.copy_(total)

    def start_sum(self, values: Tensor, groups: tuple[int, ...] | None) -> Callable[[], Tensor]:
        """Begin a `sum` through host memory; return what waits for it. Each rank may do so between any other calls."""
        finish = self._start_host_sum(self._sum_mesh, values, groups)
        self._sum_mesh.carry_on()
        return finish

    def max(self, value: int) -> int:
        return max(self.exchange_counts([value] * self.size))

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        if self.size == 1:
            return
        shared = self._on_wire(tensor.detach())
        with self._collective(shared.device):
            if shared.is_cpu:
                whole = _bytes(shared)
                sent = [whole if self.rank == 0 and rank != 0 else whole[:0] for rank in range(self.size)]
                received = [whole if rank == 0 and self.rank != 0 else whole[:0] for rank in range(self.size)]
                self._mesh.wait(self._mesh.swap(sent, received))
            else:
                dist.broadcast(shared, group=self._group, group_src=0)
        tensor.detach().copy_(shared)

    def barrier(self) -> None:
        self.max(0)

    def _connect(self, lanes: int, timeout: float) -> list["_mesh.Mesh"]:
        def share(mine: bytes) -> list[bytes]:
            table = torch.zeros((self.size, len(mine)), dtype=torch.int32)
            table[self.rank] = torch.tensor(list(mine))
            table = table.to(self.wire)
            with _blaming_peers():  # NCCL connects in its first call, which must be one of all ranks
                dist.all_reduce(table, group=self._group)
                return [bytes(row) for row in table.cpu().tolist()]

        if self.size == 1:
            return [_mesh.Mesh([-1], timeout) for _ in range(lanes)]
        try:
            with self.events.waiting():
                return [_mesh.Mesh(lane, timeout) for lane in connect(self.rank, self.size, lanes, share, timeout)]
        except OSError as error:
            raise PeerLost(f"could not connect to the other ranks: {error}") from error

    def _on_wire(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.is_cpu else tensor.to(self.wire)).contiguous()

    def _buffers(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> tuple[Tensor, Tensor]:
        """What an exchange sends and fills. Its bytes are counted here."""
        if sum(send) != len(rows):
            raise ValueError(f"{len(rows)} rows cannot be sent as {list(send)}")
        sizes = np.multiply(send, rows.element_size() * rows.shape[1:].numel())
        sizes[self.rank] = 0
        self.bytes_to += sizes
        sent = self._on_wire(rows)
        return sent, sent.new_empty((sum(receive), *rows.shape[1:]))

    def _swap(self, sent: Tensor, received: Tensor, send: Sequence[int], receive: Sequence[int]) -> int:
        self._exchanged_at = time.perf_counter()
        return self._mesh.swap(_by_rank(sent, send), _by_rank(received, receive))

    def _start_host_sum(
        self, mesh: "_mesh.Mesh", values: Tensor, groups: tuple[int, ...] | None
    ) -> Callable[[], Tensor]:
        total = values.to(HOST).contiguous()
        steps = sum_steps(groups, self.size, self.rank, total.numel())
        far = [group != groups[self.rank] for group in groups] if groups else [False] * self.size
        ticket = mesh.sum(total.detach().numpy().reshape(-1), steps, is_packed(groups), far)

        def finish() -> Tensor:
            with self._collective():
                sent, _ = mesh.wait(ticket)
            self.bytes_reduced += sent if groups else self._ring_bytes(total)
            return values if total is values else values.copy_(total)

        return finish

    def _ring_bytes(self, values: Tensor) -> int:
        return 2 * (self.size - 1) * values.nbytes // self.size

    def _device_is_waiting(self) -> bool:
        """Whether the device has reached a collective, and not got through it. The heartbeat's thread asks."""
        make_current(self.device)
        return any(start.query() and not end.query() for start, end in self._queued.copy())

    def _post(self, sent: dict[int, Tensor], received: dict[int, Tensor]) -> Callable[[], None]:
        """Messages between devices; returns what waits for them."""
        operations = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=peer)
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        with self._collective():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for request in requests:
                request.wait()

        return wait

    @contextmanager
    def _collective(self, device: torch.device = HOST) -> Iterator[None]:
        start = mark(device)
        with _blaming_peers(), self.events.waiting():
            yield
        if device != HOST:
            while self._queued and self._queued[0][1].query():
                self._queued.popleft()
            self._queued.append((start, mark(device)))


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerLost(str(error)) from error


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """The memory of a host tensor."""
    if not tensor.is_contiguous():
        raise ValueError("only a contiguous tensor can be filled from another rank")
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _by_rank(rows: Tensor, counts: Sequence[int]) -> list[NDArray[np.uint8]]:
    whole, row_bytes = _bytes(rows), rows.element_size() * rows.shape[1:].numel()
    return [whole[start * row_bytes : stop * row_bytes] for start, stop in pairwise([0, *accumulate(map(int, counts))])]
