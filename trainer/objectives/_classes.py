"""What the objectives over classes share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.settings.job import TrainSettings


def named_weights(train: TrainSettings, classes: Sequence[Any]) -> NDArray[np.float64]:
    """The weight that `train.class_weights` gives each class by name, or else 1."""
    given = {str(name): w for name, w in train.class_weights.items()} if isinstance(train.class_weights, dict) else {}
    return np.array([given.get(str(value), 1.0) for value in classes], np.float64)


def check_named_weights(train: TrainSettings, classes: Sequence[Any]) -> None:
    names = [str(value) for value in classes]
    for name in train.class_weights if isinstance(train.class_weights, dict) else ():
        if str(name) not in names:
            raise InputError(f"train.class_weights names {name!r}, but the classes are {', '.join(names[:20])}.")


def places_among(classes: Sequence[Any], known: Sequence[Any]) -> NDArray[np.int64]:
    """Where each of a model's classes stands among a graph's, or -1. The integer 7 and the text `7` are one class."""
    place = {value: index for index, value in enumerate(known)}
    by_text = {str(value): index for value, index in place.items()}
    return np.array([place.get(value, by_text.get(str(value), -1)) for value in classes], np.int64)
