import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from halograph.storage.checkpoints import latest_checkpoint, write_checkpoint
from halograph.storage.checksums import read_sealed, write_sealed
from halograph.storage.errors import InputError
from halograph.storage.stages import StageStore


def write(folder):
    (folder / "rows").write_text("abc")
    return {"answer": 42}


def test_a_stage_is_reused_only_for_the_same_inputs_while_it_is_whole_and_stands(tmp_path):
    with StageStore(tmp_path) as store:
        first = store.build("s", {"a": 1, "b": 2}, write)
        assert (first.reused, first.manifest["answer"]) == (False, 42)
        assert store.build("s", {"b": 2, "a": 1}, write).reused
        assert not store.build("s", {"a": 1, "b": 3}, write).reused
        assert not store.build("s", {"a": 1, "b": 2}, write, stands=lambda folder: False).reused
        (first.folder / "rows").write_text("a")
        assert not store.build("s", {"a": 1, "b": 2}, write).reused
        assert (first.folder / "rows").read_text() == "abc"


def test_a_failed_stage_leaves_nothing(tmp_path):
    def fail(folder):
        write(folder)
        raise OSError("full")

    with StageStore(tmp_path) as store:
        with pytest.raises(OSError, match="full"):
            store.build("s", {}, fail)
        assert list(store.folders()) == []


def test_runs_that_want_one_stage_at_once_make_it_once(tmp_path):
    together = threading.Barrier(4)

    def run(_):
        with StageStore(tmp_path) as store:
            together.wait()
            return store.build("s", {}, write).reused

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(run, range(4))) == [False, True, True, True]


def test_a_stage_in_use_cannot_be_removed(tmp_path):
    with StageStore(tmp_path) as store:
        folder = store.build("s", {}, write).folder
        assert not StageStore(tmp_path).remove(folder)
    assert StageStore(tmp_path).remove(folder) and not folder.exists()


def test_a_later_format_is_refused(tmp_path):
    with StageStore(tmp_path) as store:
        stage = store.build("s", {}, write)
        manifest = stage.folder / "manifest.json"
        write_sealed(manifest, {**read_sealed(manifest), "format_version": 999})
        with pytest.raises(InputError, match="Upgrade"):
            store.build("s", {}, write)


def test_a_damaged_checkpoint_is_passed_over_and_then_replaced(tmp_path):
    for epochs in (1, 2, 9):
        write_checkpoint(tmp_path, epochs, b"%d" % epochs)
    latest_checkpoint(tmp_path).write_bytes(b"8")
    assert latest_checkpoint(tmp_path).read_bytes() == b"2"
    write_checkpoint(tmp_path, 3, b"3")
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"2", b"3"]
