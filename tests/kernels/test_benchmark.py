"""What the kernel benchmark makes of its measurements, and of graphs that come as tables."""

import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.kernels import __main__ as command
from benchmarks.kernels import report, tables
from benchmarks.kernels.cases import STUDIES, Limits


def cell(study, graph, edges, peer_seconds):
    ours = {"library": "halograph", "config": "graph", "seconds": 0.1, "peak": 1e6, "floor_seconds": 0.05}
    peers = [
        {"library": "dgl", "config": "plain", "failure": "far behind"},
        {"library": "pyg", "config": "csr", "seconds": peer_seconds, "peak": 5e6},
    ]
    runs = [ours | {"bandwidth": 1e10}] if study in ("floor", "orderings") else [ours, *peers]
    sizes = {"width": 64, "nodes": 10, "edges": edges, "threads": 2, "huge_pages": False}
    return {"study": study, "graph": graph, "layer": "gat", "machine": "a CPU", "runs": runs} | sizes


def test_the_report_averages_the_large_graphs_and_has_one_figure_to_a_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_plot", lambda *_: None)
    graphs = [("small", 199_999, 0.05), ("medium", 200_000, 0.4), ("large", 10**6, 0.9)]
    text = report.write([cell(study, *graph) for study in STUDIES for graph in graphs], tmp_path)
    assert "| gat speed | 2 | 6.00x | 7.00x | missed |" in text
    assert "| worst of the epochs: gat on small | 3 | 0.50x | 1.00x | missed |" in text
    entries = [entry for line in text.splitlines() if line.startswith("|") for entry in line.split("|")]
    assert max(len(re.findall(r"\d[\d,.]*", entry)) for entry in entries) == 1


def test_a_peer_is_given_up_only_far_behind_the_best_so_far():
    limits = Limits(threads=2, seconds=1, memory_gb=1)
    for seconds in (3, 1, 2):
        limits = limits.behind({"first_seconds": 2 * seconds, "seconds": seconds})
    assert (limits.first_step_seconds, limits.step_seconds) == (4.5, 2)


def test_equal_ids_of_two_types_are_two_nodes(tmp_path):
    (folder := tmp_path / "gowalla").mkdir()
    pq.write_table(pa.table({"src": [0, 7], "dst": [0, 0]}), folder / "visited.parquet")
    assert sorted(zip(*tables.read(folder), strict=True)) == [(0, 2), (1, 2), (2, 0), (2, 1)]


def test_a_wrong_peer_is_not_timed_and_some_peer_must_agree_with_us(monkeypatch):
    def measured(case, limits):
        return {"seconds": 1, "first_seconds": 1, "sample": np.full(3, case.answer)}

    def runs(**answers):
        cases = {(name, "plain"): SimpleNamespace(library=name, answer=answer) for name, answer in answers.items()}
        return command.measure_cell(cases, Limits(threads=2, seconds=1, memory_gb=1))

    monkeypatch.setattr(command, "measure_apart", measured)
    assert [run.get("failure") for run in runs(halograph=1, dgl=2, pyg=1)] == [None, "wrong result", None]
    with pytest.raises(SystemExit, match="No peer agrees"):
        runs(halograph=1, dgl=2, pyg=2)
