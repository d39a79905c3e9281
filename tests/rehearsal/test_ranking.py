"""On GPU ranks, given negatives, given pairs and the approximate search come out as on a CPU."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from support.gpus import on_gpus
from support.jobs import assign
from support.link_oracle import predictions_of
from support.pair_jobs import write_link_job
from support.ranks import on_ranks
from support.rehearsing import in_turn

pytestmark = pytest.mark.rehearsal


def test_a_stored_model_ranks_scores_and_searches_as_on_a_cpu(tmp_path):
    job = write_link_job(tmp_path, nodes=700, train={"epochs": 1}, predict={"top_k": 3, "search": "approximate"})
    edges = pd.read_parquet(tmp_path / "edges.parquet")
    pd.DataFrame({"src": edges.src[:50], "dst": edges.dst[-50:].to_numpy()}).to_parquet(tmp_path / "pairs.parquet")
    pairs = str(tmp_path / "pairs.parquet")
    searching = assign(job, 2)
    given = replace(assign(job, 2, {"target.negatives": pairs, "target.path": pairs}), model=searching.model)
    on_cpu = [searching, replace(given, train=None)]
    on_gpu = [replace(each, train=None, scores=tmp_path / str(number)) for number, each in enumerate(on_cpu)]
    expected = on_ranks(2, in_turn, on_cpu)[0]
    found = on_gpus(2, lambda transport: in_turn(transport, on_gpu))[0]

    assert found[0].search["recall"] > 0.9
    for ours, theirs, *assignments in zip(found, expected, on_gpu, on_cpu, strict=True):
        assert ours.test["loss"] == pytest.approx(theirs.test["loss"], rel=1e-2)
        assert np.isclose(*(predictions_of(each).score for each in assignments), atol=1e-3).mean() > 0.9
