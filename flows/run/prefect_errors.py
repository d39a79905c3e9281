"""What Prefect is told of an error.

Left to itself, Prefect logs the traceback up to three times, with every cause and whatever secret those quote, and
pickles the exception into its storage. So it is handed a stand-in, and the run logs its own account once.
"""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging import get_run_logger

from halograph.storage.errors import InputError, RunError
from halograph.storage.quoting import for_terminal

FLOW_PREFIX = "halograph-"
EXPECTED = (InputError, RunError, OSError)  # anything else is a fault in Halograph, and deserves a traceback


def stand_in(error: Exception) -> Exception:
    """With the same message, less its secrets."""
    kind = InputError if isinstance(error, InputError) else RunError
    return kind(for_terminal(str(error) if isinstance(error, EXPECTED) else f"{type(error).__name__}: {error}"))


@contextmanager
def reporting_errors() -> Iterator[list[Exception]]:
    """Around the body of a flow. The list receives the real error, for a caller in this process."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_news)
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        errors.append(error)
        get_run_logger().error(for_terminal(str(error) if isinstance(error, EXPECTED) else traceback.format_exc()))
        masked = stand_in(error)
        try:
            raise masked from None
        finally:
            masked.__context__ = None  # `from None` only hides the real error, and it would be pickled too


def _is_news(record: logging.LogRecord) -> bool:
    """Whether a line that Prefect logs tells anything that is true, and that the run has not said better."""
    if record.exc_info and isinstance(record.exc_info[1], InputError | RunError):
        return False
    if not str(getattr(record, "flow_name", "")).startswith(FLOW_PREFIX):  # of a program that uses Prefect itself
        return True
    # A task's last line does not name its stage. A cancelled flow's says Running, as the runner sets the state later.
    needless = "Finished in state" if record.name == "prefect.task_runs" else "Finished in state Running"
    return not str(record.msg).startswith(needless)
