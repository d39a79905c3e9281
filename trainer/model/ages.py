"""How old a node or an edge is for the example that sees it, as inputs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halograph.storage.model_types import AGE_WIDTH
from halograph.storage.schema import Moments

# Steps on the logarithm of an age over the training period's length. They are 1 apart, from ages of about twice that
# period down to a millionth of it, which is half a minute in a year.
_OLDEST_STEP = 1.0


def log_ages(seen_from: Moments, moments: Moments, span: float) -> NDArray[np.float32]:
    """Infinite for what has no time. An example's own node may be no older than the example, and then counts as new."""
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(seen_from - moments, 0) / span, dtype=np.float32)


def age_code(log_age: Tensor) -> Tensor:
    """[ages, AGE_WIDTH], each between 0 and 1. The newer a row, the more of them are 1. All are 0 without a time."""
    steps = _OLDEST_STEP - torch.arange(AGE_WIDTH - 1, dtype=log_age.dtype, device=log_age.device)
    has_time = (log_age < torch.inf).to(log_age.dtype)
    return torch.cat([(steps - log_age[:, None]).clamp_(0, 1), has_time[:, None]], dim=1)
