"""Text as vectors from a sentence-transformers model.

The vectors are a stage of their own, named by the model and the texts. New edges or labels then cost no embedding.
"""

import hashlib
import os
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from halograph.storage.errors import InputError
from halograph.storage.graph import write_columns
from halograph.storage.keys import node_keys
from halograph.storage.stages import Stage, StageStore, fingerprint
from halograph.tasks.ingest.feature_columns import Layout
from halograph.tasks.ingest.ids import read_arrow
from halograph.tasks.ingest.nodes import Chunk
from halograph.tasks.ingest.values import to_float32
from halograph.tasks.ingest.whole_columns import WholeColumn
from halograph.tasks.ingest.work import run_all

ALGORITHM_VERSION = 1
TEXTS_A_CALL = 2048  # fixed, so that a text has the same batch on any cluster
_KEY = "data.nodes.text_model"


def model_identity(model: str) -> str:
    """A name as it is, and a folder by its content, so that it may move but not change."""
    if not os.path.isabs(model):
        return model
    folder = Path(model)
    if not folder.is_dir():
        raise InputError(f"{_KEY} is {model}, and there is no such folder. Correct it.")
    digests = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            with path.open("rb") as file:
                digests[str(name)] = hashlib.file_digest(file, "sha256").hexdigest()
    return f"a folder with the hash {fingerprint(digests)[:16]}"


def embedded_column(
    name: str, model: str, chunks: list[Chunk], order: NDArray[np.int64], store: StageStore, pool: Executor
) -> WholeColumn:
    """Each different text is embedded once, in the order of the texts' hashes."""
    files = [chunk.path.with_suffix(".whole") for chunk in chunks]
    keys = np.concatenate(run_all(pool, _text_keys, [(file, name) for file in files]))
    distinct, first_rows, rows = np.unique(keys, return_index=True, return_inverse=True)
    starts = np.cumsum([0, *(chunk.rows for chunk in chunks)])

    def write(folder: Path) -> dict[str, Any]:
        calls = []
        for piece, at in enumerate(range(0, len(distinct), TEXTS_A_CALL)):
            wanted = np.sort(first_rows[at : at + TEXTS_A_CALL])
            by_chunk = zip(files, starts, np.split(wanted, np.searchsorted(wanted, starts[1:-1])), strict=False)
            sources = {file: some - start for file, start, some in by_chunk if len(some)}
            calls.append((model, sources, name, _vector_file(folder, piece)))
        return {"texts": len(distinct), "pieces": len(calls), "width": run_all(pool, _embed, calls)[0]}

    identity = model_identity(model)
    inputs = {"version": ALGORITHM_VERSION, "model": identity, "texts": hashlib.sha256(distinct.data).hexdigest()}
    stage = store.build("embed", inputs, write)
    stem = chunks[0].path.with_name(f"embedded-{fingerprint(name)}")
    layout = Layout("embedding", stage.manifest["width"], chunks[0].file, model=identity)
    np.save(stem.with_suffix(".rows.npy"), rows[order])
    _join_vectors(stage, stem.with_suffix(".npy"))
    return WholeColumn(name, layout, stem.with_suffix(".npy"), stem.with_suffix(".rows.npy"))


def _vector_file(folder: Path, piece: int) -> Path:
    return folder / f"{piece:05}.parquet"


def _text_keys(file: Path, name: str) -> NDArray[np.int64]:
    return node_keys(read_arrow(file, mapped=True)[name])


def _embed(model: str, sources: dict[Path, NDArray[np.int64]], name: str, target: Path) -> int:
    """Write the vectors of these rows of these files, and return their width."""
    texts = pa.concat_arrays([read_arrow(file, mapped=True)[name].take(rows) for file, rows in sources.items()])
    vectors = _load(model).encode(texts.take(np.argsort(node_keys(texts))).to_pylist(), show_progress_bar=False)
    write_columns(target, {"value": to_float32(vectors).reshape(-1)})
    return int(vectors.shape[1])


def _load(model: str) -> Any:
    """On the CPU, as a GPU's memory belongs to the ranks. A model that was downloaded before needs no network."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(
            f"{_KEY} needs sentence-transformers on every worker ({error}). Install Halograph with its `text` "
            f"extra, as `halograph[text]`, or leave out {_KEY}."
        ) from None

    for is_offline in (True,) if os.path.isabs(model) else (True, False):
        try:
            return SentenceTransformer(model, device="cpu", trust_remote_code=False, local_files_only=is_offline)
        except Exception as error:  # each of the libraries underneath has errors of its own
            reason = str(error).strip().partition("\n")[0][:300]
    raise InputError(
        f"{_KEY} is {model!r}, which could not be loaded: {reason.rstrip('.')}. Give the name of a model on the "
        "Hugging Face Hub that needs no code of its own, or a folder such as ./model that every worker can read."
    )


def _join_vectors(stage: Stage, target: Path) -> None:
    width = stage.manifest["width"]
    joined = np.lib.format.open_memmap(target, "w+", np.float32, (stage.manifest["texts"], width))
    for piece in range(stage.manifest["pieces"]):
        with pq.ParquetFile(_vector_file(stage.folder, piece)) as file:
            vectors = file.read(use_threads=False).column(0).to_numpy().reshape(-1, width)
        joined[piece * TEXTS_A_CALL :][: len(vectors)] = vectors
    joined.flush()
