"""The parts of `make gpu-check`, at a size that the interpreter can manage."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from halograph.kernels.gpu import tiles

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.slow
def test_the_benchmark_writes_every_table(script, device, tmp_path, monkeypatch):
    graphs = script("gpu_graphs")
    orderings = graphs.orderings
    monkeypatch.setattr(graphs, "orderings", lambda edges: {"community": orderings(edges)["community"]})
    web = {graphs.WEB: graphs.load(tiny=True)[graphs.WEB]}
    met = script("gpu").run(web, device, (1, 4), tmp_path, widths=[3])
    _, layers, sums, tiled, ordered, targets = json.loads((tmp_path / "gpu.json").read_text()).values()
    assert [len(rows) for rows in (layers, sums, tiled, ordered, targets)] == [5, 1, 2, 3, 5]
    assert all(row["speed-up"] > 0 for row in layers + sums + tiled)
    assert not met  # there was no dense graph to show that tiles win
    assert "Generated graphs stand in" in (tmp_path / "gpu.md").read_text()


@pytest.mark.parametrize(
    ("attention", "tiled", "chosen", "met"),
    [
        ((1.0, 4.5), 1.1, True, [True] * 5),
        ((1.0, 3.9), 1.1, True, [False] * 3 + [True] * 2),
        ((None, 2.5), 0.9, True, [True] * 3 + [False] * 2),
        ((None, None), 1.1, False, [False] * 5),
    ],
)
def test_targets(script, attention, tiled, chosen, met):
    gpu = script("gpu")
    layers = [{"layer": name, "speed-up": ratio} for name in gpu.ATTENTION for ratio in attention]
    row = {"graph": "ogbl-ddi", "chosen": chosen, "speed-up": tiled}
    rows = [{**row, "operator": operator} for operator in ("SpMM", "Transformer")]
    assert [target["met"] for target in gpu.targets(layers, rows)] == met


def test_wrong_results_are_not_timed(script):
    with pytest.raises(ArithmeticError, match="disagree"):
        script("gpu").require_close([torch.full((3,), 1.01)], [torch.ones(3)], "they")


@pytest.mark.parametrize("built", [True, False], ids=["pipeline", "stand-ins"])
def test_orderings_keep_the_graph_and_bring_neighbours_together(script, monkeypatch, built):
    if not built:
        monkeypatch.setitem(sys.modules, "halograph.tasks.map.adjacency", None)
    graphs = script("gpu_graphs")
    edges = graphs.generate("communities", 600, 3000, 30, 1.0)
    ordered = graphs.orderings(edges)
    suffix = "" if built else " (stand-in)"
    assert list(ordered) == ["none", "degree", f"rcm{suffix}", f"community{suffix}"]
    for other in ordered.values():
        assert np.array_equal(np.sort(other.matrix.sum(1)), np.sort(edges.matrix.sum(1)))
    none, _, *local = (np.abs(np.subtract(*other.matrix.nonzero())).mean() for other in ordered.values())
    assert max(local) < none / 4


@pytest.mark.slow
@pytest.mark.parametrize("real", [True, False], ids=["real", "generated"])
def test_tiles_are_chosen_for_the_dense_graph_alone(script, device, monkeypatch, request, real):
    monkeypatch.setenv("HALOGRAPH_DATA", str(request.getfixturevalue("real_data")) if real else "")
    graphs = script("gpu_graphs").load()
    assert all((edges.name == name) == real for name, edges in graphs.items())
    assert [name for name, edges in graphs.items() if tiles.is_dense(edges.csr(device))] == ["ogbl-ddi"]


@pytest.mark.slow
def test_the_training_run_passes_a_model_that_learns(script, device):
    small = {"dtypes": [torch.float32], "nodes": 8, "width": 8, "layers": 1}
    faults = script("gpu_training").faults
    assert list(faults(device, names=["gcn"], steps=25, **small)) == []
    assert list(faults(device, names=["gat"], steps=1, **small)) == ["gat in torch.float32 did not halve its loss"]


def test_parts_that_fail_or_overrun_are_reported(script, tmp_path, capsys):
    check = script("gpu_check")
    parts = {"first": {"bad": ["-c", "raise SystemExit(3)"]}, "second": {"good": ["-c", "print('fine')"]}}
    assert not check.run_parts(parts, tmp_path)
    report = capsys.readouterr().out
    assert "first: FAILED in bad, exit status 3" in report and "second: passed" in report
    assert (tmp_path / "good.log").read_text() == "fine\n"
    assert check.run_parts({"second": parts["second"]}, tmp_path)
    stuck = {"stuck": ["-c", "import time; time.sleep(60)"]}
    assert check.run_together(stuck, time.monotonic(), tmp_path) == {"stuck": "out of time"}


def test_an_unknown_part_is_refused_with_the_choices(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "kernel"])
    with pytest.raises(SystemExit):
        script("gpu_check").main()
    assert "no part 'kernel': choose from build, kernels, " in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_needs_no_services_or_native_code(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    absent = ["prefect", "dask", "distributed", "mlflow", "dgl", "halograph.kernels.cpu._native", "halograph.tasks"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "from benchmarks import gpu_check, gpu_training; gpu_check.main()"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("torch sees no CUDA GPU")
