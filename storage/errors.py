"""The two kinds of failure that reach a user as a message rather than a traceback."""


class InputError(ValueError):
    """Bad data or settings. The message names the file, column or key, and says what to do. Exit status 2."""


class RunError(RuntimeError):
    """The input was acceptable but the run could not finish: a rank, a worker or a service failed. Exit status 1."""
