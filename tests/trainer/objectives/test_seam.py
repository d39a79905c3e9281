"""A task is one file under `trainer/objectives/` and its reader of labels. No other module knows it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from halograph.trainer.objectives import objective_types, task_names
from support.jobs import write_job

ROOT = Path(__file__).parents[3]
SOURCES = [path for name in ("flows", "tasks", "trainer", "storage") for path in (ROOT / name).rglob("*.py")]
TASKS_OWN = ("trainer/objectives/", "tasks/ingest/labels/")


def knowledge_of_tasks(source):
    """The lines that compare something with, or look it up by, the name of a task, a kind of label or a score."""
    names = {name for kind in objective_types() for name in (kind.task, kind.label_kind, *(x.name for x in kind.shown))}
    names -= {"classes", "numbers", "links"}  # ordinary words, which are found by what they are compared with
    modules = {kind.__module__ for kind in objective_types()}

    def constants(node):
        items = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
        return {item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)}

    def asks(node):
        return isinstance(node, ast.Attribute) and node.attr in ("task", "label_kind")

    def knows(node):
        match node:
            case ast.Compare(left, _, others):
                said = set().union(*map(constants, [left, *others]))
                return said & names or (said and any(map(asks, [left, *others])))
            case ast.Match(subject):
                return asks(subject)
            case ast.Subscript(_, index):
                return constants(index) & names
            case ast.Dict(keys):
                return set().union(*map(constants, keys)) & names
            case ast.ImportFrom(module, imported):
                return {module, *(f"{module}.{each.name}" for each in imported)} & modules

    return [node.lineno for node in ast.walk(ast.parse(source)) if knows(node)]


def test_no_other_module_branches_on_the_task():
    others = [path for path in SOURCES if not str(path.relative_to(ROOT)).startswith(TASKS_OWN)]
    assert len(others) > 100
    assert [f"{path}:{line}" for path in others for line in knowledge_of_tasks(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "x = 1 if job.task == 'node_regression' else 2",
        "x = graph.label_kind in ('classes',)",
        "x = graph.label_kind == 'links'",
        "match job.task:\n case _: pass",
        "best = metrics['accuracy']",
        "width = {'node_regression': 1}.get(task)",
        "from halograph.trainer.objectives.node_regression import NodeRegression",
    ],
)
def test_that_check_finds_a_branch(source):
    assert knowledge_of_tasks(source) == [1]


def test_the_guide_describes_every_task_and_score():
    guide = (ROOT / "docs" / "guides" / "tasks.md").read_text()
    names = [*task_names(), *(score.name for kind in objective_types() for score in kind.shown)]
    assert [name for name in names if f"`{name}`" not in guide] == []


NEW_TASK = """
from halograph.trainer.objectives.node_regression import NodeRegression

class WithHead(NodeRegression):
    task = "with_head"
    width = 16

    def head(self):
        from torch import nn
        return nn.Sequential(nn.ReLU(), nn.Linear(16, 1))
"""
SCRIPT = """
import sys
from pathlib import Path
import torch
from halograph.trainer import objectives
objectives.__path__.append(sys.argv[1])
from dataclasses import replace
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.events import Events
from halograph.trainer.model.model import Model
from halograph.trainer.work import carry_out
from support.jobs import assign

cpu, assignment = torch.device("cpu"), assign(Path(sys.argv[2]), 1)
trained = carry_out(assignment, Transport(cpu, Events()))
reloaded = carry_out(replace(assignment, train=None), Transport(cpu, Events()))
assert trained.test["r2"] > 0.3 and abs(reloaded.test["r2"] - trained.test["r2"]) < 1e-5, (trained.test, reloaded.test)
first, last = Model(assignment.card(), cpu).head[1].weight, Model.load(assignment.model, cpu).head[1].weight
assert not torch.equal(first, last)
"""


def test_a_new_file_is_a_new_task_and_its_head_is_trained_and_stored(tmp_path):
    (tmp_path / "objectives").mkdir()
    (tmp_path / "objectives" / "with_head.py").write_text(NEW_TASK)
    job = write_job(tmp_path, labels="number", task="with_head", model={"type": "sage"}, train={"epochs": 60})
    command = [sys.executable, "-P", "-c", SCRIPT, tmp_path / "objectives", job]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
