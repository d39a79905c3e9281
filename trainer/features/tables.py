"""Room for a row of every owned node: on the device, in host memory, or in a mapped file."""

import math
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from halograph.kernels.cpu import native
from halograph.storage.settings.fields import size_text
from halograph.trainer.distributed.part import Part


def maps_rows(part: Part) -> bool:
    """Whether the plan has found no memory for this rank's rows."""
    return part.cache is not None and part.cache.maps(part.transport.rank)


def empty_table(part: Part, rows: int, width: int, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Unfilled, and where the plan has room for it: in a file, or else on `device` or the part's for tables."""
    if maps_rows(part) and rows * width:
        return mapped_table(part.assignment.scores.parent, (rows, width), dtype)
    device = device or part.table_device
    if device.type == "cpu":
        return native.empty(dtype, rows, width)  # on huge pages, which suit rows that are read at random
    return torch.empty((rows, width), dtype=dtype, device=device)


def mapped_table(folder: Path, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A host tensor in a file without a name, whose space is freed with the tensor or the process, however it ends."""
    size = math.prod(shape) * dtype.itemsize
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # Taken now, as a write to a mapped page that the disk has no room for would kill the process.
            os.posix_fallocate(file.fileno(), 0, size)
            pages = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise OSError(
            error.errno,
            f"this worker's rows do not fit its memory, and a scratch file of {size_text(size)} for them cannot be "
            f"made in {folder} ({error.strerror}). Make room there, move the workspace, or add workers or memory",
        ) from error
    pages.madvise(mmap.MADV_RANDOM)  # steps read single rows, so reading ahead would only push out those in use
    return torch.frombuffer(pages, dtype=dtype).view(shape)
