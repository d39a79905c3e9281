"""Arrays that repeat what a stage holds as Parquet, so that all processes on a machine can map one copy."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halograph.storage.checksums import CHECKSUMS, Damaged, record_checksums, verify_recorded
from halograph.storage.files import sync


def derived(folder: Path, write: Callable[[Path], None]) -> Path:
    """`folder`, holding what `write` puts in a folder. It is made on demand, and again if lost or damaged.

    Each file appears by a rename, and has the same bytes whoever wins a race to write it.
    """
    try:
        verify_recorded(folder)
    except Damaged:
        draft = folder / f".{uuid.uuid4().hex[:8]}"
        draft.mkdir(parents=True)
        try:
            write(draft)
            written = list(draft.iterdir())
            record_checksums(draft, written)
            for path in [*written, draft / CHECKSUMS]:
                sync(path)
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def mapped(folder: Path, name: str) -> NDArray[Any]:
    """Read-only."""
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


def start_npy(path: Path, dtype: DTypeLike, *shape: int) -> BinaryIO:
    """A file for the raw values of an array of this shape."""
    file = path.open("wb")
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return file
