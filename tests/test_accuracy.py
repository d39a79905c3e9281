"""One short run of each task on a real graph, on two workers. `python -m benchmarks.quality` has all the seeds."""

import pytest

from benchmarks.quality.cases import CASES
from support.jobs import account_of, assign

pytestmark = pytest.mark.slow


def trained(name, data, folder, **changes):
    overrides = {**CASES[name].overrides(data, folder), **{f"train.{key}": value for key, value in changes.items()}}
    return account_of(assign(CASES[name].job, 2, overrides, folder), 2)


@pytest.mark.parametrize("name", ["cora", "amazon-photo", "us-county"])
def test_an_example_job_reaches_its_target(real_data, tmp_path, name):
    assert trained(name, real_data, tmp_path).test[CASES[name].metric] >= CASES[name].target


def test_a_few_epochs_learn_the_genres_of_films(real_data, tmp_path):
    assert trained("imdb-genres", real_data, tmp_path, epochs=15).test["micro_f1"] >= 0.55
