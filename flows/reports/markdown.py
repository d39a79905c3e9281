"""The blocks that reports are made of. They take plain text, and quote it."""

import re
from collections.abc import Iterable, Mapping, Sequence

from halograph.storage.quoting import for_line, for_markdown


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = ([for_markdown(str(cell)) for cell in row] for row in (headings, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {for_markdown(item)}" for item in items)


def facts(by_title: Mapping[str, str]) -> str:
    """A list of those that have a text."""
    return "\n".join(f"- **{title}:** {for_markdown(text)}" for title, text in by_title.items() if text)


def verbatim(lines: Iterable[str]) -> str:
    text = "\n".join(map(for_line, lines))
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"  # longer than any that the text holds
    return f"{fence}\n{text}\n{fence}"


def sections(by_title: Mapping[str, str | None]) -> str:
    """Blocks under headings, without the empty ones."""
    return "\n\n".join(f"## {title}\n\n{block}" for title, block in by_title.items() if block) + "\n"
