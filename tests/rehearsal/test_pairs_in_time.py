"""Links and edges in time on two GPU ranks give the results of one CPU."""

import numpy as np
import pytest

from support.gpus import on_gpus
from support.jobs import account_here, assign
from support.rehearsing import assert_alike, in_turn
from support.typed_pairs import output_of, write_events

pytestmark = pytest.mark.rehearsal

JOBS = {
    "link_prediction": ("score", {"data.edges.relation": "kind", "predict.search": "approximate"}),
    "edge_regression": ("prediction", {"model.head": True, "model.label_inputs": True}),
}


@pytest.mark.parametrize("task", JOBS)
def test_pairs_in_time_train_and_predict_as_on_a_cpu(tmp_path, task):
    column, settings = JOBS[task]
    job, settings = write_events(tmp_path, task=task, events=200), settings | {"predict.embeddings": True}
    alone, shared = assign(job, 1, settings | {"predict.search": "auto"}), assign(job, 2, settings)
    expected = account_here(alone)
    assert_alike(on_gpus(2, in_turn, [shared])[0][0], expected, tolerance=1e-2)
    found, wanted = (output_of(each)[0][column] for each in (shared, alone))
    np.testing.assert_allclose(found, wanted, atol=1e-2)
