"""Running a step's calls on the pool."""

import ctypes
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets

Result = TypeVar("Result")


def run_all(pool: Executor, function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]) -> list[Result]:
    """The results in order. The first failure cancels the rest.

    A call may run twice, as Dask repeats the work of a dead worker, so none may delete or append to its input.
    """
    # Dask takes equal arguments to mean an equal result, which is untrue of files; hence the unique token.
    futures = [pool.submit(_run, partial(function, *arguments), uuid.uuid4().hex) for arguments in calls]
    try:
        return [future.result() for future in futures]
    except BaseException:
        wait([future for future in futures if not future.cancel()])
        raise


def _run(call: Callable[[], Result], token: str) -> Result:
    try:
        with hiding_secrets():  # Dask logs what a task raises
            return call()
    finally:
        release_memory()


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Mask URLs in a refusal, which may quote a library's own message."""
    try:
        yield
    except InputError as error:
        error.args = without_secrets(error.args)
        raise


def release_memory() -> None:
    """Hand freed memory back to the system. Arrow and glibc would each keep it, while later stages go short."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
