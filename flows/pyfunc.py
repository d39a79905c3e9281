"""A trained model as an MLflow model. Stored models name this module as their loader, so it must keep its name."""

import os
import platform
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from halograph.flows.config.settings_file import build, with_overrides
from halograph.storage.errors import InputError
from halograph.storage.model import ModelCard, seal_package, verify_package
from halograph.storage.pairs import NODES
from halograph.storage.settings.data import DataSettings, TargetSettings
from halograph.storage.settings.predict import PredictSettings

CONDA_ENV, PYTHON_ENV, REQUIREMENTS = "conda.yaml", "python_env.yaml", "requirements.txt"


def package_model(
    model: Path, destination: Path, source: Path | None, job_folder: Path, config: Mapping[str, Any] | None = None
) -> None:
    """Write the MLflow model. A user's class is stored with it if it lives beside the job file.

    `config` has the `predict` keys that it keeps to, unless whoever loads it gives another `model_config`.
    MLflow's `save_model` would write the same, but only after a second's search of every installed package.
    """
    import mlflow.pyfunc
    from mlflow.models import Model

    beside_job = source is not None and source.is_relative_to(job_folder)
    top = job_folder / source.relative_to(job_folder).parts[0] if source and beside_job else None
    card = ModelCard.open(model)
    embeds_text = any(column.text_model for transform in card.node_transforms for column in transform.columns)
    module = card.settings.type.partition(":")[0].partition(".")[0]
    shutil.rmtree(destination, ignore_errors=True)
    data = _copy_into(destination, "data", model)
    size = sum(file.stat().st_size for file in destination.rglob("*") if file.is_file())
    # Not a package that merely lies below the job, as one in a virtual environment there does.
    code = _copy_into(destination, "code", top).parent if top and top.stem == module else None
    described = Model(model_size_bytes=size)
    mlflow.pyfunc.add_to_model(
        described,
        loader_module=__name__,
        data=str(data),
        code=code and str(code),
        conda_env=CONDA_ENV,
        python_env=PYTHON_ENV,
        streamable=False,
        model_config=dict(config) if config else None,
    )
    described.save(str(destination / "MLmodel"))
    # Halograph is not on PyPI, where its name could bring someone else's code. It has to be installed already.
    _write_environment(destination, ["mlflow", "torch", *(["sentence-transformers"] if embeds_text else [])])
    seal_package(destination)


def _copy_into(package: Path, folder: str, source: Path) -> Path:
    """Returns the copy's path within the package."""
    copy = package / folder / source.name
    copy.parent.mkdir(parents=True)
    if source.is_dir():
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, copy)
    return copy.relative_to(package)


def _write_environment(package: Path, requirements: list[str]) -> None:
    python = platform.python_version()
    conda = [f"python={python}", "pip", {"pip": requirements}]
    tools = ["pip", "setuptools", "wheel"]
    files = {
        CONDA_ENV: {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda},
        PYTHON_ENV: {"python": python, "build_dependencies": tools, "dependencies": [f"-r {REQUIREMENTS}"]},
    }
    for name, content in files.items():
        (package / name).write_text(yaml.safe_dump(content, sort_keys=False))
    (package / REQUIREMENTS).write_text("\n".join(requirements))


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> "Scorer":
    verify_package(Path(path).parents[1])  # `path` is the package's data/model
    return Scorer(Path(path), build(PredictSettings, dict(model_config or {}), "model_config", _absolute))


class Scorer:
    """Scores a whole graph in this process, on the CPU."""

    def __init__(self, model: Path, settings: PredictSettings) -> None:
        from halograph.tasks.train.model_card import check_code

        self._model, self._settings = model, settings
        self._card = ModelCard.open(model)
        check_code(self._card, "native", [])  # now, while MLflow has the stored code on the path

    def predict(self, model_input: Mapping[str, Any], params: Any = None) -> Any:
        """From `{"edges": ..., "nodes": ...}`, each a path or a DataFrame like those of training, to predictions.

        For a typed graph the keys are the names of its types. A model of links or edges, or of nodes at a time, also
        takes `"target"`, a table of what to score.
        """
        import pyarrow.parquet as pq

        with tempfile.TemporaryDirectory() as scratch:
            return pq.read_table(self._score(self._paths(model_input, Path(scratch)), Path(scratch))).to_pandas()

    def _sections(self) -> dict[str, str]:
        """For each table, by the key that it is given under, its dotted key in the data settings."""
        stored = self._card.data
        if stored["edges"]:
            return {name: name for name in ("edges", "nodes") if stored[name] and stored[name]["path"]}
        kinds = ("node_types", "edge_types")
        types = [(name, f"{kind}.{name}") for kind in kinds for name, x in (stored[kind] or {}).items() if x["path"]]
        taken = Counter(["target", *(name for name, _ in types)])
        return {name if taken[name] == 1 else key: key for name, key in sorted(types)}

    def _paths(self, tables: Mapping[str, Any], scratch: Path) -> dict[str, str]:
        from halograph.trainer.objectives import example_unit

        wanted = list(self._sections())
        optional = {"target"} if example_unit(self._card.target.task) != NODES or self._card.inputs.timed else set()
        if not isinstance(tables, Mapping) or set(tables) - optional != set(wanted):
            more = ", and perhaps 'target'," if optional else ","
            raise InputError(f"This model takes a dict with the keys {wanted}{more} each a path or a DataFrame.")
        paths = {}
        for name, table in tables.items():
            path = table if isinstance(table, str | os.PathLike) else scratch / f"{name}.parquet"
            if path is not table:
                table.to_parquet(path, index=False)
            paths[name] = _absolute(os.fspath(path))
        return paths

    def _score(self, paths: dict[str, str], scratch: Path) -> Path:
        from halograph.storage.graph import StoredGraph
        from halograph.storage.stages import StageStore
        from halograph.tasks.predict_here import predict_here
        from halograph.tasks.train.adoption import ingest_new_tables
        from halograph.tasks.train.model_card import check_scorable

        card, asked = self._card, paths.pop("target", None)
        stored = with_overrides(card.data, {f"{key}.path": paths[name] for name, key in self._sections().items()})
        data = build(DataSettings, stored, "the model's data settings", _absolute)
        learned = card.types.target if card.types and data.is_typed else None
        target = TargetSettings(type=learned, path=asked, label=None, split=None) if asked else None
        # One thread, as in a worker: before Python 3.11.8, two that open .npy files at once can raise SystemError.
        with StageStore(scratch) as store, ThreadPoolExecutor(1) as pool:
            graph = StoredGraph.open(ingest_new_tables(data, card, store, pool, target, self._settings.as_of).folder)
            check_scorable(card, graph)
            return predict_here(graph, self._model, self._settings, scratch, pool)


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)
