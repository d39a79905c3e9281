"""Finding, opening and hashing input files, local or remote."""

import bz2
import errno
import gzip
import hashlib
import lzma
import os
import posixpath
import re
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import xxhash

from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets

_OGB_FILE = re.compile(
    r"raw/(edge|num-node-list|num-edge-list|node-feat|node-label)\.csv(\.gz)?|split/[^/]+/\w+\.csv(\.gz)?"
)
_TABLE_LOG = re.compile(r"/_delta_log/|/\.hoodie/|/metadata/[^/]*\.metadata\.json$")
_MANIFEST = re.compile(r"(.*/)?([^/.]*manifest|[0-9a-f-]{36}-manifest\.csv|[^/]*\.(csv\.metadata|crc))")
_VERSION_DETAILS = ("size", "ETag", "etag", "LastModified", "mtime", "generation", "modify", "modificationTime")
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
}
_DAMAGE = (
    *(OSError, EOFError, ValueError, OverflowError, pa.ArrowException),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError),  # the last: an unknown zip method
    *(SyntaxError, tokenize.TokenError),  # NumPy parses an array's header as Python
)


@dataclass(frozen=True)
class InputFile:
    path: str = field(repr=False)  # on this machine, or within the file system of `url`
    name: str  # what messages call it, without a URL's secrets
    size: int
    partition: tuple[tuple[str, str | None], ...] = ()  # from `key=value` folders, which Spark writes for a column
    ogb_name: str | None = None  # its place in an OGB folder
    url: str | None = field(default=None, repr=False)  # as the job gave it, with host, port, user and any chain

    @property
    def is_local(self) -> bool:
        return self.url is None

    def copied_to(self, copy: Path) -> Self:
        return replace(self, path=str(copy), url=None)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a library's complaint about a file into a message that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{name} may not be read: {_why(error)}. Check its permissions, or the credentials.") from None
    except FileNotFoundError:
        raise InputError(f"{name} was not found. Every worker must reach it under this path.") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # the workspace is full, which is no fault of the file
        advice = "If it is cut short or damaged, export it again."
        raise InputError(f"{name} cannot be read: {_why(error)}. {advice}") from None
    except Exception as error:
        if "://" not in name:
            raise
        raise InputError(f"{name} cannot be fetched: {_why(error)}.") from None  # each server has errors of its own


def _why(error: BaseException) -> str:
    return without_secrets(str(error)).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def list_files(path: str, key: str) -> list[InputFile]:
    """The data files at a file, folder or pattern, in order of name. `key` is the setting that gave the path."""
    shown = without_secrets(path)
    try:
        system, root = _file_system(path)
        root = root.rstrip("/") or "/"
        base, found = _find(system, root)
        if not found and "://" in path:
            _raise_any_other_cause(system, root)
    except ImportError as error:
        advice = "Run `pip install s3fs`." if path.startswith("s3") else ""
        raise InputError(f"{key} is {shown}, which needs another package: {_why(error)}. {advice}".strip()) from None
    except Exception as error:  # each remote file system has errors of its own
        if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
            problem = "for which the credentials or permissions were refused"
        elif isinstance(error, ValueError) and re.search(r"://[^/]*:[^@]*[/?#].*@", path):  # it quotes the password
            raise InputError(f"{key} is no valid URL, perhaps for a /, ? or # in its password.") from None
        else:
            problem = "which cannot be listed"
        raise InputError(f"{key} is {shown}, {problem}: {_why(error)}.") from None
    if any(_TABLE_LOG.search(name) for name in found):
        kind = "a Delta, Hudi or Iceberg table"
        raise InputError(f"{shown} is {kind}, which keeps deleted rows. Export it as plain Parquet.")
    url = path if "://" in path and (not path.startswith("file://") or "::" in path) else None
    relative = {name: name[len(base) :].lstrip("/") for name in sorted(found)}
    is_ogb = any(name.startswith("raw/num-node-list.csv") for name in relative.values())
    files = []
    for name, inner in relative.items():
        if _OGB_FILE.fullmatch(inner) if is_ogb else name == root or not _is_marker(inner):
            called = name if url is None else shown if name == root else _url_of(name, base, url)
            files.append(InputFile(name, called, found[name], _partition(inner), inner if is_ogb else None, url))
    if not files:
        raise InputError(f"{key} is {shown}, but no such file exists, or it matches no data files. Correct the path.")
    if not any(file.size for file in files):
        raise InputError(f"{shown} is empty: it has 0 bytes. Export it again.")
    return [file for file in files if file.size]  # Spark writes empty text parts


def _raise_any_other_cause(system: Any, root: str) -> None:
    """fsspec says that nothing is there when a server is down, or refuses."""
    try:
        system.info(root)
    except FileNotFoundError as error:
        cause = error.__cause__
        unreachable = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
        if cause and (unreachable or getattr(cause, "status", 404) != 404):
            raise cause from None


def _url_of(name: str, base: str, url: str) -> str:
    """What to call one file of the folder or pattern at `url`."""
    first, chain, rest = url.partition("::")
    start = first.rpartition(base)[0] if base.strip("/") and base in first else first.partition("://")[0] + "://"
    return without_secrets(("" if "://" in name else start) + name + chain + rest)


def folder_entries(path: str) -> list[str]:
    """The files and folders directly in a local folder, and nothing for any other path."""
    if "://" in path or not os.path.isdir(path):
        return []
    return [os.path.join(path, name) for name in sorted(os.listdir(path)) if not _is_marker(name)]


def _file_system(path: str) -> tuple[Any, str]:
    if "://" not in path:
        return fsspec.filesystem("file"), os.path.abspath(path)
    fresh = {"skip_instance_cache": True} if path.startswith("ftp") else {}  # servers close an idle connection
    system, root = fsspec.core.url_to_fs(path, **fresh)
    system.invalidate_cache()  # a scheduled job's process outlives any listing
    return system, root


def _find(system: Any, root: str) -> tuple[str, dict[str, int]]:
    """The folder that names are relative to, and the size of every file."""
    if system.isfile(root):
        return posixpath.dirname(root), {root: system.size(root) or 0}
    if system.isdir(root):
        if posixpath.basename(root) == "raw" and any(
            system.exists(f"{root}/num-node-list.csv{z}") for z in ("", ".gz")
        ):
            parent = posixpath.dirname(root)
            return parent, _sizes(system, root) | _sizes(system, f"{parent}/split")
        return root, _sizes(system, root)
    found: dict[str, int] = {}
    for match in system.glob(root):
        found |= _sizes(system, match)
    return posixpath.dirname(re.split(r"[*?\[]", root)[0]), found


def _sizes(system: Any, root: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, details in system.find(root, detail=True).items():
        if details.get("islink") or "size" not in details:
            sizes |= _sizes(system, f"{name}/") if system.isdir(name) else {name: system.size(name)}
        else:
            sizes[name] = details["size"]
    return sizes


def _is_marker(inner: str) -> bool:
    """`_SUCCESS`, checksums, a warehouse's manifest, and whatever else writers leave beside the data."""
    hidden = any(part.startswith((".", "_")) and "=" not in part for part in inner.split("/"))
    return hidden or _MANIFEST.fullmatch(inner) is not None


def _partition(inner: str) -> tuple[tuple[str, str | None], ...]:
    pairs = (unquote(folder).partition("=") for folder in inner.split("/")[:-1] if "=" in folder)
    return tuple((key, None if value == "__HIVE_DEFAULT_PARTITION__" else value) for key, _, value in pairs)


@contextmanager
def open_raw(file: InputFile) -> Iterator[IO[bytes]]:
    system = _file_system(file.url)[0] if file.url else None  # held until the end, as an archive closes with it
    with system.open(file.path, "rb") if system else open(file.path, "rb") as stream:
        yield stream


def open_seekable(file: InputFile) -> AbstractContextManager[Any]:
    """For Arrow, which reads its own files without taking Python's lock."""
    return pa.OSFile(file.path) if file.is_local else open_raw(file)


def compression_of(head: bytes) -> str | None:
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return "bz2"
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


@contextmanager
def open_bytes(file: InputFile) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file's content, decompressed, and the stored stream beneath it. An npz archive is left as it is."""
    with reading(file.name), ExitStack() as stack:
        raw = stack.enter_context(open_raw(file))
        compression = compression_of(raw.read(10))
        raw.seek(0)
        stream: Any = raw
        if compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            members = [name for name in archive.namelist() if not name.endswith("/") and not _is_marker(name)]
            if any(name.endswith(".npy") for name in members):
                raw.seek(0)
            elif len(members) == 1:
                stream = stack.enter_context(archive.open(members[0]))
            else:
                raise InputError(f"{file.name} is {_archive_advice(members, file.name)}")
        elif compression in ("zstd", "lz4"):
            stream = stack.enter_context(pa.CompressedInputStream(raw, compression))
        elif compression:
            openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
            stream = stack.enter_context(openers[compression](raw))
        yield stream, raw


def _archive_advice(members: list[str], name: str) -> str:
    if "[Content_Types].xml" in members or "content.xml" in members:
        return "a spreadsheet. Save the table as a file of its own, in CSV or Parquet."
    if any(member.endswith("/data.pkl") for member in members):
        return "a PyTorch file, which could run code when loaded. Pass the graph to `halograph.flows.run` instead."
    member, whole = members[0] if members else "NAME", name if "://" in name else f"file://{name}"
    return f"an archive of {len(members)} files. Unpack it, or name one of them, as in zip://{member}::{whole}."


def plain_copy(file: InputFile, target: Path) -> Path:
    """A local, uncompressed path to the content, for libraries that seek or map. It is `target` if a copy is needed."""
    with open_bytes(file) as (stream, raw):
        if file.is_local and stream is raw:
            return Path(file.path)
        with target.open("wb") as copy:
            shutil.copyfileobj(stream, copy, 1 << 20)
    return target


def file_hashes(file: InputFile, *, with_digest: bool) -> tuple[str, str]:
    """A checksum, which is quick and shows a change. If `with_digest`, also the slower hash that names a stage."""
    checksum, digest = xxhash.xxh3_128(), hashlib.sha256()
    with reading(file.name), open_raw(file) as stream:
        while block := stream.read(1 << 18):
            checksum.update(block)
            if with_digest:
                digest.update(block)
    return checksum.hexdigest(), digest.hexdigest() if with_digest else ""


def version_of(file: InputFile) -> str:
    """What the file system knows of the last write. It shows a change that was undone, which a hash would miss."""
    with reading(file.name):
        if file.url is None:
            status = os.stat(file.path)
            return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
        details = _file_system(file.url)[0].info(file.path)
        return str([details.get(key) for key in _VERSION_DETAILS])
