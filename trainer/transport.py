"""The collectives that ranks use, with every byte counted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from halograph.trainer.events import Events


class PeerLost(RuntimeError):
    """A collective broke, which is nearly always the echo of another rank's failure."""


class Transport:
    """The default process group, or a group of one where there is none. All ranks make the same calls in order."""

    def __init__(self, device: torch.device, events: Events) -> None:
        grouped = dist.is_initialized()
        self.rank = dist.get_rank() if grouped else 0
        self.size = dist.get_world_size() if grouped else 1
        self.device = device
        self.events = events
        self.bytes_to = np.zeros(self.size, np.int64)  # payload of exchanges, by receiving rank
        self.bytes_reduced = 0  # what a ring all-reduce sends from each rank
        # gloo also serves clusters that mix GPUs and CPUs, where tensors cross through host memory.
        self._wire = device if grouped and dist.get_backend() == "nccl" else torch.device("cpu")

    def exchange(self, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send `send[r]` consecutive rows to each rank r; return the `receive[r]` rows from each, in rank order."""
        if self.size == 1:
            return rows
        row_bytes = rows.element_size() * rows.shape[1:].numel()
        self.bytes_to += np.where(np.arange(self.size) == self.rank, 0, send) * row_bytes
        received = torch.empty((sum(receive), *rows.shape[1:]), dtype=rows.dtype, device=self._wire)
        with self._collective():
            dist.all_to_all_single(received, rows.to(self._wire).contiguous(), list(receive), list(send))
        return received.to(rows.device)

    def exchange_counts(self, send: Sequence[int]) -> list[int]:
        """Tell each rank how many rows it is about to get, and learn the same from each."""
        ones = [1] * self.size
        return self.exchange(torch.tensor(send, dtype=torch.int64), ones, ones).tolist()

    def gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, in rank order, on every rank. The ranks may hold unequal numbers."""
        send = [len(rows)] * self.size
        return self.exchange(torch.cat([rows] * self.size), send, self.exchange_counts(send))

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks. `values` may be overwritten."""
        if self.size == 1:
            return values
        total = values.to(self._wire)
        self.bytes_reduced += 2 * (self.size - 1) * total.nbytes // self.size
        with self._collective():
            dist.all_reduce(total)
        return total.to(values.device)

    def max(self, value: int) -> int:
        return max(self.exchange_counts([value] * self.size))

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        if self.size > 1:
            shared = tensor.detach().to(self._wire).contiguous()
            with self._collective():
                dist.broadcast(shared, src=0)
            tensor.detach().copy_(shared)

    def round_trip(self, peer: int, size: int) -> None:
        """Bounce `size` bytes between this rank and `peer`, who makes the same call."""
        message = torch.zeros(size, dtype=torch.uint8, device=self._wire)
        with self._collective():
            for sender in sorted((self.rank, peer)):
                if sender == self.rank:
                    dist.send(message, peer)
                else:
                    dist.recv(message, peer)
            if message.is_cuda:
                torch.cuda.synchronize(message.device)

    def barrier(self) -> None:
        self.max(0)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            with self.events.waiting():
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
