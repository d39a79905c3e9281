"""The project folder that the release wrote, packed so that it can be unpacked anywhere."""

import io
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
ARCHIVE = HERE / "project.tar.xz"
DATABASE = ".halograph/mlflow/mlflow.db"
DUMP = f"{DATABASE}.sql"  # as text, since a database file keeps replaced values in its free pages
ROOT, ROOT_URI = "@ROOT@", "@ROOT_URI@"
BINARY = {".parquet", ".safetensors", ".npy"}


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text())


def pack(root, replacements):
    """Write the archive, with placeholders for `root` and the further `replacements` made in every text file."""
    replacements = {root.as_uri(): ROOT_URI, str(root): ROOT, **replacements}
    with closing(sqlite3.connect(root / DATABASE)) as database:
        (root / DUMP).write_text("\n".join(database.iterdump()))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(root.rglob("*")):
            entry = tarfile.TarInfo(str(path.relative_to(root)))  # with no owner and no time
            if path.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
            elif entry.name == DUMP or not entry.name.startswith(DATABASE):
                content = _replaced(path.suffix, path.read_bytes(), replacements)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def contents():
    """Each file's bytes by its name, with the placeholders still in them."""
    with tarfile.open(ARCHIVE) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


def unpack(root, workspace=True):
    """Put the tables and job files in `root`, and unless told otherwise the workspace too."""
    replacements = {ROOT_URI: root.as_uri(), ROOT: str(root)}
    root.mkdir(parents=True, exist_ok=True)
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            path = root / entry.name
            if entry.name.startswith(".halograph") and not workspace:
                continue
            if entry.isdir():
                path.mkdir(exist_ok=True)
            elif entry.name == DUMP:
                quoted = {old: new.replace("'", "''") for old, new in replacements.items()}
                with closing(sqlite3.connect(root / DATABASE)) as database:
                    database.executescript(_replaced(".sql", archive.extractfile(entry).read(), quoted).decode())
            else:
                path.write_bytes(_replaced(path.suffix, archive.extractfile(entry).read(), replacements))
    return root


def _replaced(suffix, content, replacements):
    if suffix not in BINARY:
        for old, new in replacements.items():
            content = content.replace(old.encode(), new.encode())
    return content
