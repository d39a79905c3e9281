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
    added = ("loss", "schedule", "steps_per_epoch", "edge_share", "negatives", "negatives_by", "mask_batch")
    added += ("temperature", "embedding_penalty")
    without_it = {key: value for key, value in vars(TrainSettings()).items() if key not in added}
    assert fingerprint(TrainSettings()) == fingerprint(without_it)
    assert fingerprint(replace(TrainSettings(), loss="l1")) != fingerprint(without_it)
