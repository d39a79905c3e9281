"""What the recipes of all units are made from."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

from halograph.storage.settings.job import AutoJob

Choices = dict[str, Any]
T = TypeVar("T")


def given(job: AutoJob, key: str, otherwise: T) -> T:
    """The user's value of a dotted key, if there is one."""
    return attrgetter(key)(job) if key in job.given else otherwise


def by_dotted_key(**sections: Choices) -> Choices:
    return {f"{section}.{key}": value for section, chosen in sections.items() for key, value in chosen.items()}


def fanouts(layers: int, outwards: Sequence[int]) -> tuple[int, ...]:
    """Hops beyond `outwards` take its last."""
    return tuple(outwards[min(hop, len(outwards) - 1)] for hop in range(layers))


def schedule(job: AutoJob, epochs: int) -> Choices:
    """Patience is long, as the best epochs come once the rate has fallen."""
    epochs = given(job, "train.epochs", epochs)
    return {"schedule": "cosine", "weight_decay": 0.0, "epochs": epochs, "patience": max(epochs * 2 // 5, 3)}
