"""No damaged file is ever used: it is made again, or it is named."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from halograph.storage.checkpoints import latest_checkpoint, write_checkpoint
from halograph.storage.checksums import Damaged
from halograph.storage.errors import InputError, RunError
from halograph.storage.model import seal_package, verify_package
from halograph.storage.stages import MANIFEST, StageStore
from halograph.tasks.train.stage import run_assignment
from support import jobs
from support.damage import DAMAGES, flip_a_bit


def write(folder):
    (folder / "rows").write_text("abc")
    return {"answer": 42}


def content(stages):
    """Every file's bytes, and every manifest's entries apart from the timings."""

    def read(path):
        if path.name != MANIFEST:
            return path.read_bytes()
        return {key: value for key, value in json.loads(path.read_text()).items() if key not in ("seconds", "seal")}

    return {path: read(path) for path in stages.rglob("*") if path.is_file()}


def test_each_file_of_each_stage_is_the_same_again_after_damage(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(jobs, "StageStore", partial(StageStore, warn=warnings.append))
    sections = {"reorder": "rcm", "mapping": {"strategy": "random"}, "cache": {"policy": "degree"}}
    job = jobs.write_job(tmp_path, weighted=True, train={"mode": "sampled"}, **sections)
    jobs.assign(job, 2)
    stages = tmp_path / "workspace" / "stages"
    sound = content(stages)
    assert {path.name for path in stages.iterdir()} == {"ingest", "undirected", "reorder", "map", "partition", "cache"}

    for number, path in enumerate(sorted(sound)):
        DAMAGES[number % len(DAMAGES)](path)
        stage = path.relative_to(stages).parts[0]
        if stage == "undirected":  # which is read only when a later stage is made from it
            next(stages.glob("reorder/*/rcm.npy")).unlink()
        warnings.clear()
        jobs.assign(job, 2)
        assert content(stages) == sound, path
        derived = path.parent.name == "arrays"  # made again without a word, as they may be deleted at will
        assert any(str(path) in warning for warning in warnings) != derived, (path, warnings)


def test_no_bit_of_a_manifest_changes_what_a_stage_says(tmp_path):
    with StageStore(tmp_path) as store:
        manifest = store.build("s", {}, write).folder / MANIFEST
    sound = manifest.read_bytes()
    for at in range(len(sound)):
        manifest.write_bytes(sound)
        flip_a_bit(manifest, at)
        with StageStore(tmp_path) as store:
            found = store.build("s", {}, write).manifest
        assert all(found[key] == value for key, value in json.loads(sound).items() if key != "seal"), at


def test_a_stage_of_the_first_release_is_reused_and_from_then_on_verified(tmp_path):
    def as_released(stage):
        kept = {key: value for key, value in stage.manifest.items() if key not in ("checksums", "seal")}
        (stage.folder / MANIFEST).write_text(json.dumps(kept))
        return stage.folder / "rows"

    with StageStore(tmp_path) as store:
        rows = as_released(store.build("s", {}, write))
        assert store.build("s", {}, write).reused
        rows.write_text("abd")
        as_released(again := store.build("s", {}, write)).write_text("ab")
        assert not again.reused and not store.build("s", {}, write).reused


@pytest.mark.parametrize("crashes", [False, True])
def test_damage_while_the_ranks_run_discards_their_work_and_names_the_file(tmp_path, crashes):
    assignment = jobs.assign(jobs.write_job(tmp_path), 1, checkpoints=tmp_path / "checkpoints")
    features = assignment.partition / "features" / "00000.values.npy"

    def ranks(*arguments):
        write_checkpoint(assignment.checkpoints, 1, b"learned from damage")
        flip_a_bit(features)
        if crashes:
            raise RunError("Rank 0 was killed by SIGSEGV")
        return [{"val": {}, "test": {}}]

    with pytest.raises(RunError, match=f"{features} has changed") as raised:
        run_assignment("train", assignment, SimpleNamespace(run=ranks), [])
    assert not isinstance(raised.value, InputError)
    assert [folder.exists() for folder in (assignment.graph, assignment.cache, assignment.checkpoints)] == [1, 0, 0]


def test_a_users_code_is_verified_with_its_model_but_not_what_python_and_mlflow_write_beside_it(tmp_path):
    code = tmp_path / "code" / "own" / "net.py"
    theirs = [code.parent / "__pycache__" / "net.pyc", tmp_path / "MLmodel"]
    for path in (code, *theirs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("WIDTH = 16")
    seal_package(tmp_path)
    for path in theirs:
        flip_a_bit(path)
    verify_package(tmp_path)
    flip_a_bit(code)
    with pytest.raises(Damaged, match=str(code)):
        verify_package(tmp_path)


@pytest.mark.parametrize("damage", DAMAGES[:3])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    for epochs in (1, 2):
        write_checkpoint(tmp_path, epochs, b"the state after epoch %d" % epochs)
    damage(newest := latest_checkpoint(tmp_path))
    warnings = []
    assert latest_checkpoint(tmp_path, warnings.append).name.startswith("epoch-00000001")
    assert len(warnings) == 1 and str(newest) in warnings[0]
