# mypy: allow-untyped-defs
"""The online softmax. A state is a peak score, and the sums of weights and of messages relative to that peak."""

import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.csr import Csr
from halograph.kernels.gpu.hubs import hubs_of
from halograph.kernels.gpu.launch import head_shape, kernel, over_hubs
from halograph.kernels.gpu.walk import axes, hub, partials_for, read


@triton.jit
def _exp(x):
    """In float32 tl.exp spends three of its five instructions on results below 1e-38, and this makes those 0."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def below(score, peak):
    """exp(score - peak), which is 0 and not NaN while both are still minus infinity."""
    return _exp(score - tl.where(peak == float("-inf"), 0.0, peak))


@triton.jit
def weights_of(score, log_sum, live):
    """The backward pass may round a huge score otherwise than the forward pass did, so the weights are capped at 1."""
    return tl.where(live, _exp(tl.minimum(score - log_sum, 0.0)), 0.0)


@triton.jit
def merge_lanes(peak, total, sums):
    top = tl.max(peak, 1, keep_dims=True)
    share = below(peak, top)
    return top, tl.sum(total * share, 1, keep_dims=True), tl.sum(sums * share, 1, keep_dims=True)


@triton.jit
def write_result(out, log_sum, peak, total, sums, at, channel, wanted, CHANNELS: tl.constexpr):
    """`at` counts (row, head) pairs. An empty row gets zeros."""
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + at * CHANNELS + channel, (sums / divisor).to(out.dtype.element_ty), wanted & (channel < CHANNELS))
    tl.store(log_sum + at, tl.where(total == 0, 0.0, peak + tl.log(divisor)), wanted)


@triton.jit
def write_state(peaks, totals, partials, peak, total, sums, at, channel, wanted, CHANNELS: tl.constexpr):
    """Peak and total stay apart: added to a huge peak, the total's logarithm would be rounded away."""
    tl.store(peaks + at, peak, wanted)
    tl.store(totals + at, total, wanted)
    tl.store(partials + at * CHANNELS + channel, sums, wanted & (channel < CHANNELS))


@kernel
def _merge_states(
    hub_rows, hub_offsets, num_hubs, peaks, totals, partials, out, log_sum, limit,
    PARTS: tl.constexpr, ITEMS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    index, head, lane, channel = axes(PARTS, ITEMS, LANES, BLOCK)
    row, first, count = hub(hub_rows, hub_offsets, num_hubs, index)
    peak = tl.full((ITEMS, LANES, 1), float("-inf"), peaks.dtype.element_ty)
    total = tl.zeros((ITEMS, LANES, 1), peak.dtype)
    sums = tl.zeros((ITEMS, LANES, BLOCK), peak.dtype)
    for step in range(0, tl.max(count), LANES):
        live = step + lane < count
        piece = first + step + lane
        piece_peak = tl.load(peaks + piece * PARTS + head, live, float("-inf"))
        top = tl.maximum(peak, piece_peak)
        old, new = below(peak, top), below(piece_peak, top)
        total = total * old + new * tl.load(totals + piece * PARTS + head, live, 0.0)
        sums = sums * old + new * read(partials, piece, head, channel, live, PARTS, CHANNELS, peak.dtype)
        peak = top
    row_peak, row_total, row_sums = merge_lanes(peak, total, sums)
    at = row * PARTS + head
    write_result(out, log_sum, row_peak, row_total, row_sums, at, channel, (count > 0) & (at < limit), CHANNELS)


def states_for(csr: Csr, out: Tensor, rows: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the pieces' peaks, totals and sums."""
    partials = partials_for(csr, out, rows)
    return partials.new_empty(partials.shape[:-1]), partials.new_empty(partials.shape[:-1]), partials


def merge_states(csr: Csr, states: tuple[Tensor, Tensor, Tensor], out: Tensor, log_sum: Tensor) -> None:
    _, rows, heads, channels = states[2].shape
    shape = head_shape(rows * heads, channels, "neighbours")
    over_hubs(_merge_states, hubs_of(csr), shape, *states, out, log_sum, log_sum.numel(), CHANNELS=channels)
