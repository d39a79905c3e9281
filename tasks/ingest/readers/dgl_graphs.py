"""DGL's graph files and named data sets.

DGL runs in a process of its own: a damaged file can crash it, and it would leave torch loaded in the worker.
"""

import difflib
import importlib.metadata
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.stages import StageStore
from halograph.tasks.ingest.memory import export_graph
from halograph.tasks.ingest.readers.arrays import EDGES_FILE, NODES_FILE
from halograph.tasks.ingest.readers.files import InputFile, list_files, plain_copy

MAGIC = (0xDD2E4FF046B4A13F).to_bytes(8, "little")
SCHEME = "dgl://"
_REASON_FILE = "reason.txt"


def unpack_file(file: InputFile, folder: Path, for_nodes: bool) -> None:
    _export(str(plain_copy(file, folder / "copy")), file.name, folder)


def data_set_files(path: str, key: str, store: StageStore) -> list[InputFile]:
    """A set is exported once and kept as a stage, so that it stays the same even where DGL generates it at random."""
    inputs = {"name": path.casefold(), "dgl": _dgl_version(path)}
    folder = store.build("dgl", inputs, lambda draft: _export(path, path, draft)).folder
    files = list_files(str(folder / (EDGES_FILE if key == "data.edges" else NODES_FILE)), key)
    return [replace(file, name=path) for file in files]


def _dgl_version(name: str) -> str:
    try:
        return importlib.metadata.version("dgl")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"{name} needs DGL. On Python 3.11, run `pip install dgl==1.1.3`.") from None


def _export(source: str, name: str, folder: Path) -> dict[str, Any]:
    _dgl_version(name)
    program = f"import sys, {__name__} as reader; reader.main(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", program, source, str(folder)]
    result = subprocess.run(command, env=os.environ | {"DGLBACKEND": "pytorch"}, capture_output=True)
    if result.returncode != 0:
        reason = folder / _REASON_FILE
        said = reason.read_text() if reason.exists() else f"DGL ended with status {result.returncode}."
        advice = "" if source.startswith(SCHEME) else " If it is cut short or damaged, export it again."
        raise InputError(f"{name} cannot be read: {said}{advice}")
    return {}


def main(source: str, folder: str) -> None:
    try:
        import dgl

        graphs = (
            _data_set(dgl, source.removeprefix(SCHEME)) if source.startswith(SCHEME) else dgl.load_graphs(source)[0]
        )
        if len(graphs) != 1:
            raise InputError(f"It holds {len(graphs):,} graphs, and Halograph trains on one.")
        export_graph(graphs[0], Path(folder))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        Path(folder, _REASON_FILE).write_text(reason.rstrip(".") + ".")
        sys.exit(2)


def _data_set(dgl: Any, name: str) -> Any:
    sets = {
        key.casefold().removesuffix("dataset").removesuffix("graph"): value
        for key, value in sorted(vars(dgl.data).items())
        if isinstance(value, type) and issubclass(value, dgl.data.DGLDataset) and key.endswith("Dataset")
    }
    wanted = name.casefold().replace("-", "").replace("_", "").removesuffix("dataset").removesuffix("graph")
    if wanted not in sets:
        close = [sets[key].__name__ for key in difflib.get_close_matches(wanted, sets, 3)] or ["CoraGraphDataset"]
        raise InputError(f"dgl.data has no set named {name!r}. Try {' or '.join(close)}.")
    return sets[wanted]()
