"""`halograph tune`."""


def tune() -> None:
    raise NotImplementedError
