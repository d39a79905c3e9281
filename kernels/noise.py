"""Dropout whose mask follows the nodes, wherever and in whatever order their rows are held."""

import torch
from torch import Tensor

from halograph.kernels import checks, ops


def dropout(x: Tensor, keys: Tensor, p: float, stream: int, *, backend: str = "native") -> Tensor:
    """Zeroes each element of x [rows, channels] with probability p, and scales the others by 1 / (1 - p).

    Element (i, c) is decided by a hash of `stream`, `keys[i]` and c alone, in every dtype and back end. No mask is
    stored: the backward pass draws it again.
    """
    if not isinstance(x, Tensor) or x.dim() != 2:
        raise ValueError("x must be a tensor of shape [rows, channels]")
    x = checks.floating("x", x, x.device)
    keys = checks.keys(keys, x.shape[0], "row of x", x.device)
    p, stream, backend = checks.probability("p", p), checks.stream(stream), checks.backend(backend)
    if p == 0:
        return x
    # DGL has no operator for this, and its models should not be slowed by the lack.
    operator = ops.EagerDropout.apply if ops.is_eager(x) else torch.ops.halograph.dropout
    return operator(x, keys, p, stream, "native" if backend == "dgl" else backend)
