"""When a job is to run, as `halograph schedule` was told."""

import os
import re
import zoneinfo
from dataclasses import dataclass

from halograph.flows.run.request import Request
from halograph.storage.quoting import for_file_name
from halograph.storage.settings.fields import require


@dataclass(frozen=True)
class Schedule:
    request: Request
    name: str  # of the deployment
    cron: str
    timezone: str
    model: str | None  # to score with, instead of training

    @property
    def key(self) -> str:
        return f"{'predict' if self.model else 'run'}-{for_file_name(self.name)}"


def checked_schedule(
    request: Request, cron: str, timezone: str | None, model: str | None, name: str | None
) -> Schedule:
    job_name = request.load_job().name
    name = job_name if name is None else name
    plain = re.fullmatch(r"\w[\w -]{0,99}", name) is not None
    require(plain, "--name", name, "up to 100 letters, digits, spaces, dashes and underscores")
    zones = zoneinfo.available_timezones()
    require(timezone is None or timezone in zones, "--timezone", timezone, "an IANA name, such as Europe/Paris or UTC")
    local = (os.environ.get("TZ") or os.path.realpath("/etc/localtime")).lstrip(":").rpartition("zoneinfo/")[2]
    named = model is None or re.fullmatch(r"[^@/]+(@[\w-]+|/\d+)", model) is not None
    require(named, "--model", model, f"NAME@ALIAS or NAME/VERSION, as in {job_name}@champion")
    return Schedule(request, name, cron, timezone or (local if local in zones else "UTC"), model)
