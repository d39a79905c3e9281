"""What is learned. Each public module here holds the `Objective` of one task, and is found without being listed."""

import functools
import importlib
import pkgutil

from halograph.storage.model import Target
from halograph.storage.pairs import Unit
from halograph.storage.settings.fields import require
from halograph.trainer.objectives.base import Objective


@functools.cache
def objective_types() -> tuple[type[Objective], ...]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return tuple(Objective.known)


def task_names() -> list[str]:
    return sorted({kind.task for kind in objective_types()})


def label_kinds(task: str) -> tuple[str, ...]:
    """The readers of labels that can serve a task."""
    require(task in task_names(), "task", task, f"one of {', '.join(task_names())}")
    return tuple(sorted(kind.label_kind for kind in objective_types() if kind.task == task))


def example_unit(task: str) -> Unit:
    """What one example of a task is, which ingestion must know before it has read a label."""
    return objective_type(task, label_kinds(task)[0]).unit


def objective_type(task: str, label_kind: str) -> type[Objective]:
    known = label_kind in label_kinds(task)
    require(known, f"The kind of label of this {task} model", label_kind, "one that this release knows: upgrade it")
    return next(kind for kind in objective_types() if (kind.task, kind.label_kind) == (task, label_kind))


def objective_of(target: Target) -> Objective:
    """The objective of a model, from its card."""
    return objective_type(target.task, target.label_kind)(target)
