"""A trained model as an MLflow model. Stored models name this module as their loader, so it must keep its name."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.model import ModelCard, seal_package, verify_package


def package_model(model: Path, destination: Path, source: Path | None, job_folder: Path) -> None:
    """Write the MLflow model. A user's class is stored with it if it lives beside the job file."""
    import mlflow.pyfunc

    beside_job = source is not None and source.is_relative_to(job_folder)
    top = job_folder / source.relative_to(job_folder).parts[0] if source and beside_job else None
    card = ModelCard.open(model)
    embeds_text = any(column.text_model for column in card.transform.columns)
    module = card.settings.type.partition(":")[0].partition(".")[0]
    shutil.rmtree(destination, ignore_errors=True)
    mlflow.pyfunc.save_model(
        str(destination),
        loader_module=__name__,
        data_path=str(model),
        # Not a package that merely lies below the job, as one in a virtual environment there does.
        code_paths=[str(top)] if top and top.stem == module else None,
        # Halograph is not on PyPI, where its name could bring someone else's code. It has to be installed already.
        pip_requirements=["mlflow", "torch", *(["sentence-transformers"] if embeds_text else [])],
    )
    seal_package(destination)


def _load_pyfunc(path: str) -> "Scorer":
    verify_package(Path(path).parents[1])  # `path` is the package's data/model
    return Scorer(Path(path))


class Scorer:
    """Scores a whole graph in this process, on the CPU."""

    def __init__(self, model: Path) -> None:
        from halograph.tasks.train.model_card import check_code

        self._model = model
        self._card = ModelCard.open(model)
        check_code(self._card, "native", [])  # now, while MLflow has the stored code on the path

    def predict(self, model_input: Mapping[str, Any], params: Any = None) -> Any:
        """From `{"edges": ..., "nodes": ...}`, each a path or a DataFrame like those of training, to predictions."""
        import pyarrow.parquet as pq

        with tempfile.TemporaryDirectory() as scratch:
            return pq.read_table(self._score(self._data(model_input, Path(scratch)), Path(scratch))).to_pandas()

    def _data(self, tables: Mapping[str, Any], scratch: Path) -> Any:
        from halograph.flows.config.settings_file import build
        from halograph.storage.settings.data import DataSettings

        data = dict(self._card.data)
        wanted = [name for name in ("edges", "nodes") if data[name]]
        if not isinstance(tables, Mapping) or set(tables) != set(wanted):
            raise InputError(f"This model takes a dict with the keys {wanted}, each a path or a DataFrame.")
        for name, table in tables.items():
            path = table if isinstance(table, str | os.PathLike) else scratch / f"{name}.parquet"
            if path is not table:
                table.to_parquet(path, index=False)
            data[name] = {**data[name], "path": os.fspath(path)}
        return build(DataSettings, data, "the model's data settings", lambda p: p if "://" in p else os.path.abspath(p))

    def _score(self, data: Any, scratch: Path) -> Path:
        import torch

        from halograph.storage.assignment import Assignment
        from halograph.storage.graph import StoredGraph
        from halograph.storage.stages import StageStore
        from halograph.tasks.ingest import ingest
        from halograph.tasks.map.shares import map_nodes
        from halograph.tasks.partition import partition
        from halograph.tasks.predict import gather_predictions
        from halograph.tasks.reorder import reorder
        from halograph.tasks.train.adoption import without_labels
        from halograph.tasks.train.model_card import check_scorable
        from halograph.trainer.distributed.transport import Transport
        from halograph.trainer.events import Events
        from halograph.trainer.work import carry_out

        # One thread, as in a worker: before Python 3.11.8, two that open .npy files at once can raise SystemError.
        with StageStore(scratch) as store, ThreadPoolExecutor(1) as pool:
            graph = StoredGraph.open(
                ingest(without_labels(data, self._card), store, pool, self._card.target.task).folder
            )
            check_scorable(self._card, graph)
            mapping = map_nodes(graph, {"here": 1.0}, "equal", store, pool)
            parts = partition(graph, mapping, reorder(graph, ["none"], store, pool), "none", store, pool)
            assignment = Assignment(graph=graph.folder, partition=parts.folder, model=self._model, scores=scratch / "s")
            carry_out(assignment, Transport(torch.device("cpu"), Events()))
            gather_predictions(assignment, scratch / "predictions.parquet", pool)
        return scratch / "predictions.parquet"
