"""Running a step's calls on the pool."""

import ctypes
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, wait
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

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
        return call()
    finally:
        release_memory()


def release_memory() -> None:
    """Hand freed memory back to the system. Arrow and glibc would each keep it, while later stages go short."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
