"""Reuses the memory of results that have been freed.

malloc hands large blocks back to the system, which clears them again page by page on the next step, and that takes as
long as a sparse product does. So a few freed blocks are kept. They never add up to more than `KEPT_BYTES`, and a block
is mapped only after at least as much spare memory, or all there is, has been let go.
"""

import contextlib
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
SMALLEST_BYTES = 1 << 19  # malloc does well below this
LARGEST_BYTES = 128 << 20
KEPT_BYTES = 256 << 20

# Oldest first. A block comes back on any thread, even in the middle of these functions, so they take no lock and change
# the list only in single calls, which are atomic.
_spare: list[mmap.mmap] = []


def _claim(block: mmap.mmap) -> bool:
    try:
        _spare.remove(block)
    except ValueError:
        return False
    return True


def _release(size: int) -> None:
    for block in _spare.copy():
        if size > 0 and _claim(block):
            size -= len(block)


def _keep(block: mmap.mmap) -> None:
    _spare.append(block)
    _release(sum(map(len, _spare.copy())) - KEPT_BYTES)


def _block(size: int) -> mmap.mmap:
    # Whole huge pages, and one more, never touched, for the result to start on a boundary.
    length = -(-size // HUGE_PAGE) * HUGE_PAGE + HUGE_PAGE
    for block in reversed(_spare.copy()):
        if length <= len(block) <= 1.25 * length + HUGE_PAGE and _claim(block):  # mini-batches differ in size
            return block
    _release(length)
    block = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a system without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(dtype: torch.dtype, shape: tuple[int, ...], size: int) -> Tensor:
    """An uninitialised tensor of `size` bytes, whose block is kept once the last user of its storage has gone."""
    block = _block(size)
    whole = np.frombuffer(block, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    owner = whole[start : start + size]
    weakref.finalize(owner, _keep, block).atexit = False
    # Resized and not viewed, because autograd neither accumulates into a view nor lets callers change one in place.
    return torch.frombuffer(owner, dtype=dtype).resize_(shape)
