"""Rewrites the tables in interface.md from the settings' descriptions: `python docs/reference/write_reference.py`."""

import json
import re
import types
from collections.abc import Iterator
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from halograph.flows.config.settings_file import ANY_NAME, section_of, sections_in
from halograph.storage.settings.fields import key_of
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site

PAGE = Path(__file__).with_name("interface.md")
WORDS = {str: "text", int: "integer", float: "number", bool: "true, false", tuple: "list", dict: "map"}


def rewritten(page: str) -> str:
    for kind in (Job, Site):
        table = "\n".join(["| key | values | default | meaning |", "|---|---|---|---|", *_rows(kind, "")])
        start, end = f"<!-- {kind.__name__} -->", f"<!-- /{kind.__name__} -->"
        before, after = re.split(f"{start}.*{end}", page, flags=re.DOTALL)
        page = f"{before}{start}\n{table}\n{end}{after}"
    return page


def _rows(kind: type, prefix: str, *, only_own: bool = False) -> Iterator[str]:
    annotations = get_type_hints(kind)
    # A section's own keys come before those that it inherits, its path aside.
    for field in sorted(fields(kind), key=lambda f: f.name != "path" and f.name not in kind.__annotations__):
        if only_own and field.name not in kind.__annotations__:
            continue
        if section := section_of(annotations[field.name]):
            yield from _rows(section, f"{prefix}{field.name}.")
            continue
        text = field.default if isinstance(field.default, str) else json.dumps(field.default, default=str)
        default = "" if field.default in (MISSING, None) else f"`{text}`"
        values = _values(annotations[field.name])
        yield f"| `{prefix}{key_of(field.name)}` | {values} | {default} | {field.metadata['description']} |"
        if entry := sections_in(annotations[field.name]):  # it also takes the keys of a plain graph's table
            yield from _rows(entry, f"{prefix}{field.name}.{ANY_NAME}.", only_own=True)


def _values(annotation: Any) -> str:
    origin = get_origin(annotation)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(annotation))
    if origin in (Union, types.UnionType):
        return " or ".join(_values(member) for member in get_args(annotation) if member is not types.NoneType)
    if origin is tuple and get_origin(item := get_args(annotation)[0]) is Literal:
        return f"list of {_values(item)}"
    return WORDS[origin or annotation]


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
