"""Column names: the usual ones for each role, and how a name in a job is matched with one in a file."""

import difflib
import re
from collections.abc import Sequence

from halograph.storage.errors import InputError


def _ends(*words: str) -> tuple[str, ...]:
    return tuple(word + suffix for word in words for suffix in ("", "id", "node", "nodeid"))


# As `plain` gives them. Among ids, features, labels and splits, an earlier name wins.
SOURCES = (*_ends("src", "source", "from", "start"), "u", "head", "node1", "id1", "outv")
TARGETS = (*_ends("dst", "dest", "destination", "target", "tgt", "to", "end"), "v", "tail", "node2", "id2", "inv")
IDS = ("id", "nodeid", "node", "vertexid", "vertex", "nid")
FEATURES = ("features", "feat", "feats")
LABELS = ("label", "class", "classlabel", "target")
SPLITS = ("split",)
TIMES = ("time", "timestamp")
MASKS = (("trainmask",), ("valmask", "validmask"), ("testmask",))
WEIGHTS = ("weight", "weights", "edgeweight")
KNOWN = frozenset(SOURCES + TARGETS + IDS + FEATURES + LABELS + SPLITS + WEIGHTS)

_NEO4J_ROLE = re.compile(r".*:(ID|START_ID|END_ID)\s*(\(.*\))?\s*(\{.*\})?", re.IGNORECASE)
_DECLARED_TYPE = re.compile(r"(?<=.):(int|long|short|byte|float|double|bool|boolean|string|date\w*|label)(\[\])?$")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uid|uuid|guid|idx)[\W_]?\d?|id[\W_].*|(user|node|item)id)|.*[a-z]I[dD]\d?")


def plain(name: str) -> str:
    """A name without case, punctuation, or the marks of Neo4j (`:START_ID(User)`, `age:int`) and Gremlin (`~id`)."""
    role = _NEO4J_ROLE.fullmatch(name.strip())
    return re.sub(r"[\W_]", "", _DECLARED_TYPE.sub("", (role[1] if role else name).strip().casefold()))


def is_identifier(name: str) -> bool:
    """Whether a column is named as ids are: `id`, `user_id`, `driverId`, `id_2`, but not `paid`."""
    return _IDENTIFIER.fullmatch(name.strip()) is not None


def positional(position: int) -> str:
    """The name of a column that has none."""
    return f"column_{position}"


def matches(columns: Sequence[str], name: str) -> list[int]:
    """The positions of `name`: as written, or else in another case, or else with other punctuation."""
    for form in (str, lambda text: text.strip().casefold(), plain):
        wanted = form(name)
        found = [position for position, column in enumerate(columns) if wanted and form(column) == wanted]
        if found:
            return found
    return []


def locate(columns: Sequence[str], name: str, file: str, advice: str) -> int:
    found = matches(columns, name)
    if len(found) > 1:
        raise InputError(f"{file} has {len(found)} columns named {name!r}, at positions {found}. Rename all but one.")
    if not found:
        close = difflib.get_close_matches(name, columns, 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{file} has no column {name!r}; it has {listing(columns)}.{guess} {advice}")
    return found[0]


def listing(values: Sequence[object], most: int = 8) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(repr(value) for value in values[:most]) + more
