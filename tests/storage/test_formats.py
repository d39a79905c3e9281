from dataclasses import replace

import pytest

from halograph.storage import formats
from halograph.storage.errors import InputError
from halograph.storage.settings.job import TrainSettings
from halograph.storage.stages import StageStore, fingerprint, read_manifest


def test_a_later_version_of_one_format_is_refused_and_leaves_the_others_alone(tmp_path, monkeypatch):
    with StageStore(tmp_path) as store, monkeypatch.context() as later:
        later.setitem(formats.VERSIONS, "map", formats.format_version("map") + 1)
        mapping, ordering = (store.build(name, {}, lambda folder: {}).folder for name in ("map", "reorder"))
    assert read_manifest(ordering)["format_version"] == formats.format_version("reorder")
    with pytest.raises(InputError, match="Upgrade Halograph"):
        read_manifest(mapping)


def test_an_added_key_counts_in_a_hash_only_where_it_is_set():
    released = ("mode", "epochs", "patience", "lr", "weight_decay", "seed", "batch_size", "fanouts", "class_weights")
    released += ("warm_start", "backend", "precision", "timeout", "restarts", "checkpoint_seconds")
    without_it = {key: getattr(TrainSettings(), key) for key in released}
    assert fingerprint(TrainSettings()) == fingerprint(without_it)
    assert fingerprint(replace(TrainSettings(), loss="l1")) != fingerprint(without_it)
