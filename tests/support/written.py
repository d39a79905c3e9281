"""Searches all that was written under a folder."""

import base64


def files_holding(texts, folder):
    """Databases are searched as they lie, and the exceptions that Prefect stores are taken out of their Base64."""
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        raw = base64.b64decode(path.read_bytes()) if path.parent.name == "storage" else path.read_bytes()
        found += [path] * any(text.encode() in raw for text in texts)
    return found
