"""Running a step's calls on the pool."""

import ctypes
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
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
    with running(pool, function, calls) as futures:
        return [future.result() for future in futures]


@contextmanager
def running(
    pool: Executor, function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]
) -> Iterator[list[Future[Result]]]:
    """As `run_all`, for a caller that has work of its own meanwhile. It must wait for all the results."""
    # Dask takes equal arguments to mean an equal result, which is untrue of files; hence the unique token.
    futures = [pool.submit(_run, partial(function, *arguments), uuid.uuid4().hex) for arguments in calls]
    try:
        yield futures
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
