"""Which package may import what. A rank that imported Prefect, Dask or MLflow would take seconds longer to start."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PLATFORM = {"prefect", "mlflow", "dask", "distributed"}
FORBIDDEN = {
    "kernels": PLATFORM | {"halograph.flows", "halograph.tasks", "halograph.trainer", "halograph.storage"},
    "storage": PLATFORM | {"halograph.flows", "halograph.tasks", "halograph.trainer", "halograph.kernels", "torch"},
    "trainer": PLATFORM | {"halograph.flows", "halograph.tasks", "dgl"},
    "tasks": {"halograph.flows", "mlflow"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_no_package_imports_upwards(package):
    found = [(str(path), name) for path in (ROOT / package).rglob("*.py") for name in imports(path)]
    assert found
    assert [item for item in found if any(f"{item[1]}.".startswith(f"{top}.") for top in FORBIDDEN[package])] == []


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("halograph.trainer.work, halograph.trainer.measure.compute_probe, halograph.kernels", PLATFORM | {"dgl"}),
        ("halograph.flows, halograph.flows.cli", PLATFORM | {"torch", "pyarrow"}),
        (
            "halograph.tasks.cache, halograph.tasks.predict, halograph.tasks.cluster.worker",
            {"torch", "prefect", "mlflow"},
        ),
    ],
)
def test_importing_pulls_in_nothing_heavy(modules, heavy):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout
    assert heavy & set(loaded.split()) == set()


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and those only for typing count too."""
    paths = [path for package in ("flows", "tasks", "trainer", "storage") for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(("halograph", *x.relative_to(ROOT).with_suffix("").parts)): x for x in paths}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}

    def needs(path):
        return {name if name in modules else name.rpartition(".")[0] for name in imports(path)} & set(modules)

    graphlib.TopologicalSorter({name: needs(path) for name, path in modules.items()}).prepare()  # raises, naming one


def test_the_folder_run_does_not_replace_the_function_run():
    script = "import halograph.flows.run.request; from halograph.flows import run; assert callable(run)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
