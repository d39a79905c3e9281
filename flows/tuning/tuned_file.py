"""`JOB.tuned.yaml`: the job as its file and the command line gave it, with a trial's settings."""

import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from halograph.flows.config.settings_file import flatten, parse_overrides, parse_yaml, read_mapping, with_overrides
from halograph.flows.run.request import Request
from halograph.storage.errors import InputError
from halograph.storage.files import replacing
from halograph.storage.quoting import for_line
from halograph.storage.secrets import MASK, without_secrets
from halograph.storage.settings.data import AUTO
from halograph.tasks.train.recipe import before_reading

SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class TunedFile:
    """Made before the search starts, so that the job file may be edited meanwhile."""

    path: Path
    tree: dict[str, Any]  # as written, with `{date}` and relative paths
    mode: int  # the job file's permissions, as it may hold a password
    given: tuple[str, ...]  # the keys of `--set`
    masked: tuple[str, ...]  # those of them whose values held a secret

    @classmethod
    def of(cls, request: Request) -> Self:
        source, name = Path(request.job), request.load_job().name
        path = source.with_name(f"{source.stem if source.suffix.lower() in SUFFIXES else source.name}.tuned.yaml")
        if path.is_dir() or not os.access(source.parent, os.W_OK):
            raise InputError(f"Cannot write {path}, where the best settings go. Move the job, or make room for that.")
        overrides = parse_overrides(request.overrides)
        given = flatten(overrides)
        tree = {"name": name} | with_overrides(read_mapping(source), without_secrets(overrides)) | {"name": name}
        if flatten(tree).get("model.type") == AUTO:
            tree = with_overrides(tree, before_reading(flatten(tree)))
        masked = tuple(key for key, value in given.items() if without_secrets(value) != value)
        return cls(path, tree, stat.S_IMODE(source.stat().st_mode), tuple(given), masked)

    def warning(self) -> str | None:
        if not self.masked:
            return None
        return (
            f"{self.path.name} has {MASK} for the secret that --set gave in {', '.join(self.masked)}. "
            "Give the same --set when you run it."
        )

    def write(self, settings: Mapping[str, Any], origin: str) -> None:
        comments = "".join(f"# {for_line(line)}\n" for line in (origin, self.warning()) if line)
        tree = with_overrides(self.tree, {self._as_written(key): value for key, value in settings.items()})
        text = yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
        with replacing(self.path) as scratch:
            scratch.touch(self.mode | stat.S_IRUSR | stat.S_IWUSR)
            scratch.write_text(comments + text, encoding="utf-8")

    def _as_written(self, key: str) -> str:
        """A job of one node type and one edge type runs as a plain one, whose keys its file cannot take."""
        edge_types = self.tree["data"].get("edge_types")
        if not (edge_types and key.startswith("data.nodes.")):
            return key
        return f"data.node_types.{next(iter(edge_types.values()))['src_type']}.{key.removeprefix('data.nodes.')}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quotes what a job file would read as something else, such as a column called `1e3`."""
        try:
            plain = parse_yaml(data, "") == data and data.isprintable()
        except InputError:
            plain = False
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)
