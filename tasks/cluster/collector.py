"""Keeps Python's garbage collector away from what imports make."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """No collection runs in the block, and no later one looks at the objects that exist when it ends.

    Large libraries make a million objects that stay. Searching those for garbage again and again takes seconds, and
    in a forked child it would also copy the pages that they lie in.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
