"""Keeps the passwords and tokens that URLs carry out of everything that is stored or shown."""

import re
from typing import TypeVar, cast

T = TypeVar("T")

MASK = "***"

# user:password@host. People leave / and @ in passwords unescaped, so both are allowed. A colon before a port,
# a drive's slash or the second colon of an fsspec chain starts no password.
_PASSWORD = re.compile(r"""(://[^/:\s"\[]*:)(?!:|\d*/|\d+[?#])(?:(?!://)[^\s"@])*@(?:[^\s"/@]*@)*""")
# Over HTTP a user without a password is a token. Elsewhere it is a login, or a container in Azure.
_TOKEN = re.compile(r"""(https?://)[^/:?#\s"@]+(?=:?@)""", re.IGNORECASE)
_PARAMETER = re.compile(r"""([?&;]([\w.-]+)=)(?:(?!::)[^&;#\s"'\\])+""")
_SECRET_NAME = re.compile(
    r"token|secret|passw|credential|signature|authorization|(key|keyid|sig|pwd|pass|auth|jwt|delegation)$",
    re.IGNORECASE,
)


def without_secrets(value: T) -> T:
    """`value` with the secrets of its URLs masked: a URL, any text that quotes some, or lists and dicts of those.

    It covers user information, signed query strings, and each link of a chain such as `zip://a.csv::ftp://...`.
    The result is for people to read, and can no longer be opened.
    """
    if isinstance(value, str):
        return cast(T, _masked(value))
    if isinstance(value, dict):
        return cast(T, {without_secrets(key): without_secrets(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast(T, [without_secrets(item) for item in value])
    if isinstance(value, tuple):
        return cast(T, tuple(without_secrets(item) for item in value))
    return value


def _masked(text: str) -> str:
    text = _TOKEN.sub(rf"\1{MASK}", text)
    text = _PASSWORD.sub(rf"\1{MASK}@", text)
    return _PARAMETER.sub(lambda found: found[1] + MASK if _SECRET_NAME.search(found[2]) else found[0], text)
