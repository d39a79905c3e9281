"""The guard against drift, for a few nodes: all nodes' features can be checked, but not their scores."""

from concurrent.futures import Executor
from pathlib import Path

from halograph.storage.data_profile import DataProfile
from halograph.storage.graph import StoredGraph
from halograph.storage.model import ModelCard
from halograph.storage.settings.drift import DriftSettings
from halograph.tasks.drift.compare import changes
from halograph.tasks.drift.measure import measure_features
from halograph.tasks.ingest.names import listing


def drifted_features(settings: DriftSettings, graph: StoredGraph, model: Path, pool: Executor) -> str | None:
    """What to say if the features have drifted from those that the model in this folder was trained on."""
    profile = None if settings.action == "off" else DataProfile.open(model)
    if profile is None:
        return None

    found = changes(profile.features, measure_features(graph, pool, ModelCard.open(model).inputs))
    names = [name for name, change in found.items() if change.drift > settings.limit and not settings.ignores(name)]
    names.sort(key=lambda name: -found[name].drift)
    if not names:
        return None
    return (
        f"Features have drifted since the model was trained, beyond drift.limit ({settings.limit:g}): "
        f"{listing(names)}. The first had {found[names[0]].then}, and now has {found[names[0]].now}. "
        "If that is meant, add them to drift.ignore."
    )
