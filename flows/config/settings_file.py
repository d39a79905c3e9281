"""Reads a YAML file into settings dataclasses, and says exactly what is wrong with one that does not fit."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import pydantic
import yaml

from halograph.storage.errors import InputError
from halograph.storage.quoting import shortened
from halograph.storage.secrets import without_secrets
from halograph.storage.settings.fields import key_of
from halograph.storage.settings.graph_types import under_key
from halograph.storage.text import decode_text

T = TypeVar("T")
MOST_BYTES = 500_000  # PyYAML takes seconds for this much
_LINE_LENGTH = 600  # of a message, which may quote a value of any size
_MOST_ERRORS = 20
ANY_NAME = "NAME"  # in a dotted key, for each entry of a map of sections
NO_FILE = "<job>"  # stands for the file of a job that is all overrides, as `<string>` does for Python's code


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: `1e-3` is a number, `no` and `007` and dates are text, and a key is set once."""

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _expanded_size(node: yaml.Node, sizes: dict[int, int | None]) -> int:
    """About the characters that a value would take with its aliases written out. A few can stand for billions."""
    if id(node) not in sizes:
        sizes[id(node)] = None
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = len(node.value) + 1
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else [x for pair in node.value for x in pair]
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    size = sizes[id(node)]
    if size is None:
        raise yaml.MarkedYAMLError(problem="an alias refers to itself", problem_mark=node.start_mark)
    if size > MOST_BYTES:
        problem = f"aliases expand this value beyond {MOST_BYTES // 1000} kB. Remove them"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return size


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in (error.problem or "") else ""
        hint += " Put a path that holds {date} in quotes." if "{date}" in text else ""
        raise InputError(f"{source}{line}: {shortened(str(error.problem), _LINE_LENGTH)}.{hint}") from error
    except RecursionError:
        raise InputError(f"{source} nests its values too deeply to be settings.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML: {shortened(str(error), _LINE_LENGTH)}") from error


def read_mapping(path: Path) -> dict[str, Any]:
    if path.name == NO_FILE:
        return {}
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > MOST_BYTES:
        raise InputError(
            f"{path} has over {MOST_BYTES // 1000} kB, which is too much for settings. If it is data, `halograph init` "
            "writes a job for it. Many columns can be named by a range or a pattern."
        )
    text = decode_text(raw, str(path))
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+", lambda blanks: " " * len(blanks[0]), text)
    tree = parse_yaml(text, str(path))
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return tree or {}


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as dotted keys and YAML values."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, as in train.lr=0.003, not {assignment!r}.")
        is_dated_path = value.strip().startswith("{date}")  # YAML would take it for the start of a mapping
        overrides[key.strip()] = value.strip() if is_dated_path else parse_yaml(value, f"--set {key}")
    return overrides


def with_overrides(tree: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(tree)
    for key, value in overrides.items():
        head, dot, rest = key.partition(".")
        inner = merged.get(head)
        merged[head] = with_overrides(inner if isinstance(inner, Mapping) else {}, {rest: value}) if dot else value
    return merged


def build(kind: type[T], tree: Mapping[str, Any], source: str, locate: Callable[[str], str]) -> T:
    """Validate `tree` as a `kind`, passing each path through `locate`."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(_prepared(kind, kind, tree, "", locate))
    except InputError as error:
        raise InputError(f"{source}: {_brief(str(error))}") from None
    except pydantic.ValidationError as error:
        raise InputError("\n".join(f"{source}: {_brief(line)}" for line in _explain(kind, error))) from None


def _brief(message: str) -> str:
    return shortened(without_secrets(message), _LINE_LENGTH)


def located(folder: Path, path: str) -> str:
    """A path from a file in `folder`, made independent of the working directory."""
    if sqlite := re.fullmatch(r"(sqlite(?:\+\w+)?:///)(?!:memory:)([^/?].*)", path):
        base = "" if sqlite[2].startswith("~") else str(folder).replace("%", "%25").replace("?", "%3F")
        return sqlite[1] + os.path.join(base, os.path.expanduser(sqlite[2]))
    links, chained, last = path.rpartition("::")
    if chained and "://" in links and ("://" not in last or last.startswith("file://")):  # as in zip://a.csv::b.zip
        return f"{links}::file://{located(folder, last.removeprefix('file://'))}"
    return path if "://" in path else os.path.join(folder, os.path.expanduser(path))


def section_of(annotation: Any) -> type | None:
    """The settings dataclass that a field holds, if it holds one."""
    return next((kind for kind in (annotation, *get_args(annotation)) if is_dataclass(kind)), None)  # type: ignore[return-value]


def sections_in(annotation: Any) -> type | None:
    """The settings dataclass of which a field holds several by name, if it does."""
    maps = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is dict]
    return section_of(get_args(maps[0])[1]) if maps else None


def dotted_keys(kind: type, prefix: str = "") -> Iterator[str]:
    for name, annotation in get_type_hints(kind).items():
        yield prefix + key_of(name)
        if section := section_of(annotation):
            yield from dotted_keys(section, f"{prefix}{name}.")
        elif section := sections_in(annotation):
            yield f"{prefix}{name}.{ANY_NAME}"
            yield from dotted_keys(section, f"{prefix}{name}.{ANY_NAME}.")


def as_written(settings: Any) -> dict[str, Any]:
    """A settings dataclass under the keys that a file would have."""
    return asdict(settings, dict_factory=lambda pairs: {key_of(name): value for name, value in pairs})


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and key != "class_weights"
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _prepared(root: type, kind: type, tree: Any, prefix: str, locate: Callable[[str], str]) -> dict[str, Any]:
    if not isinstance(tree, Mapping):
        example = fields(kind)[0].name
        raise InputError(f"{prefix[:-1]} is {tree!r}, but must hold keys, as in `{prefix[:-1]}: {{{example}: ...}}`.")
    known, annotations = {key_of(field.name): field for field in fields(kind)}, get_type_hints(kind)
    prepared = {}
    for key, value in tree.items():
        if key not in known:
            raise InputError(f"Unknown key {prefix}{key}. {_suggestion(root, prefix, str(key), list(known))}")
        annotation = annotations[known[key].name]
        section = section_of(annotation)
        if section and value is None and known[key].default is not MISSING:
            continue  # a heading with nothing under it
        if section:
            value = _prepared(root, section, value, f"{prefix}{key}.", locate)
        elif (entry := sections_in(annotation)) and value is not None:
            value = _prepared_entries(root, entry, value, f"{prefix}{key}", locate)
        elif annotation == dict[str, str] | None and isinstance(value, Mapping):
            value = {str(name): str(x) if type(x) is int else x for name, x in value.items() if x is not None}
        elif known[key].metadata["path"] and isinstance(value, str | os.PathLike):
            value = os.fspath(value)
            is_name = known[key].metadata["or_name"] and value[:1] not in (".", "~")
            value = value if is_name and not (value and os.path.isdir(locate(value))) else locate(value)
        elif isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise InputError(f"{prefix}{key} is {str(value).lower()}, but is not a switch.")  # it would pass as 0 or 1
        elif isinstance(value, int) and annotation is str:
            value = str(value)
        elif isinstance(value, str) and any(get_origin(a) is tuple for a in (annotation, *get_args(annotation))):
            value = value if get_origin(annotation) is not tuple and str in get_args(annotation) else [value]
        prepared[known[key].name] = value
    return prepared


def _prepared_entries(root: type, kind: type, tree: Any, key: str, locate: Callable[[str], str]) -> dict[str, Any]:
    """A name with nothing under it has the defaults, or is left out where a key has none."""
    has_keys = isinstance(tree, Mapping) and "path" in tree and not isinstance(tree["path"], Mapping | None)
    if not isinstance(tree, Mapping) or has_keys:
        raise InputError(f"{key} must hold names, each with its keys, as in `{key}: {{NAME: {{path: ...}}}}`.")
    has_defaults = all(each.default is not MISSING for each in fields(kind))
    return {
        str(name): _prepared(root, kind, {} if entry is None else entry, f"{key}.{name}.", locate)
        for name, entry in tree.items()
        if entry is not None or has_defaults
    }


def _general(key: str, keys: Collection[str]) -> str:
    """`data.node_types.user.id` as `data.node_types.NAME.id`."""
    steps = key.split(".")
    for at in range(1, len(steps)):
        if steps[at] and ".".join([*steps[:at], ANY_NAME]) in keys:
            steps[at] = ANY_NAME
    return ".".join(steps)


def _suggestion(root: type, prefix: str, key: str, siblings: list[str]) -> str:
    close = [prefix + name for name in difflib.get_close_matches(key.lower()[:100], siblings, 1)]
    elsewhere = [dotted for dotted in dotted_keys(root) if dotted.rpartition(".")[2] == key.lower()]
    keys = set(dotted_keys(root))
    if _general(prefix + key, keys) in keys:
        return "Nest the keys in a file; dots are for --set."
    if _general(prefix, keys) != prefix:  # the keys of a plain graph are no help to a typed one
        elsewhere = [] if close else [dotted for dotted in elsewhere if not re.match(r"data\.(nodes|edges)\.", dotted)]
    elif close:
        elsewhere = [dotted for dotted in elsewhere if ANY_NAME not in dotted]
    return f"Did you mean {(elsewhere or close)[0]}?" if close or elsewhere else f"The keys are: {', '.join(siblings)}."


def _explain(kind: type, error: pydantic.ValidationError) -> list[str]:
    keys = set(dotted_keys(kind))
    lines: dict[str, str] = {}
    for found in error.errors(include_url=False)[:_MOST_ERRORS]:
        # Beyond the key, a location names list items and the members of a union.
        steps = [str(step) for step in found["loc"]]
        steps = [
            key_of(step) if ".".join([*steps[:at], key_of(step)]) in keys else step for at, step in enumerate(steps)
        ]
        prefixes = (".".join(steps[:length]) for length in range(len(steps), 0, -1))
        key = next((prefix for prefix in prefixes if _general(prefix, keys) in keys), "")
        if isinstance(cause := found.get("ctx", {}).get("error"), InputError):
            lines[key] = str(cause) if key in keys or not key else under_key(str(cause), key)
        elif found["type"] == "missing":
            lines[key] = f"{key} is missing."
        else:
            expected = found["msg"].removeprefix("Input should be ").partition(", unable")[0].replace("tuple", "list")
            expected = (
                expected.replace("a valid dictionary", "a map, as in {key: value}") if key not in keys else expected
            )
            lines[key] = (
                f"{lines[key][:-1]}, or {expected}."
                if key in lines
                else f"{key} is {found['input']!r}, but must be {expected}."
            )
    return list(lines.values())
