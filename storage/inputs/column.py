"""One column of a model's input."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from halograph.storage.inputs.dates import DateCode
from halograph.storage.inputs.numbers import NumberCodes
from halograph.storage.inputs.terms import TermCode

Code = NumberCodes | DateCode | TermCode

# What a column holds, by the kind that ingestion stored it as.
NUMBERS, CATEGORIES, DATES, TAGS, TEXT, EMBEDDED = "numbers", "categories", "dates", "tags", "text", "embedded text"
HOLDS = {
    "number": NUMBERS,
    "list": NUMBERS,
    "category": CATEGORIES,
    "hashed category": CATEGORIES,
    "date": DATES,
    "tags": TAGS,
    "text": TEXT,
    "embedding": EMBEDDED,
}


@dataclass(frozen=True)
class InputColumn:
    """A column as the model sees it. Without `categories` or a `code`, each raw value takes one place."""

    name: str
    width: int  # in the model's input
    categories: tuple[str, ...] | None = None  # one place for each value that a training node had
    holds: str = NUMBERS
    code: Code | None = None
    scale: str | None = None  # `standard` or `log`, for a long list under `quantile` or `piecewise`
    text_model: str | None = None  # what identifies the model that embedded the text

    @property
    def is_of_version_1(self) -> bool:
        return self.holds in (NUMBERS, CATEGORIES) and self.code is None and self.scale is None

    def to_json(self) -> dict[str, Any]:
        if self.is_of_version_1:
            return {"name": self.name, "width": self.width, "categories": self.categories}
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        categories = None if stored["categories"] is None else tuple(stored["categories"])
        holds = stored.get("holds", NUMBERS if categories is None else CATEGORIES)
        code_type: type[Code] = NumberCodes if holds == NUMBERS else DateCode if holds == DATES else TermCode
        code = code_type.from_json(stored["code"]) if stored.get("code") else None
        return cls(
            stored["name"], stored["width"], categories, holds, code, stored.get("scale"), stored.get("text_model")
        )
