"""Packed rows come back bit for bit, and only tables that gain by it are packed."""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch

from halograph.flows.config.job_file import load_job
from halograph.kernels.compact import BitRows, SparseRows
from halograph.storage.graph import StoredGraph
from halograph.storage.transform import FeatureTransform
from halograph.tasks.workload import workload_of
from halograph.trainer.device import HOST
from halograph.trainer.features import formats
from halograph.trainer.features import survey as surveying
from halograph.trainer.features.device_unpacking import DeviceUnpacker
from halograph.trainer.features.formats import PackedFormat
from halograph.trainer.features.layout import CODE, FLAG, LISTED, REAL
from halograph.trainer.features.survey import is_surveyed, layouts_of, survey
from support.compact_jobs import NODES, words, write_compact_job
from support.jobs import assign, change_nodes, write_job

KINDS = ("words", "bits", "counts", "levels", "constants", "mixed")
RULES = ("none", "row", "standard", "quantile", "piecewise")
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def opened(job_file, overrides=None):
    assignment = assign(job_file, 1, overrides)
    return StoredGraph.open(assignment.graph), assignment.card()


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    jobs = {kind: write_compact_job(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}
    return {kind: (job, *opened(job, {"data.fill": "zero"})) for kind, job in jobs.items()}


def packed_as(graph, transform, form="dense", dtype=torch.float32):
    layout = survey(graph, transform, lambda: None)
    return layout, PackedFormat(transform.bind_undivided(graph), layout, dtype, form, HOST)


@pytest.mark.parametrize("normalize", RULES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_form_gives_the_coded_rows_bit_for_bit(tables, kind, normalize):
    job_file, graph, _ = tables[kind]
    raw = graph.read_features(0)
    for fill, dtype in product(("zero", "mean") if kind == "mixed" else ("zero",), DTYPES):
        transform = FeatureTransform.fit(graph, replace(load_job(job_file).data, normalize=normalize, fill=fill))
        expected = torch.from_numpy(transform.bind(graph)(raw)).to(dtype)
        layout, dense = packed_as(graph, transform, "dense", dtype)
        stored = dense.pack(raw)
        assert stored.shape == (NODES, layout.row_bytes) and layout.row_bytes <= 2 * transform.width
        for unpack in (dense.unpack, DeviceUnpacker(layout, dtype, HOST)):
            assert torch.equal(unpack(stored).view(torch.uint8), expected.view(torch.uint8))
            assert unpack(stored[:0]).shape == (0, transform.width)
        for form in ("sparse", *["bits"] * (layout.is_binary and not layout.steps)):
            row_format = packed_as(graph, transform, form, dtype)[1]
            for rows in (slice(None), slice(3, 4), slice(0, 0)):
                unpacked = row_format.unpack(stored[rows])
                assert isinstance(unpacked, BitRows if form == "bits" else SparseRows)
                assert unpacked.dtype == dtype and torch.equal(unpacked.dense(), expected[rows])


def test_each_kind_of_column_takes_its_smallest_form(tables):
    found = {kind: layouts_of(graph, card)[0] for kind, (_, graph, card) in tables.items()}
    most_words = int(words(NODES).sum(axis=1).max())
    assert (found["words"].row_bytes, found["counts"].row_bytes) == (most_words, 2 * most_words)
    assert (found["bits"].row_bytes, found["levels"].row_bytes) == (6, 40)
    assert set(found["mixed"].kinds) == {REAL, CODE, FLAG, LISTED}


def test_the_planner_learns_the_bytes_and_whether_the_product_is_sparse(tables):
    job_file, graph, card = tables["words"]
    job, layout = load_job(job_file), layouts_of(graph, card)[0]
    (row,) = workload_of(job, card, graph).compact
    assert row.row_bytes == layout.row_bytes and row.product_share < 0.2
    for change in ({"type": "gin"}, {"type": "sage", "aggr": "max"}, {"layers": 1}, {"type": "mine:Model"}):
        other = replace(card, settings=replace(card.settings, **change))
        assert workload_of(job, other, graph).compact == (replace(row, product_share=1.0),)


def test_bytes_are_no_gain_on_sixteen_bits_unless_they_save_enough(tables):
    _, graph, card = tables["levels"]
    assert layouts_of(graph, replace(card, precision="bfloat16")) == (None,)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_real_values_stay_dense_and_only_their_first_rows_are_coded(tmp_path, precision):
    job_file = write_job(tmp_path, train={"precision": precision})
    change_nodes(job_file, features=list(np.random.default_rng(0).normal(size=(NODES, 64)).astype(np.float32)))
    graph, card = opened(job_file)
    assert workload_of(load_job(job_file), card, graph).compact == ()
    runs = iter(np.split(graph.read_features(0), 6))
    with patch.object(surveying, "in_steps", lambda raw, width: runs):
        assert survey(graph, card.transform, lambda: None) is None
    assert len(list(runs)) == 5


def test_rows_that_differ_from_the_first_ones_are_still_exact(tmp_path):
    job_file, rows = write_job(tmp_path), words(NODES)
    rows[200:, 7], rows[-1, 100:140] = np.random.default_rng(0).normal(size=40), 3
    change_nodes(job_file, features=list(rows))
    graph, card = opened(job_file)
    with patch.object(surveying, "in_steps", lambda raw, width: np.split(raw, 12)):
        row_format = packed_as(graph, card.transform)[1]
    raw = graph.read_features(0)
    np.testing.assert_array_equal(row_format.unpack(row_format.pack(raw)), raw)


def test_a_column_whose_zeros_are_negative_keeps_both_its_values(tables):
    (_, graph, card), raw = tables["words"], words(NODES)
    raw[:, 7], raw[::9, 7] = -0.0, -1
    with patch.object(surveying, "in_steps", lambda *_: [raw]):
        layout, row_format = packed_as(graph, card.transform)
    assert layout.steps
    assert row_format.unpack(row_format.pack(raw)).numpy().tobytes() == raw.tobytes()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_another_precision_is_reached_a_few_rows_at_a_time(tables, dtype):
    _, graph, card = tables["levels"]
    row_format, raw = packed_as(graph, card.transform, dtype=dtype)[1], graph.read_features(0)
    with patch.object(formats, "CAST_AT_ONCE", 7 * raw.shape[1]):
        assert torch.equal(row_format.unpack(row_format.pack(raw)), torch.from_numpy(raw).to(dtype))


def test_a_layout_is_found_once_for_each_transform_and_again_if_damaged(tmp_path):
    graph, card = opened(write_compact_job(tmp_path, "words"))
    (kept,) = graph.folder.glob("layouts/*/layout.safetensors")
    with patch.object(surveying, "survey", side_effect=AssertionError):
        assert is_surveyed(graph, card) and not layouts_of(graph, card)[0].divides
    written = kept.read_bytes()
    kept.write_bytes(written[:-1] + b"?")
    assert layouts_of(graph, card)[0] and kept.read_bytes() == written
    divided = replace(card, transform=replace(card.transform, normalize="row"))
    assert not is_surveyed(graph, divided) and layouts_of(graph, divided)[0].divides


@pytest.mark.parametrize("kind", ["words", "bits", "counts", "levels"])
def test_packing_forgives_another_processors_rounding_and_nothing_else(tables, kind):
    _, graph, card = tables[kind]
    row_format, raw = packed_as(graph, card.transform)[1], graph.read_features(0)
    nudged = np.where(raw == 0, raw, np.nextafter(raw, np.float32(np.inf)))
    assert torch.equal(row_format.pack(nudged), row_format.pack(raw))
    for unseen in [raw * np.float32(1.01)] + [np.ones_like(raw)] * (kind in ("words", "counts")):
        with pytest.raises(ValueError, match="differs from those that its compact form was chosen for"):
            row_format.pack(unseen)


def test_a_packed_value_beyond_float16_is_refused(tmp_path):
    job_file = write_job(tmp_path)
    change_nodes(job_file, features=list(words(NODES) * -1e5))
    graph, card = opened(job_file)
    with pytest.raises(OverflowError, match="too large for float16"):
        packed_as(graph, card.transform, dtype=torch.float16)[1].pack(graph.read_features(0))
