"""A rank whose rows do not fit its memory trains from a mapped file."""

import os
import resource
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from halograph.storage.cache_plan import CachePlan
from halograph.tasks.cache import Room
from halograph.trainer.features.tables import mapped_table
from halograph.trainer.work import carry_out
from support.compact_jobs import write_compact_job, write_wordy_shop
from support.jobs import account_here, assign, losses, write_job
from support.planned import job_on, plan, write_tables
from support.ranks import on_ranks
from support.rehearsing import in_turn, scores_of

SAMPLED = {"mode": "sampled", "epochs": 2, "batch_size": 48, "fanouts": [3, 2]}


def files_open_in(folder):
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith(str(folder))]


@contextmanager
def limited(kind, size):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_the_file_never_has_a_name_and_goes_with_its_tensor(tmp_path):
    table = mapped_table(tmp_path, (1000, 3), torch.bfloat16).fill_(2)
    assert float(table.double().sum()) == 6000
    assert len(files_open_in(tmp_path)) == 1 and not list(tmp_path.iterdir())
    del table
    assert not files_open_in(tmp_path)


def test_a_disk_without_room_is_an_error_that_says_what_to_do(tmp_path):
    assignment = assign(write_job(tmp_path, train=SAMPLED), 1, room=Room(1 << 20, maps=True))
    with limited(resource.RLIMIT_FSIZE, 4096), pytest.raises(OSError, match=r"scratch file of .* Make room") as error:
        account_here(assignment)
    assert str(assignment.scores.parent) in str(error.value) and not files_open_in(assignment.scores.parent)


def test_mapped_rows_change_no_bit_of_the_result(tmp_path):
    jobs = [write_job(tmp_path / "dense", train=SAMPLED), write_compact_job(tmp_path / "words", "words", train=SAMPLED)]
    runs = [(job, {}) for job in (*jobs, write_wordy_shop(tmp_path / "typed", train=SAMPLED))]
    runs.append((jobs[0], {"cache.policy": "none"}))
    held, mapped = (
        [assign(job, 2, {"cache.policy": "lru"} | changes, room=Room(1 << 20, maps=maps)) for job, changes in runs]
        for maps in (False, True)
    )
    assert all(CachePlan.open(each.cache).maps(1) for each in mapped)
    accounts = on_ranks(2, in_turn, held + mapped)[0]
    for number, (expected, account) in enumerate(zip(accounts, accounts[len(runs) :], strict=False)):
        assert losses(account) == losses(expected) and account.test == expected.test
        assert account.history[1]["row_bytes"] == expected.history[1]["row_bytes"]
        np.testing.assert_array_equal(scores_of(mapped[number]), scores_of(held[number]))


@pytest.mark.slow
def test_features_larger_than_a_ranks_memory_train(tmp_path):
    """The kernel holds the process to its cap: RLIMIT_DATA counts all memory but that of mapped files."""
    nodes, width, cap = 60_000, 512, 200 << 20
    assert nodes * width * 8 > cap
    data = write_tables(tmp_path, nodes, 3, width, training=0.01)
    train = {**SAMPLED, "fanouts": (3, 2), "batch_size": 200, "precision": "float64"}
    job = job_on(data, {"type": "sage", "hidden": 8}, train)
    roomy, tight = (plan(job, tmp_path, 1, memory, gpu=False).assignment for memory in ("16GB", "60MB"))
    assert CachePlan.open(tight.cache).maps(0) and not CachePlan.open(roomy.cache).maps(0)

    def within_cap(transport):
        expected = carry_out(roomy, transport)  # which also loads all that is imported late
        with limited(resource.RLIMIT_DATA, psutil.Process().memory_info().data + cap):
            with pytest.raises((RuntimeError, MemoryError)):
                carry_out(replace(tight, cache=roomy.cache), transport)
            return carry_out(tight, transport), expected

    account, expected = on_ranks(1, within_cap)[0]
    assert losses(account) == losses(expected)
    assert account.test == pytest.approx(expected.test, rel=1e-9)
