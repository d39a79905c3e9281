r"""Users' text on its way out: one function for each destination, and no quoting anywhere else.

Names of jobs, workers, columns and classes may hold anything, and so may the messages that cite them. Each function
masks secrets, and shows a character that would act on the display as its escape, such as `\x1b`.
"""

import hashlib
import html
import json
import math
import re
from typing import Any

from halograph.storage.secrets import without_secrets

FILE_NAME_BYTES = 236  # of 255, which leaves room for a prefix or a suffix
RUN_NAME_LENGTH = 200  # MLflow's column holds 250
LABEL_LENGTH = 32

# Controls, line and paragraph separators, overrides of direction, and what is no character (an undecodable byte).
_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(
    r"""[\\`*|~\[]
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore within a word is no emphasis
    | ^[#>] | ^[-+=](?![\w.])       # these start a block
    """,
    re.VERBOSE,
)


def for_line(text: str) -> str:
    """Plain text that must stay on one line, such as a name or a table's cell."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], without_secrets(text))


def for_terminal(text: str) -> str:
    """Plain text of any number of lines: for a terminal, a log, or a tag in MLflow."""
    return "\n".join(map(for_line, text.split("\n")))


def for_markdown(text: str) -> str:
    """Text within a paragraph, a list's item or a table's cell."""
    line = _MARKUP.sub(r"\\\g<0>", for_line(text.replace("\n", " ")).strip())
    line = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)  # it would start a numbered list
    return re.sub(r"&(?=#?\w+;)", "&amp;", line).replace("<", "&lt;")  # MLflow's renderer knows no `\<`


def for_svg(text: str) -> str:
    return html.escape(for_line(text))


def for_plot(text: str) -> str:
    """A label in Matplotlib, which reads `$` as mathematics, and leaves a label out of a legend if `_` starts it."""
    label = shortened(for_line(text), LABEL_LENGTH).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def for_run_name(text: str) -> str:
    """A run's name in Prefect and MLflow. Prefect refuses five characters, and takes braces for a template."""
    return shortened(for_line(text), RUN_NAME_LENGTH).translate(str.maketrans("/%&><{}", "_____()"))


def for_file_name(text: str, most_bytes: int = FILE_NAME_BYTES) -> str:
    """A name that fits is kept. Any other is cut, and ends in a hash that tells it from those that start alike."""
    plain = re.sub(r"[^\w -]", "-", text).encode()
    if plain.decode() == text and 0 < len(plain) <= most_bytes:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{plain[: most_bytes - len(digest) - 1].decode(errors='ignore')}-{digest}"


def for_json(value: Any) -> str:
    """Strict JSON, on one line."""
    return json.dumps(without_secrets(finite(value)), allow_nan=False)


def finite(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def shortened(text: str, length: int) -> str:
    """Cut in the middle, as names that belong together often differ only at the end."""
    if len(text) <= length:
        return text
    tail = (length - 1) // 2
    return f"{text[: length - 1 - tail]}…{text[-tail:]}"
