# mypy: allow-untyped-defs
"""What the kernels share: finding a program's rows, reading and writing them, and adding up a hub's pieces.

Every index that is multiplied is an int64 first, as a feature table may have more than 2^31 elements.
"""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.backend import accumulation_dtype
from halograph.kernels.csr import Csr
from halograph.kernels.gpu.hubs import hubs_of
from halograph.kernels.gpu.launch import channel_shape, kernel, over_hubs


@triton.jit
def axes(PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr):
    """This program's segments and parts [ITEMS, 1, 1], lanes [1, LANES, 1] and channels [1, 1, BLOCK]."""
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None, None]
    lane = tl.arange(0, LANES)[None, :, None]
    return item // PARTS, (item % PARTS).to(tl.int32), lane, tl.arange(0, BLOCK)[None, None, :]


@triton.jit
def segment(offsets, piece_rows, piece_starts, num_rows, num_pieces, piece_length, index):
    """A segment's row, first slot, length and position in its row, and whether it is a piece or a whole row.

    A hub's own segment, and one past the end, is neither and has no edges.
    """
    is_piece = index < num_pieces
    row = tl.where(is_piece, tl.load(piece_rows + index, is_piece, 0), index - num_pieces)
    exists = row < num_rows
    first = tl.load(offsets + row, exists, 0)
    end = tl.load(offsets + row + 1, exists, 0)
    start = tl.where(is_piece, tl.load(piece_starts + index, is_piece, 0), first)
    is_whole = exists & (index >= num_pieces) & (end - first <= piece_length)
    length = tl.where(is_piece | is_whole, tl.minimum(end - start, piece_length), 0)
    return row, start, length.to(tl.int32), start - first, is_piece, is_whole


@triton.jit
def hub(hub_rows, hub_offsets, num_hubs, index):
    """A hub's row, first piece and number of pieces, which is 0 past the last hub."""
    exists = index < num_hubs
    first = tl.load(hub_offsets + index, exists, 0)
    count = tl.load(hub_offsets + index + 1, exists, 0) - first
    return tl.load(hub_rows + index, exists, 0), first, count.to(tl.int32)


@triton.jit
def read(table, row, part, channel, live, PARTS: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr):
    """table[row, part, channel] of a table [*, PARTS, CHANNELS], widened; 0 where not live or past the last channel."""
    return tl.load(table + (row * PARTS + part) * CHANNELS + channel, live & (channel < CHANNELS), 0.0).to(WIDE)


@triton.jit
def write(out, partials, values, index, row, within, wanted, is_piece, is_whole, WIDTH: tl.constexpr):
    """Stores a whole row's values in `out`, and a piece's in `partials`. Both have rows of WIDTH."""
    tl.store(out + row * WIDTH + within, values.to(out.dtype.element_ty), wanted & is_whole)
    tl.store(partials + index * WIDTH + within, values, wanted & is_piece)


@kernel
def _add_pieces(
    hub_rows, hub_offsets, num_hubs, partials, out, limit,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    index, part, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, first, count = hub(hub_rows, hub_offsets, num_hubs, index)
    channel = part * BLOCK + channel
    total = tl.zeros((ITEMS, LANES, BLOCK), partials.dtype.element_ty)
    for step in range(0, tl.max(count), LANES):
        total += read(partials, first + step + lane, 0, channel, step + lane < count, 1, WIDTH, total.dtype)
    wanted = (count > 0) & (channel < WIDTH) & (row * WIDTH + channel < limit)
    tl.store(out + row * WIDTH + channel, tl.sum(total, 1, keep_dims=True).to(out.dtype.element_ty), wanted)


def partials_for(csr: Csr, out: Tensor, rows: int = 1) -> Tensor:
    """Room for what the pieces write in place of `out`, of which each row of `csr` stands for `rows`."""
    return out.new_empty(hubs_of(csr).num_pieces, rows, *out.shape[1:], dtype=accumulation_dtype(out.dtype))


def add_pieces(csr: Csr, partials: Tensor, out: Tensor) -> None:
    """Writes each hub's sum to `out`, in an order that is the same on every run."""
    if partials.numel():
        width = partials.numel() // partials.shape[0]
        shape = channel_shape(width, "neighbours")
        over_hubs(_add_pieces, hubs_of(csr), shape, partials, out, out.numel(), WIDTH=width)
