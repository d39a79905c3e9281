import datetime
from dataclasses import replace

import numpy as np
import pytest

from halograph.storage.data_profile import PROFILE, DataProfile
from halograph.storage.errors import InputError
from halograph.storage.graph import StoredGraph
from halograph.storage.settings.drift import DriftSettings
from halograph.tasks.drift import measure
from halograph.tasks.drift.compare import changes
from halograph.tasks.ingest import features
from support.ingesting import Ingester

LIMIT = DriftSettings().limit
DAY = 86_400
KINDS = {"text": ("bio",), "tags": ("tags",)}


def columns(seed, rows=1500, day=0):
    """One draw of a table whose distribution stands still, but for its dates."""
    random = np.random.default_rng(seed)
    seen = 21_000 + day - random.integers(7, size=rows)
    words = np.array([f"word{number}" for number in range(40)])
    return {
        "age": random.lognormal(3, 1, rows).round(),
        "debt": np.where(random.random(rows) < 0.9, 0, random.lognormal(3, 1, rows)),
        "plan": random.choice(["free", "paid", "trial"], rows, p=[0.7, 0.25, 0.05]),
        "shop": [f"s{number}" for number in random.integers(300, size=rows)],
        "vector": list(random.normal(size=(rows, 4))),
        "wide": list(random.normal(size=(rows, 260)).astype(np.float32)),
        "seen_seconds": seen * float(DAY),
        "seen": [datetime.date(1970, 1, 1) + datetime.timedelta(int(each)) for each in seen],
        "tags": [list(random.choice(words, random.integers(1, 4))) for _ in range(rows)],
        "bio": [" ".join(random.choice(words, 6)) for _ in range(rows)],
    }


@pytest.fixture
def profile(tmp_path, pool):
    def of(table):
        rows = len(table["age"])
        nodes, named = {"id": np.arange(rows), **table}, {"features": tuple(table), **KINDS}
        return measure.measure_features(Ingester(tmp_path)({"src": [0], "dst": [1]}, nodes, node=named), pool)

    return of


def drifted(then, now):
    return {name: change for name, change in changes(then, now).items() if change.drift > LIMIT}


def test_each_changed_column_is_named_and_time_passing_is_not(profile):
    then = profile(columns(0))
    assert changes(then, then).keys() == columns(0, 1).keys()
    assert {change.drift for change in changes(then, then).values()} == {0}
    today = columns(1, day=200)
    assert drifted(then, profile(today)) == {}

    today["age"] *= DAY
    today["debt"] *= 100
    today["plan"] = np.char.upper(today["plan"])
    today["shop"] = [None if at % 2 else shop for at, shop in enumerate(today["shop"])]
    today["vector"] = [row * [1, 1, DAY, 1] for row in today["vector"]]
    today["wide"] = [row * np.float32([DAY] + [1] * 259) for row in today["wide"]]
    today["seen_seconds"] *= 1000
    today["seen"] = [datetime.date(1970, 1, 22)] * 1500
    today["tags"] = [[f"new_{tag}" for tag in tags] for tags in today["tags"]]
    today["bio"] = ["not found"] * 1500
    found = drifted(then, profile(today))
    assert found.keys() == today.keys()
    assert found["age"].then.startswith("median 2") and "e+06" in found["age"].now
    assert "'free'" in found["plan"].then and "'FREE'" in found["plan"].now
    assert (found["shop"].then, found["shop"].now) == ("0% missing", "50% missing")
    assert (found["vector"].part, found["wide"].part) == ("place 2", "norm")


@pytest.mark.parametrize("sizes", [(5, 5), (20, 20), (80, 80), (400, 400), (5000, 50), (50, 5000), (5000, 400)])
def test_chance_raises_no_alarm_on_a_small_sample(sizes):
    random = np.random.default_rng(sizes)

    def draw(rows):
        numbers = {
            "normal": random.normal(size=rows),
            "counts": random.poisson(1, rows).astype(float),
            "rare": (random.random(rows) < 0.05).astype(float),
            "gappy": np.where(random.random(rows) < 0.5, np.nan, random.random(rows)),
        }
        named = {f"of {count}": random.integers(count, size=rows) for count in (2, 10, 100, 1000, 10**9)}
        named["long tail"] = random.zipf(1.1, rows)
        found = {name: {"": measure.numbers(values[:, None])} for name, values in numbers.items()}
        return found | {name: {"": measure.categories(values.tolist())} for name, values in named.items()}

    assert [found for _ in range(15) if (found := drifted(*map(draw, sizes)))] == []


def test_rare_values_that_vanish_are_a_drift_however_small_their_share():
    flags = (np.arange(2000) % 25 == 0)[:, None].astype(float)
    then = {"flag": {"": measure.numbers(flags)}, "answer": {"": measure.categories(map(str, flags[:, 0]))}}
    now = {"FLAG": {"": measure.numbers(0 * flags)}, "answer": {"": measure.categories(["0.0"] * 2000)}}
    found = drifted(then, now)
    assert (found["flag"].now, found["answer"].now) == ("only zeros", "0% '1.0' and 100% '0.0'")


def test_a_large_graph_is_sampled_from_a_few_pieces_all_along_it(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(features, "PIECE_BYTES", 400)
    monkeypatch.setattr(measure, "MOST_ROWS", 500)
    monkeypatch.setattr(measure, "MOST_PIECES", 10)
    graph = Ingester(tmp_path)({"src": [0], "dst": [1]}, {"id": np.arange(4000), "x": np.arange(4000.0)})
    read, original = [], StoredGraph.read_features
    monkeypatch.setattr(
        StoredGraph, "read_features", lambda self, at, rows: read.append(at) or original(self, at, rows)
    )
    found = measure.measure_features(graph, pool)["x"][""]
    assert (len(graph.feature_pieces), len(read), found.rows) == (40, 10, 500)
    assert np.median(found.quantiles) == pytest.approx(2000, abs=400)


def test_a_profile_is_stored_whole_and_a_later_format_is_refused(tmp_path):
    assert DataProfile.open(tmp_path) is None
    terms = replace(measure.categories([7, 7, None]), hashed=True)
    stored = DataProfile({"a": {"": measure.numbers(np.float32([[0.1], [np.nan]])), "terms": terms}}, {})
    stored.save(tmp_path)
    assert DataProfile.open(tmp_path) == stored
    (tmp_path / PROFILE).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        DataProfile.open(tmp_path)
