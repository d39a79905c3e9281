"""What `halograph init` is told, and what it proposes."""

from dataclasses import dataclass, field
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.settings.data import DataSettings, EdgeSettings, NodeSettings, TargetSettings
from halograph.storage.settings.job import Job
from halograph.tasks.ingest.readers.tables import EDGES, NODES, TARGET
from halograph.tasks.ingest.survey.samples import Sample

GUESS = "a guess: check it"
SCALING = "piecewise", "numbers go by their rank, so units and long tails do no harm"


@dataclass(frozen=True)
class Choices:
    """The command's options. Whatever is None is guessed."""

    task: str | None = None
    id: str | None = None
    label: str | None = None
    target: str | None = None  # among related tables: a file of examples, or the table that is learned


@dataclass
class Proposal:
    """A job's settings by dotted key, such as `data.nodes.label`, and a remark on some."""

    values: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on the files that the job leaves out
    targets: list[dict[str, str]] = field(default_factory=list)  # those that a typed job without one could have

    def set(self, key: str, value: Any, remark: str | None = None) -> None:
        self.values[key] = value
        if remark:
            self.remarks[key] = remark

    def set_table(self, key: str, sample: Sample) -> None:
        self.set(f"{key}.path", sample.path)
        if sample.guessed_header:
            self.set(f"{key}.header", True, f"{GUESS}; false if the first row is data")

    def section(self, name: str) -> dict[str, Any]:
        """The settings directly under `name`."""
        split = ((key.rpartition("."), value) for key, value in self.values.items())
        return {last: value for (section, _, last), value in split if section == name}

    def entries(self, name: str) -> list[str]:
        """The names of the sections under `name`, such as the node types."""
        inner = (key.removeprefix(f"{name}.") for key in self.values if key.startswith(f"{name}."))
        return list(dict.fromkeys(key.partition(".")[0] for key in inner))

    @property
    def task(self) -> str:
        return str(self.values.get("task", Job.task))

    @property
    def data(self) -> DataSettings:
        nodes = NodeSettings(**self.section(NODES)) if self.section(NODES) else None
        return DataSettings(edges=EdgeSettings(**self.section(EDGES)), nodes=nodes, **self.section("data"))

    @property
    def target(self) -> TargetSettings | None:
        return TargetSettings(**self.section(TARGET)) if self.section(TARGET) else None


class NeedsSetting(InputError):
    """The files cannot be read without a setting that only the user knows. `proposal` has what was found so far."""

    def __init__(self, message: str, proposal: Proposal | None = None) -> None:
        super().__init__(message)
        self.proposal = proposal or Proposal()
