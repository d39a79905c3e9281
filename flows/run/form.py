"""What was entered in Prefect's form, as a request. A mistake is laid at the field that holds it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from halograph.flows.config.job_file import checked_date
from halograph.flows.run.request import Request
from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets


@dataclass(frozen=True)
class Form:
    job: str
    date: str
    overrides: Sequence[str]  # filled in beforehand with the schedule's own, masked
    train: Mapping[str, str]  # the fields that stand for keys of `train`

    def request(self, schedule: Request, due: str) -> Request:
        """`due` is the day for which the run was scheduled."""
        unmasked = {without_secrets(own): own for own in schedule.overrides}
        entries = [("overrides", unmasked.get(text, text)) for text in self.overrides if text.strip()]
        for field, value in self.train.items():
            if value.strip():
                entries.append((field, f"train.{field}={value.strip()}"))
                self._refuse_conflict(field, value.strip(), schedule)
        try:
            day = checked_date(self.date.strip() or due)
        except InputError as error:
            raise InputError(f"In the form, date: {error}") from None
        job = os.path.abspath(self.job.strip())
        request = dataclasses.replace(schedule, job=job, date=day, overrides=[text for _, text in entries])
        if mistake := _mistake_in(request):
            raise InputError(_blamed(mistake, request, schedule, entries))
        return request

    def notices(self, schedule: Request) -> list[str]:
        """What was accepted, but may surprise."""
        notices = [
            f"The form's {field}, {value.strip()}, is used in place of the schedule's {own}."
            for field, value in self.train.items()
            for own in self._rivals(field, value.strip())
            if own in schedule.overrides
        ]
        if any(without_secrets(text) != text for text in self.overrides):
            notices.append(
                "An override holds a password or token, and Prefect stores all that is typed in its form. "
                "Give it in the job file, or with `halograph schedule --set`."
            )
        return notices

    def _refuse_conflict(self, field: str, value: str, schedule: Request) -> None:
        for text in self._rivals(field, value):
            if text not in schedule.overrides:
                raise InputError(f"In the form, {field} is {value}, but overrides has {text}. Give only one of them.")

    def _rivals(self, field: str, value: str) -> list[str]:
        """The overrides that give a filled field's key another value."""
        pairs = {text: [piece.strip() for piece in text.partition("=")] for text in self.overrides}
        return [text for text, (key, _, other) in pairs.items() if value and key == f"train.{field}" and other != value]


def _mistake_in(request: Request) -> str | None:
    try:
        request.load_job()
    except InputError as error:
        return str(error)
    return None


def _blamed(mistake: str, request: Request, schedule: Request, entries: list[tuple[str, str]]) -> str:
    """An entry is at fault if the job's mistake is another, or none, without it."""
    for field, text in entries:
        others = dataclasses.replace(request, overrides=[other for _, other in entries if other != text])
        if text not in schedule.overrides and _mistake_in(others) != mistake:
            lines = [line.removeprefix(f"{Path(request.job).name}: ") for line in mistake.splitlines()]
            return f"In the form, {field}: {' '.join(lines).replace('--set', 'The entry')}"
    return mistake if os.path.exists(request.job) or request.job == schedule.job else f"In the form, job: {mistake}"
