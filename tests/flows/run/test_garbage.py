import json
import os
import threading
import time

import pytest

from halograph.flows.run.garbage import DAY, collect
from halograph.flows.run.workspace import Workspace
from halograph.storage.files import locked, remove_lock
from halograph.storage.settings.site import Site
from halograph.storage.stages import MANIFEST, StageStore
from halograph.tasks.train.stage import checkpoint_folder
from support.cli import halograph


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(Site(workspace=str(tmp_path / "workspace")))


def aged(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def file_in(folder, name="file"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(b"12345")
    return folder / name


def stage(store, key, days=None):
    folder = store.build("map", {"key": key}, lambda draft: {"file": file_in(draft).name}).folder
    if days:
        aged(folder / MANIFEST, days)
    return folder


def removed(workspace, days=7, **options):
    return {workspace.root / garbage.path for garbage in collect(workspace, days, **options)}


def test_stages_go_by_their_last_use(workspace):
    with StageStore(workspace.root) as store:
        old, recent, used_again = stage(store, 1, days=8), stage(store, 2, days=6), stage(store, 3, days=30)
        stage(store, 3)
    half_written = file_in(store.root / "map" / "abc.1234.draft").parent

    assert removed(workspace) == {old, half_written}
    assert set(store.folders()) == {recent, used_again}


@pytest.mark.parametrize("dry_run", [True, False])
def test_what_a_running_job_holds_stays_until_it_ends(workspace, dry_run):
    run = workspace.new_run()
    with (
        StageStore(workspace.root) as store,
        checkpoint_folder(workspace.checkpoints / "job", run / "private") as checkpoints,
        locked(workspace.run_lock(run)),
    ):
        held = {stage(store, 1, days=30), aged(file_in(checkpoints).parent, 30), file_in(run / "scratch").parent}
        assert removed(workspace, 0, dry_run=dry_run) == set()
        assert all(folder.exists() for folder in held)
    aged(file_in(checkpoints).parent, 30)  # as a run that failed would have left them

    assert removed(workspace, 0, dry_run=dry_run) == held
    assert [folder.exists() for folder in held] == [dry_run] * 3


def test_a_recent_checkpoint_stays_so_that_its_run_can_continue(workspace):
    file_in(workspace.checkpoints / "yesterday")
    old = aged(file_in(workspace.checkpoints / "old").parent, 8)
    assert removed(workspace) == {old}


def test_results_stay_at_any_age(workspace):
    run = workspace.new_run()
    kept = [file_in(run, name) for name in ("predictions.parquet", "tracking.jsonl", "open.json")]
    kept += [file_in(run / "model"), file_in(workspace.artifacts / "job" / "model"), file_in(workspace.prefect_home)]
    kept.append(file_in(workspace.root / ".graph-being-read"))
    dead = {file_in(run / "scratch").parent, aged(file_in(workspace.root / ".graph-left").parent, 2)}

    assert removed(workspace, 0) == dead
    assert all(path.exists() for path in kept)


def ended_run(workspace, name, job, days, *files):
    folder = workspace.runs / name
    for file in ("job.yaml", *files):
        aged(file_in(folder, file), days)
    (folder / "job.yaml").write_text(f"name: {job}")
    return aged(folder / "job.yaml", days).parent


@pytest.mark.parametrize("dry_run", [True, False])
def test_old_runs_go_on_request_unless_something_still_needs_them(workspace, dry_run):
    old = {ended_run(workspace, "1", "a", 40, "predictions.parquet"), ended_run(workspace, "6", "b", 31)}
    file_in(workspace.runs / "6" / "scratch")
    newest_of_a_stopped_job = ended_run(workspace, "2", "b", 40, "predictions.parquet")
    undelivered, living = ended_run(workspace, "3", "a", 40, "open.json"), ended_run(workspace, "4", "a", 40)
    recent = {ended_run(workspace, name, "a", 29, "predictions.parquet") for name in "78"}
    model = file_in(workspace.artifacts / "a" / "model")
    with locked(workspace.run_lock(living)):
        assert removed(workspace, run_days=30, dry_run=dry_run) == old
    kept = {newest_of_a_stopped_job, undelivered, living, *recent}
    assert set(workspace.runs.iterdir()) == (kept | old if dry_run else kept) and model.exists()


def test_only_the_locks_that_are_held_stay(workspace):
    with StageStore(workspace.root) as store, checkpoint_folder(workspace.checkpoints / "job", workspace.root):
        stage(store, 1, days=8), stage(store, 2)
    before = workspace.lock_files()
    assert len(before) == 5 and removed(workspace, dry_run=True) and workspace.lock_files() == before
    with locked(workspace.lock("servers")):
        collect(workspace, 7)
        assert workspace.lock_files() == [workspace.lock("servers")]


def test_a_lock_whose_file_is_removed_still_has_one_holder_at_a_time(tmp_path):
    lock, holders, most = tmp_path / "lock", [], []

    def take_turns():
        for _ in range(100):
            with locked(lock):
                holders.append(None)
                time.sleep(0.0002)
                most.append(len(holders))
                holders.pop()
            remove_lock(lock)

    threads = [threading.Thread(target=take_turns) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 400


def test_the_command_reports_sizes_and_refuses_another_folder(workspace, tmp_path):
    file_in(workspace.runs / "dead" / "scratch")
    assert "Would free 5 bytes" in halograph("gc", "--workspace", workspace.root, "--dry-run").stdout
    report = json.loads(halograph("gc", "--workspace", workspace.root, "--json").stdout)
    assert report["removed"] == [{"kind": "scratch", "path": "runs/dead/scratch", "bytes": 5}]

    theirs = file_in(tmp_path / "checkpoints" / "theirs")
    assert "is not a workspace" in halograph("gc", "--workspace", tmp_path, "--days", 0, status=2).stderr
    assert theirs.exists()
